"""A Slurm cluster as a back end. Jobs outlast the sweep that submitted them; the next one waits."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock

from lihr_utils.backends import queue
from lihr_utils.backends.queue import Entry, SlurmError
from lihr_utils.backends.site import Site
from lihr_utils.environment import changed_environment
from lihr_utils.runs import notes
from lihr_utils.runs.jobs import Endings, J, Job, Report, cause_of, pickled
from lihr_utils.runs.machine import resolve_device
from lihr_utils.runs.store import Store
from lihr_utils.screen import Screen

FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1.0, 30.0
FILE_DELAY_SECONDS = 60.0
"""How long a shared file system may take to show what a job has written."""
SILENT_SECONDS = 600.0
"""How long Slurm may fail to answer, as it does while it restarts."""
AT_ONCE = 256
_OF_THE_CLUSTER = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}


@dataclass(frozen=True)
class _Task:
    """What a compute node runs. Its results, and its error, go through the store."""

    job: bytes
    device: str

    def __call__(self) -> None:
        job: Job = cloudpickle.loads(self.job)
        try:
            while not job.do(resolve_device(self.device), lambda *_: None):
                pass  # it has waited a little for another process's lock
        except Exception as error:
            notes.failures(job.store).write(job.lacking(), cause_of(error))
            raise

    def checkpoint(self) -> Any:
        """submitit requeues only what has this method. A run resumes from its saved state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


@dataclass(frozen=True)
class Slurm:
    site: Site
    node_device: str
    wanted_workers: int | None
    stack: int
    device = None
    """Nothing is known here of the nodes' memory or speed."""

    def check(self, store: Store) -> None:
        if missing := queue.missing_commands():
            raise ValueError(
                f"backend='slurm': {', '.join(missing)} not found on PATH. Run this on the "
                "cluster's login node, with its Slurm module loaded."
            )
        if "%" in str(store.root.resolve()) or "\\" in str(store.root.resolve()):
            raise ValueError(f"store={str(store.root)!r}: Slurm reads % and \\ in a log's path.")
        _submitit()

    def workers(self, jobs: int, bytes_each: float) -> int:
        return max(1, min(self.wanted_workers or AT_ONCE, jobs))

    def largest_stack(self, bytes_each: float) -> int:
        return self.stack

    def under_way(self, store: Store, ids: Sequence[str]) -> set[str]:
        """Say which results a job is queued or running for."""
        self.check(store)
        entries, tickets = queue.entries(store), notes.tickets(store)
        return {id_ for id_ in ids if entries.get(tickets.read(id_) or "", Entry()).live}

    def run(
        self, jobs: Sequence[J], bytes_each: float, report: Report, screen: Screen
    ) -> Endings[J]:
        store = jobs[0].store
        self.check(store)
        _logs(store).mkdir(parents=True, exist_ok=True)
        with FileLock(store.root / notes.FOLDER / "submitting.lock"):
            _wait_for_those_that_are_leaving(jobs, screen)
            under_way = self.under_way(store, [id_ for job in jobs for id_ in job.ids])
            new = [job for job in jobs if not under_way.issuperset(job.lacking())]
            self._submit(new, store)
        screen.line(
            f"Slurm: {len(new)} job(s) submitted, {len(jobs) - len(new)} there already. They go "
            f"on after Ctrl-C; `scancel --name {queue.job_name(store)}` stops them."
        )
        yield from _endings(jobs, screen)

    def _submit(self, jobs: Sequence[Job], store: Store) -> None:
        submitit, site = _submitit(), self.site
        executor = submitit.SlurmExecutor(_logs(store), max_num_timeout=site.requeues)
        executor.update_parameters(
            job_name=queue.job_name(store),
            time=site.minutes,
            # Slurm may signal a minute early, which must still leave a short job time to work.
            signal_delay_s=min(90, 5 * site.minutes),
            array_parallelism=self.wanted_workers or AT_ONCE,
            setup=site.setup,
            stderr_to_stdout=True,
            wckey=None,  # a site that enforces these does not know submitit's
            additional_parameters={"requeue": True, "ntasks": 1} | site.options,
        )
        tasks = [_Task(pickled(job), self.node_device) for job in jobs]
        size = queue.largest_array()
        hidden = dict.fromkeys([*_of_an_allocation(), *site.variables])
        refusals = submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError
        for start in range(0, len(jobs), size):
            try:
                with _uninterrupted(), changed_environment(hidden):
                    submitted = executor.submit_array(tasks[start : start + size])
                    for job, slurm_job in zip(jobs[start:], submitted, strict=False):
                        notes.tickets(store).write(job.ids, slurm_job.job_id)
            except refusals as error:
                kept = f" {start} job(s) were accepted, and will not be sent twice." * bool(start)
                raise SlurmError(f"Slurm refused the submission: {error}{kept}") from None


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and a hang-up: a job that got no ticket would be submitted again."""
    numbers = signal.SIGINT, signal.SIGHUP, signal.SIGTERM
    in_charge = threading.current_thread() is threading.main_thread()
    caught: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in numbers * in_charge
    }
    # A terminal signals sbatch too, which inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise ValueError("backend='slurm' needs submitit: pip install submitit") from None
    return submitit


def _logs(store: Store) -> Path:
    return store.root / notes.FOLDER / "slurm"


def _of_an_allocation() -> list[str]:
    """Name the variables that would impose the job that we are in on the ones that we submit."""
    if "SLURM_JOB_ID" not in os.environ:
        return []
    prefixes = "SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "CUDA_VISIBLE_DEVICES"
    return [name for name in os.environ.keys() - _OF_THE_CLUSTER if name.startswith(prefixes)]


def _tickets_of(job: Job) -> set[str]:
    return set(filter(None, map(notes.tickets(job.store).read, job.ids)))


def _wait_for_those_that_are_leaving(jobs: Sequence[Job], screen: Screen) -> None:
    """A cancelled job and a requeued one look alike until their processes have gone."""
    ours, deadline = set().union(*map(_tickets_of, jobs)), time.monotonic() + SILENT_SECONDS
    while ours and time.monotonic() < deadline:
        entries = queue.entries(jobs[0].store)
        if not any(entries.get(ticket, Entry()).state == "COMPLETING" for ticket in ours):
            return
        screen.status(0, "waiting for earlier Slurm jobs to stop")
        time.sleep(2 * FIRST_POLL_SECONDS)


def _endings(jobs: Sequence[J], screen: Screen) -> Endings[J]:
    store, pause, answered_at = jobs[0].store, FIRST_POLL_SECONDS, time.monotonic()
    waiting = {index: _tickets_of(job) for index, job in enumerate(jobs)}
    ended_at: dict[int, float] = {}
    while waiting:
        time.sleep(pause)
        pause = min(1.1 * pause, LONGEST_POLL_SECONDS)
        try:
            entries, answered_at = queue.entries(store), time.monotonic()
        except SlurmError:
            if time.monotonic() - answered_at > SILENT_SECONDS:
                raise
            continue
        for index, tickets in list(waiting.items()):
            job, own = jobs[index], {t: entries.get(t, Entry()) for t in sorted(tickets)}
            if any(entry.live for entry in own.values()):
                ended_at.pop(index, None)
            elif not job.lacking():
                del waiting[index]
                yield job, None
            elif error := _loss(job, own, answered_at - ended_at.setdefault(index, answered_at)):
                del waiting[index]
                yield job, error
        live = [entries[t] for t in set().union(*waiting.values()) if entries.get(t, Entry()).live]
        screen.status(1 - len(waiting) / len(jobs), _tally(live))


def _loss(job: Job, entries: dict[str, Entry], seconds_gone: float) -> str | None:
    """Explain a missing result, once it is sure that it will not come."""
    if noted := next(filter(None, map(notes.failures(job.store).read, job.lacking())), None):
        return noted
    ticket, entry = next(iter(entries.items()), ("?", Entry()))
    # One look is not enough: a job that is being requeued may pass through such a state.
    may_have_written = entry.state in ("COMPLETED", "FAILED", "UNKNOWN")
    if seconds_gone <= (FILE_DELAY_SECONDS if may_have_written else 0):
        return None
    return ended_without_result(job.store, ticket, entry)


def ended_without_result(store: Store, ticket: str, entry: Entry) -> str:
    log = _logs(store) / f"{ticket}_0_log.out"
    if log.exists():
        hint = f"See {log}"
    elif entry.state == "CANCELLED":
        hint = "It had not started"
    else:
        hint = f"It left no log: can the nodes write to {store.root}?"
    return f"Slurm job {ticket} ended as {entry.state} without a result; a rerun resumes it. {hint}"


def _tally(entries: Sequence[Entry]) -> str:
    counts = Counter(
        entry.state.lower() + f" ({entry.reason})" * (entry.reason != "None") for entry in entries
    )
    return "Slurm: " + (", ".join(f"{n} {state}" for state, n in counts.most_common()) or "ending")
