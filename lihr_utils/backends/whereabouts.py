"""Where a run or measurement stands, by its store's records, locks and notes, and Slurm's queue."""

import sys
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from lihr_utils.backends import queue
from lihr_utils.backends.slurm import ended_without_result
from lihr_utils.runs import notes
from lihr_utils.runs.recording import TrainingJob
from lihr_utils.runs.store import Store
from lihr_utils.runs.stored_values import MeasuringJob

STATES = ["done", "running", "queued", "failed", "remaining"]


class States:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.errors: dict[str, str] = {}
        self.cautions: list[str] = []

    def of(self, job: TrainingJob | MeasuringJob) -> str:
        (id_,) = job.ids
        if not job.lacking():
            return "done"
        if _is_held(job.lock_file):
            return "running"
        error, ticket = notes.failures(self.store).read(id_), notes.tickets(self.store).read(id_)
        if ticket and self._queue is not None:
            entry = self._queue.get(ticket, queue.Entry())
            if entry.live:
                return "running" if entry.state == "RUNNING" else "queued"
            error = error or ended_without_result(self.store, ticket, entry)
        if error is None:
            return "remaining"
        self.errors[id_] = error
        return "failed"

    @cached_property
    def _queue(self) -> dict[str, queue.Entry] | None:
        try:
            return queue.entries(self.store)
        except OSError as error:
            self.cautions.append(
                f"Slurm cannot be asked, so queued work counts as remaining: {error}"
            )
            return None


def _is_held(lock_file: Path) -> bool:
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return _is_held_elsewhere(lock_file)


def _is_held_elsewhere(lock_file: Path) -> bool:
    """Ask without the right to write, which filelock needs."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        with lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
