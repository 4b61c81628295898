"""Running notebooks side by side. That pays when nothing trains, since each then uses one core."""

import io
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from lihr_utils.cli.sources import NotebookError

MOST_AT_ONCE = 4
"""Each kernel holds up to about a gigabyte."""


def can_run_side_by_side() -> bool:
    return sys.platform == "linux"  # elsewhere it is not safe to fork


def side_by_side(
    execute: Callable[[Path], object], sources: Sequence[Path], at_once: int
) -> Generator[tuple[Path, str, float], None, None]:
    """Yield each source as it ends, with its output and seconds. After a failure, none starts."""
    context, waiting = multiprocessing.get_context("fork"), deque(sources)
    running: dict[Any, tuple[Path, Any, float]] = {}
    failure: Exception | None = None
    try:
        while running or (waiting and not failure):
            while waiting and not failure and len(running) < min(at_once, MOST_AT_ONCE):
                source, (receiver, sender) = waiting.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(execute, source, sender))
                process.start()
                sender.close()
                running[receiver] = source, process, time.monotonic()
            for ended in wait(list(running)):
                source, process, start = running.pop(ended)
                printed, error = _result(ended, source)
                process.join()
                failure = failure or error
                yield source, printed, time.monotonic() - start
    finally:
        for _, process, _ in running.values():  # Ctrl-C has reached them too
            process.join()
    if failure:
        raise failure


def _result(receiver: Any, source: Path) -> tuple[str, Exception | None]:
    try:
        return receiver.recv()
    except EOFError:
        return "", NotebookError(f"{source.stem}: the process that ran it died.")


def _work(execute: Callable[[Path], object], source: Path, sender: Connection) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    failure: Exception | None = None
    with suppress(KeyboardInterrupt, BrokenPipeError), redirect_stderr(io.StringIO()) as printed:
        try:
            execute(source)
        except (NotebookError, OSError) as error:
            failure = error
        sender.send((printed.getvalue(), failure))
