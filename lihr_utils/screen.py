"""Where progress is shown: a terminal, a log, a notebook, or the terminal behind papermill."""

import os
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

RELAY_FILE, RELAY_COLUMNS = "LIHR_RELAY_FILE", "LIHR_RELAY_COLUMNS"
"""`lihr run` copies this file to its terminal, which has that many columns (0 for a log)."""

LOG_EVERY_SECONDS, REDRAW_EVERY_SECONDS = 30.0, 0.25
_BAR, _BAR_COLUMNS = "{percentage:3.0f}% |{bar:6}| {desc}", 14


class StreamScreen:
    """Lines that stay, and under them a bar: redrawn on a terminal, and rare in a log."""

    def __init__(self, stream: TextIO, columns: int) -> None:
        self.stream, self.columns, self.logged_at = stream, columns, time.monotonic()
        self.bar = tqdm(
            total=1, file=stream, ncols=columns, bar_format=_BAR, leave=False, disable=not columns
        )

    def line(self, text: str) -> None:
        self.bar.clear()
        print(text, file=self.stream, flush=True)

    def status(self, share: float, text: str, brief: str | None = None) -> None:
        if not self.bar.disable:
            self.bar.n = share
            fits = _BAR_COLUMNS + len(text) <= self.columns
            self.bar.set_description_str(text if fits else brief or text)
        elif time.monotonic() - self.logged_at >= LOG_EVERY_SECONDS:
            self.logged_at = time.monotonic()
            self.line(f"{share:4.0%} {text}")

    def close(self) -> None:
        self.bar.close()


class NotebookScreen:
    """One output that is updated in place, and keeps only its first and last line in the end."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self.lines: list[str] = []
        self.drawn_at = 0.0
        self.output: Any = DisplayHandle()
        self.output.display({"text/plain": ""}, raw=True)

    def _show(self, lines: list[str]) -> None:
        self.output.update({"text/plain": "\n".join(lines)}, raw=True)

    def line(self, text: str) -> None:
        self.lines.append(text)
        self._show(self.lines[:1] + self.lines[1:][-8:])

    def status(self, share: float, text: str, brief: str | None = None) -> None:
        if time.monotonic() - self.drawn_at >= REDRAW_EVERY_SECONDS:  # Jupyter drops a flood
            self.drawn_at = time.monotonic()
            bar = tqdm.format_meter(share, 1, 0, prefix=text, bar_format=_BAR)
            self._show([*self.lines[:1], *self.lines[1:][-8:], bar])

    def close(self) -> None:
        self._show(self.lines[:1] + self.lines[1:][-1:])


Screen = StreamScreen | NotebookScreen


def in_notebook() -> bool:
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    return hasattr(shell, "kernel")


def terminal_columns() -> int:
    return shutil.get_terminal_size().columns - 1 if sys.stderr.isatty() else 0


@cache
def relay_warnings() -> None:
    """Behind papermill, a warning would otherwise reach the saved notebook alone."""
    if RELAY_FILE not in os.environ:
        return
    show = warnings.showwarning

    def show_and_relay(message: Warning | str, *details: Any) -> None:
        show(message, *details)
        with Path(os.environ[RELAY_FILE]).open("a", encoding="utf-8") as file:
            print(f"Warning: {message}", file=file)

    warnings.showwarning = show_and_relay  # type: ignore[assignment]


@contextmanager
def open_screen(visible: bool = True) -> Iterator[Screen]:
    if not visible or RELAY_FILE in os.environ:
        path = Path(os.environ[RELAY_FILE] if visible else os.devnull)
        columns = int(os.environ.get(RELAY_COLUMNS, 0)) if visible else 0
        with path.open("a", encoding="utf-8") as file, closing(StreamScreen(file, columns)) as one:
            yield one
    else:
        screen = NotebookScreen() if in_notebook() else StreamScreen(sys.stderr, terminal_columns())
        with closing(screen):
            yield screen
