"""`train` and `sweep`: from configs to runs, by way of a store."""

import time
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property

import torch

from lihr_utils.checks import whole_number
from lihr_utils.models.catalogue import is_pretrained
from lihr_utils.models.pretrained import fetch_weights
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.machine import resolve_device
from lihr_utils.runs.planning import check_runnable, seconds_per_step
from lihr_utils.runs.progress import Progress, duration
from lihr_utils.runs.run import Run
from lihr_utils.runs.screen import Screen, in_notebook, open_screen
from lihr_utils.runs.sizing import memory_needed
from lihr_utils.runs.store import StoreLike, open_store
from lihr_utils.runs.training import TrainingJob
from lihr_utils.runs.workers import count_workers, run_jobs
from lihr_utils.tasks.task import Task

Device = str | torch.device


def train(
    config: RunConfig,
    store: StoreLike = None,
    *,
    device: Device = "auto",
    threads: int = 1,
    progress: bool = True,
) -> Run:
    """Train one run in this process, or return it from the store, or resume it from there.

    Without a store, the run and its checkpoints last as long as the returned object. One thread
    gives the very result that a sweep gives; more are faster and round differently.

    >>> config = RunConfig(task="add", p=7, width=16, max_steps=20, eval_every=10)
    >>> train(config, progress=False).history["step"].tolist()
    [0, 10, 20]
    """
    whole_number("threads", threads, 1)
    plan = Plan([config], store, 1, device)
    if plan.remaining:
        with open_screen(progress) as screen:
            tracker = plan.start(screen)
            while not TrainingJob(plan.store, config, plan.device, threads).do(tracker.report):
                screen.status(0, "waiting for another process, which is training this run")
            tracker.finish(config, plan.collect(config))
    return plan.runs()[0]


def sweep(
    configs: Iterable[RunConfig],
    store: StoreLike = None,
    workers: int | None = None,
    *,
    device: Device = "auto",
    progress: bool = True,
) -> list[Run]:
    """Train what the store lacks, and return a run for each config, in the order given.

    A run that diverges or fails is returned as such while the others go on. `workers` is at
    most the number of CPUs available, which is also its default on the CPU; on a GPU that is 1.
    """
    plan = Plan(configs, store, workers, device)
    with open_screen(progress) as screen:
        screen.line(plan.summary())
        plan.train(screen)
    return plan.runs()


class Plan:
    """A checked list of configs, divided into what is stored and what remains.

    A plan that is `only_looking` accepts runs that this machine could not train.
    """

    def __init__(
        self,
        configs: Iterable[RunConfig],
        store: StoreLike,
        workers: int | None,
        device: Device,
        only_looking: bool = False,
    ) -> None:
        if isinstance(configs, RunConfig):
            raise ValueError("configs must be a list of RunConfig; for a single one, use train().")
        self.configs = list(configs)
        for config in self.configs:
            if not isinstance(config, RunConfig):
                raise ValueError(f"config={config!r}: must be a RunConfig.")
        for task in {config.task for config in self.configs if isinstance(config.task, Task)}:
            task.forget_transform_fingerprint()
        self.device, self.store = resolve_device(device), open_store(store)
        distinct = {config.run_id: config for config in self.configs}
        self.records = {run_id: self.store.find(config) for run_id, config in distinct.items()}
        self.errors: dict[str, str | None] = {}
        self.remaining = [c for run_id, c in distinct.items() if self.records[run_id] is None]
        self.obstacle: str | None = None
        try:
            check_runnable(self.remaining, self.device)
        except ValueError as error:
            if not only_looking:
                raise
            self.obstacle = str(error)
        largest = max(map(memory_needed, [] if self.obstacle else self.remaining), default=1.0)
        self.workers = count_workers(workers, self.device, len(self.remaining), largest)

    @cached_property
    def _step_seconds(self) -> list[float]:
        return [seconds_per_step(config, self.device) for config in self.remaining]

    @property
    def longest_seconds(self) -> float:
        """The time for the remaining runs if none stops before its budget."""
        each = [c.max_steps * s for c, s in zip(self.remaining, self._step_seconds, strict=True)]
        return max(sum(each) / self.workers, max(each, default=0.0))

    def summary(self) -> str:
        stored = len(self.records) - len(self.remaining)
        text = f"Runs: {stored} stored, {len(self.remaining)} remaining."
        if not self.remaining:
            return text
        if self.obstacle:
            return f"{text} They could not be trained here: {self.obstacle}"
        return (
            f"{text} About {duration(self.longest_seconds)} on {self.workers} {self.device.type} "
            f"worker{'s' * (self.workers > 1)} if all use their whole budget."
        )

    def start(self, screen: Screen) -> Progress:
        """Download the pretrained weights that the remaining runs need, and start the clock."""
        needed = [config.settings for config in self.remaining if is_pretrained(config.model)]
        for name, revision in {(each["model"], each["revision"]) for each in needed}:
            screen.status(0, f"fetching {name}")
            fetch_weights(name, revision, quiet=in_notebook())
        jobs = list(zip(self.remaining, self._step_seconds, strict=True))
        return Progress(screen, jobs, self.workers)

    def train(self, screen: Screen) -> None:
        if not self.remaining:
            return
        tracker, start = self.start(screen), time.monotonic()
        jobs = [TrainingJob(self.store, config, self.device) for config in self.remaining]
        with closing(run_jobs(jobs, self.workers, tracker.report)) as endings:
            for job, error in endings:
                self.errors[job.id] = error
                tracker.finish(job.config, self.collect(job.config))
        failed = sum(error is not None for error in self.errors.values())
        tail = f"; {failed} failed" if failed else ""
        screen.line(f"Finished in {duration(time.monotonic() - start)}{tail}.")

    def collect(self, config: RunConfig) -> Run:
        self.records[config.run_id] = self.store.find(config)
        return self._run(config)

    def _run(self, config: RunConfig) -> Run:
        return Run(config, self.store, self.records[config.run_id], self.errors.get(config.run_id))

    def runs(self) -> list[Run]:
        return [self._run(config) for config in self.configs]
