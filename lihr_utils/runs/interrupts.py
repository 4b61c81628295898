"""Stopping training cleanly, at Ctrl-C or at a time limit, which acts as Ctrl-C does."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class OutOfTimeError(Exception):
    """The time limit ended a block."""


@contextmanager
def saving_at_interrupt(save: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Hold Ctrl-C back until the yielded function is called, between steps, and `save` first.

    A second Ctrl-C is not held back.
    """
    pressed = threading.Event()

    def hold_back(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def stop_if_asked() -> None:
        if pressed.is_set():
            save()
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours:
        signal.signal(signal.SIGINT, hold_back)
    try:
        yield stop_if_asked
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed.is_set():
            raise KeyboardInterrupt


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """End the block with `OutOfTimeError` after so many seconds. None sets no limit."""
    if seconds is None:
        yield
        return
    expired = threading.Event()

    def interrupt() -> None:
        expired.set()
        _thread.interrupt_main()

    # A shell's background job ignores Ctrl-C.
    callers_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), interrupt)
    try:
        timer.start()
        yield
    except KeyboardInterrupt:
        if expired.is_set():
            raise OutOfTimeError from None
        raise
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, callers_handler)
