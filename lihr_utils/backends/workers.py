"""Local workers. Each has an executor of its own, so that a dead one takes a single job along."""

import os
import queue
import re
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import cloudpickle
import loky
import torch
from loky.backend import get_context
from loky.process_executor import TerminatedWorkerError

from lihr_utils.runs.jobs import Attempt, Endings, J, Report, attempt, pickled

ATTEMPTS, LOSSES_TO_WARN = 2, 3
_OF_THE_GPU = re.compile(r"CUDA (driver|error|unknown|out of memory)|cuDNN error|AcceleratorError")
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
"""Without these, glibc hands a step's tensors back to the kernel, and faults them in again."""
_reports: Any = None


def run_here(jobs: Iterable[J], device: torch.device, report: Report) -> Endings[J]:
    waiting = deque(jobs)
    while waiting:
        job = waiting.popleft()
        result = attempt(job, device, report)
        if result.busy:
            waiting.append(job)
        else:
            yield job, result.error


def run_on_workers(
    jobs: Sequence[J], devices: Sequence[torch.device], report: Report
) -> Endings[J]:
    """Feed a worker on each of `devices` from one queue."""
    pickles, waiting = [pickled(job) for job in jobs], deque(range(len(jobs)))
    workers = [_Worker(device) for device in devices]
    running: dict[Future[Attempt], tuple[_Worker, int]] = {}
    lost_on: list[list[torch.device]] = [[] for _ in jobs]
    try:
        while waiting or running:
            for worker in workers:
                if any(worker is taken for taken, _ in running.values()):
                    continue
                suited = (i for i in waiting if worker in _suited(workers, lost_on[i]))
                if (index := next(suited, None)) is not None:
                    waiting.remove(index)
                    running[worker.submit(pickles[index])] = worker, index
            done, _ = wait(running, timeout=0.25, return_when=FIRST_COMPLETED)
            for worker in workers:
                worker.forward_reports(report)
            for future in done:
                worker, index = running.pop(future)
                result = worker.collect(future)
                if worker.losses_in_a_row:
                    lost_on[index].append(worker.device)
                if worker.losses_in_a_row and len(lost_on[index]) < ATTEMPTS:
                    waiting.appendleft(index)
                elif worker.losses_in_a_row:
                    yield jobs[index], f"{result.error} (tried {ATTEMPTS} times)"
                elif result.busy:
                    waiting.append(index)
                else:
                    yield jobs[index], result.error
    finally:
        for worker in workers:
            worker.stop()


def _suited(workers: list["_Worker"], lost_on: list[torch.device]) -> list["_Worker"]:
    """A broken GPU fails fast, and is always free. So a retry waits for the soundest other one."""
    if not lost_on:
        return workers
    others = [worker for worker in workers if worker.device not in lost_on] or workers
    fewest = min(worker.losses_in_a_row for worker in others)
    return [worker for worker in others if worker.losses_in_a_row == fewest]


class _Worker:
    """One spawned process, started when it is first needed and again after it has died."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.losses_in_a_row = device, 0
        self.executor: Any = None
        self.reports: Any = None

    def submit(self, job: bytes) -> Future[Attempt]:
        if self.executor is None:
            self.reports = get_context("loky").Queue()
            environment = _ONE_THREAD | KEEP_FREED_MEMORY
            self.executor = loky.ProcessPoolExecutor(
                1, initializer=_start, initargs=(self.reports, os.getpid()), env=environment
            )
        try:
            return self.executor.submit(_work, job, self.device)
        except TerminatedWorkerError:  # it died while it had no job
            self.stop()
            return self.submit(job)

    def collect(self, future: Future[Attempt]) -> Attempt:
        """A job is lost if the process died, or met a CUDA error, which may have spoilt it."""
        try:
            result = future.result()
            lost = bool(_OF_THE_GPU.search(result.error or ""))
        except TerminatedWorkerError:
            result, lost = Attempt(error="its worker died; is memory short?"), True
        self.losses_in_a_row = self.losses_in_a_row + 1 if lost else 0
        if lost:
            self.stop()
        if self.losses_in_a_row == LOSSES_TO_WARN:
            news = f"The worker on {self.device} has lost {LOSSES_TO_WARN} jobs in a row."
            warnings.warn(f"{news} The last: {result.error}", stacklevel=2)
        return result

    def forward_reports(self, report: Report) -> None:
        while self.executor is not None:
            try:
                report(*self.reports.get_nowait())
            except queue.Empty:
                return

    def stop(self) -> None:
        if self.executor is not None:
            self.executor.shutdown(wait=True, kill_workers=True)
            self.reports.close()
            self.executor = None


def _start(reports: Any, parent: int) -> None:
    global _reports
    _reports = reports
    follow_parent(parent)


def follow_parent(parent: int) -> None:
    """Ctrl-C is the parent's to handle; a parent that was killed outright can handle nothing."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _work(job: bytes, device: torch.device) -> Attempt:
    return attempt(cloudpickle.loads(job), device, lambda *status: _reports.put(status))
