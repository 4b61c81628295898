"""`train` and `sweep`: from configs to runs, by way of a store."""

import time
import warnings
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property

import torch

from lihr_utils.backends import Backend, BackendLike, open_backend
from lihr_utils.backends.stacking.job import StackJob, can_stack, stacks
from lihr_utils.checks import whole_number
from lihr_utils.models.catalogue import is_pretrained
from lihr_utils.models.pretrained import fetch_weights
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.formats import STATE
from lihr_utils.runs.jobs import Job
from lihr_utils.runs.machine import resolve_device
from lihr_utils.runs.notes import failures
from lihr_utils.runs.own_code import Metrics, checked, checked_metrics
from lihr_utils.runs.preflight import check_runnable, seconds_per_step
from lihr_utils.runs.progress import OnEval, Progress, duration
from lihr_utils.runs.recording import TrainingJob
from lihr_utils.runs.run import Run
from lihr_utils.runs.sizing import memory_needed
from lihr_utils.runs.store import StoreLike, open_store
from lihr_utils.screen import Screen, in_notebook, open_screen
from lihr_utils.tasks.task import Task

Device = str | torch.device


def train(
    config: RunConfig,
    store: StoreLike = None,
    *,
    device: Device = "auto",
    threads: int = 1,
    progress: bool = True,
    metrics: Metrics | None = None,
    on_eval: OnEval | None = None,
) -> Run:
    """Train one run in this process, or return it from the store, or resume it from there.

    Without a store, the run and its checkpoints last as long as the returned object. One thread
    gives the very result that a sweep gives; more are faster and round differently. `sweep`
    describes `metrics` and `on_eval`.

    >>> config = RunConfig(task="add", p=7, width=16, max_steps=20, eval_every=10)
    >>> train(config, progress=False).history["step"].tolist()
    [0, 10, 20]
    """
    whole_number("threads", threads, 1)
    plan = Plan([config], store, open_backend("local", device, 1), metrics=metrics)
    for config in plan.remaining:
        with open_screen(progress) as screen:
            tracker, job = plan.start(screen, on_eval), TrainingJob(plan.store, config, threads)
            while not job.do(resolve_device(device), tracker.report):
                screen.status(0, "waiting for another process, which is training this run")
            tracker.finish(config, plan.collect(config))
    return plan.runs()[0]


def sweep(
    configs: Iterable[RunConfig],
    store: StoreLike = None,
    workers: int | None = None,
    *,
    device: Device = "auto",
    backend: BackendLike = "local",
    progress: bool = True,
    metrics: Metrics | None = None,
    on_eval: OnEval | None = None,
) -> list[Run]:
    """Train what the store lacks, and return a run for each config, in the order given.

    A run that diverges or fails is returned as such while the others go on. `workers` is at
    most the number of CPUs available, which is also its default on the CPU; on a GPU that is 1.

    `backend` is "local", "stack" (many runs as one, for a GPU), "gpus" (a worker on each) or
    "slurm"; or a mapping with such a `name` and its settings; or a YAML file of that mapping.

    `metrics` maps names to functions of (model, task), each of which adds a column to `history`.
    They become part of each config, and so of its id. `on_eval(config, row)` is called in this
    process with each row of a run that trains, as it comes; from a cluster, when the run has ended.
    """
    opened = open_backend(backend, device, workers)
    if opened.device is None and store is None:
        raise ValueError("store=None: backend 'slurm' needs a folder that its nodes can reach.")
    plan = Plan(configs, store, opened, metrics=metrics)
    with open_screen(progress) as screen:
        screen.line(plan.summary())
        plan.train(screen, on_eval)
    return plan.runs()


def _up_to_date(config: RunConfig, metrics: Metrics | None) -> RunConfig:
    """Add the sweep's metrics, and identify the user's functions as they are now."""
    if changed := config._changed_code():
        warnings.warn(
            f"{changed} has changed since its config was made, and runs as it is now. To give each "
            "config a value of its own, use functools.partial.",
            stacklevel=5,
        )
    if metrics := checked_metrics(metrics):
        return config.replace(metrics=(config.metrics or {}) | metrics)
    return config.replace() if changed else config


class Plan:
    """A checked list of configs, divided into what is stored and what remains.

    A plan that is `only_looking` accepts runs that this machine could not train.
    """

    def __init__(
        self,
        configs: Iterable[RunConfig],
        store: StoreLike,
        backend: Backend,
        only_looking: bool = False,
        metrics: Metrics | None = None,
    ) -> None:
        if isinstance(configs, RunConfig):
            raise ValueError("configs must be a list of RunConfig; for a single one, use train().")
        self.configs = list(configs)
        for config in self.configs:
            if not isinstance(config, RunConfig):
                raise ValueError(f"config={config!r}: must be a RunConfig.")
        self.configs = [_up_to_date(config, metrics) for config in self.configs]
        for task in {config.task for config in self.configs if isinstance(config.task, Task)}:
            task.forget_transform_fingerprint()
        self.backend, self.device, self.store = backend, backend.device, open_store(store)
        distinct = {config.run_id: config for config in self.configs}
        self.records = {run_id: self.store.find(config) for run_id, config in distinct.items()}
        self.errors: dict[str, str] = {}
        self.remaining = [c for run_id, c in distinct.items() if self.records[run_id] is None]
        self.obstacle: str | None = None
        try:
            check_runnable(self.remaining, self.device)
        except ValueError as error:
            if not only_looking:
                raise
            self.obstacle = str(error)
        self.stacks = self._grouped([] if self.obstacle else self.remaining)
        self._largest = max((len(each) * memory_needed(each[0]) for each in self.stacks), default=1)
        self.workers = backend.workers(len(self.stacks), self._largest)

    def _grouped(self, configs: list[RunConfig]) -> list[list[RunConfig]]:
        if self.backend.stack == 1:
            return [[config] for config in configs]
        return stacks(configs, lambda config: self.backend.largest_stack(memory_needed(config)))

    @cached_property
    def _step_seconds(self) -> list[float]:
        """A cluster's are unknown, and count as none: to choose it is to ask for a long job."""
        return [seconds_per_step(c, self.device) if self.device else 0.0 for c in self.remaining]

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
        if begun := sum((self.store.folder(config) / STATE).exists() for config in self.remaining):
            text += f" Resuming {begun} of them."
        if (count := sum(len(stack) > 1 for stack in self.stacks)) > 0:
            text += f" {sum(len(s) for s in self.stacks if len(s) > 1)} go into {count} stack(s)."
        if self.device is None:
            return text
        return (
            f"{text} About {duration(self.longest_seconds)} on {self.workers} {self.device.type} "
            f"worker{'s' * (self.workers > 1)} if all use their whole budget"
            f"{', without any gain from stacking' * (count > 0)}."
        )

    def start(self, screen: Screen, on_eval: OnEval | None = None) -> Progress:
        """Download the pretrained weights that the remaining runs need, and start the clock."""
        if on_eval is not None:
            checked("on_eval", on_eval)
        needed = [config.settings for config in self.remaining if is_pretrained(config.model)]
        for name, revision in {(each["model"], each["revision"]) for each in needed}:
            screen.status(0, f"fetching {name}")
            fetch_weights(name, revision, quiet=in_notebook())
        jobs = list(zip(self.remaining, self._step_seconds, strict=True))
        return Progress(screen, jobs, self.workers, on_eval)

    def train(self, screen: Screen, on_eval: OnEval | None = None) -> None:
        if not self.remaining:
            return
        tracker, start = self.start(screen, on_eval), time.monotonic()
        configs, noted = {config.run_id: config for config in self.remaining}, failures(self.store)
        jobs = self._jobs(self.backend.under_way(self.store, list(configs)))
        noted.clear(configs)
        with closing(self.backend.run(jobs, self._largest, tracker.report, screen)) as endings:
            for job, error in endings:
                if error:
                    noted.write(lost := job.lacking(), error)
                    self.errors |= dict.fromkeys(lost, error)
                for config in map(configs.__getitem__, job.ids):
                    tracker.finish(config, self.collect(config))
        tail = f"; {len(self.errors)} failed" if self.errors else ""
        screen.line(f"Finished in {duration(time.monotonic() - start)}{tail}.")

    def _side_by_side(self) -> list[list[RunConfig]]:
        """Where one worker has a GPU to itself, join as many stacks as fit into one job."""
        on_gpu = self.device is not None and self.device.type == "cuda"
        if not on_gpu or self.workers > 1 or self.backend.stack == 1:
            return self.stacks
        joined: list[list[RunConfig]] = [[]]
        for stack in (each for each in self.stacks if can_stack(each[0])):
            both = joined[-1] + stack
            if len(both) <= self.backend.largest_stack(max(map(memory_needed, both))):
                joined[-1] = both
            else:
                joined.append(stack)
        return joined + [each for each in self.stacks if not can_stack(each[0])]

    def _jobs(self, under_way: set[str]) -> list[Job]:
        """A run that an earlier sweep's job still has is waited for, outside any new stack."""
        jobs: list[Job] = []
        for stack in self._side_by_side():
            new = [config for config in stack if config.run_id not in under_way]
            if len(new) > 1:
                jobs.append(StackJob(self.store, new))
            alone = [c for c in stack if len(new) == 1 or c.run_id in under_way]
            jobs += [TrainingJob(self.store, config) for config in alone]
        return jobs

    def collect(self, config: RunConfig) -> Run:
        self.records[config.run_id] = self.store.find(config)
        return self._run(config)

    def _run(self, config: RunConfig) -> Run:
        return Run(config, self.store, self.records[config.run_id], self.errors.get(config.run_id))

    def runs(self) -> list[Run]:
        return [self._run(config) for config in self.configs]
