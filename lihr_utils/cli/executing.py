"""Running the notebook sources through papermill, on this interpreter."""

import codecs
import json
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import jupytext
import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbclient.output_widget import OutputWidget
from traitlets.config import Config

from lihr_utils.cli.sources import NotebookError
from lihr_utils.environment import changed_environment
from lihr_utils.files import write_atomically
from lihr_utils.screen import RELAY_COLUMNS, RELAY_FILE, terminal_columns
from lihr_utils.study.folders import NOTEBOOK_NUMBER

KERNEL = "lihr-project-interpreter"
LONGEST_SOCKET_PATH = 100


def execute(source: Path, folder: Path, parameters: Mapping[str, Any]) -> Path:
    """Run one source and save it with its outputs. A failure leaves the last good copy alone."""
    target, failed = folder / f"{source.stem}.ipynb", folder / f"{source.stem}.failed.ipynb"
    notebook = jupytext.read(source)
    for library in ("papermill", "asyncio"):  # they would repeat a failure or a Ctrl-C at length
        logging.getLogger(library).setLevel(logging.CRITICAL)
    own_kernel = dict(notebook.metadata.kernelspec)
    with tempfile.TemporaryDirectory(prefix="lihr-") as name, _relay(Path(name) / "progress"):
        # papermill reads braces in a path as a template, so it gets none of the user's paths.
        given, executed = Path(name) / "given.ipynb", Path(name) / "executed.ipynb"
        nbformat.write(notebook, given)
        cause = None
        try:
            number = changed_environment({NOTEBOOK_NUMBER: source.stem[:2]})
            # nbclient tells the kernel what a widget shows over the socket on which it awaits a
            # cell's end, and may then miss that end for ever (its issue 312). No cell needs it.
            silent_widgets = mock.patch.object(OutputWidget, "sync_state")
            kernel = _this_interpreter_as_kernel(Path(name), parameters.get("train") is False)
            with kernel, number, silent_widgets:
                papermill.execute_notebook(
                    given,
                    executed,
                    dict(parameters),
                    kernel_name=KERNEL,
                    progress_bar=False,
                    start_timeout=300,
                    iopub_timeout=300,  # a busy machine may take longer than the default 4 s
                    config=_private_sockets(Path(name)),
                )
        except papermill.PapermillExecutionError as error:
            cause = f"cell {error.exec_count} raised {error.ename}: {error.evalue}"
        except DeadKernelError:
            cause = "its kernel died, as it does when the system kills it for lack of memory"
        notebook = nbformat.read(executed, as_version=4)
    notebook.metadata.kernelspec = own_kernel
    for key in ("jupytext", "papermill"):  # the pairing, and paths that no longer exist
        notebook.metadata.pop(key, None)
    if cause is None:
        write_atomically(target, nbformat.writes(notebook) + "\n")
        failed.unlink(missing_ok=True)
        return target
    try:
        write_atomically(failed, nbformat.writes(notebook) + "\n")
        hint = f"See {failed}."
    except OSError as error:
        hint = f"Its outputs could not be saved ({error.strerror})."
    raise NotebookError(f"{source.stem}: {cause}\nFinished runs are kept. {hint}")


@contextmanager
def _this_interpreter_as_kernel(folder: Path, only_draws: bool) -> Iterator[None]:
    """The user's `python3` kernel may belong to another environment."""
    # Collecting garbage takes an eighth of a redraw, which has no large tensors to free.
    seldom = ["--IPKernelApp.code_to_run=__import__('gc').set_threshold(100_000)"] * only_draws
    # Shutting down interrupts the kernel, which logs that as an error if it is still in a request.
    flags = ["--log-level=CRITICAL", *seldom]
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", *flags],
        "display_name": KERNEL,
        "language": "python",
    }
    write_atomically(folder / "kernels" / KERNEL / "kernel.json", json.dumps(spec))
    with changed_environment({"JUPYTER_PATH": str(folder)}):
        yield


@contextmanager
def _relay(path: Path) -> Iterator[None]:
    """Copy progress from the kernel to this terminal, past the notebook's outputs."""
    path.touch()
    done = threading.Event()

    def copy() -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with path.open("rb") as file:
            while True:
                last_round = done.wait(0.2)
                sys.stderr.write(decoder.decode(file.read()))
                sys.stderr.flush()
                if last_round:
                    return

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        with changed_environment({RELAY_FILE: str(path), RELAY_COLUMNS: f"{terminal_columns()}"}):
            yield
    finally:
        done.set()
        copier.join()


def _private_sockets(folder: Path) -> Config:
    """Talk to the kernel through files where possible: a TCP port is open to other users."""
    prefix = str(folder / "socket")
    usable = os.name == "posix" and len(prefix.encode()) < LONGEST_SOCKET_PATH
    return Config({"KernelManager": {"transport": "ipc", "ip": prefix}} if usable else {})
