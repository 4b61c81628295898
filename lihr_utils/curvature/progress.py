"""A progress bar for an estimator, which appears only once it has run for a while."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from lihr_utils.screen import Screen, open_screen

QUIET_SECONDS, REDRAW_SECONDS = 2.0, 0.25
_count: ContextVar[Callable[[], None] | None] = ContextVar("count", default=None)


def count_one() -> None:
    """Note that one product, or one loss, on one batch is done."""
    if count := _count.get():
        count()


@contextmanager
def showing(name: str, total: int, visible: bool) -> Iterator[None]:
    """Follow up to `total` counts, or 0 if that is unknown. Of nested bars, the outer one rules."""
    if _count.get():
        yield
        return
    started, done = time.monotonic(), 0
    due = started + QUIET_SECONDS
    screen: Screen | None = None

    def count() -> None:
        nonlocal done, due, screen
        done += 1
        if visible and (now := time.monotonic()) >= due:
            screen, due = screen or stack.enter_context(open_screen()), now + REDRAW_SECONDS
            left = tqdm.format_interval((now - started) * max(total / done - 1, 0))
            rest = f", up to {left} left" if total else ""
            screen.status(min(done / total, 1) if total else 0, f"{name}: {done:,} passes{rest}")

    with ExitStack() as stack:
        stack.callback(_count.reset, _count.set(count))
        yield
