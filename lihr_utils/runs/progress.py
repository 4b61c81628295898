"""How far a sweep has come, and how long the rest should take."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.curve import Row
from lihr_utils.screen import Screen
from lihr_utils.tasks.orbits import has_found_group
from lihr_utils.tasks.task import Task

if TYPE_CHECKING:
    from lihr_utils.runs.run import Run

OnEval = Callable[[RunConfig, Row], object]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def describe(config: RunConfig) -> str:
    settings = config.settings
    words = [settings["task"], settings["method"]]
    if config.method in ("lihr_rand", "lihr_max"):
        words += [f"α={settings['alpha']:g}", f"σ={settings['sigma']:g}"]
    if "partners" in settings:
        is_found = isinstance(config.task, Task) and has_found_group(config.task)
        leaks = settings["partners"] == "orbit" and not is_found
        words.append(settings["partners"] + " (leaks)" * leaks)
    if settings.get("group") == "lifted":
        words.append("lifted")
    if callable(config.model):
        words.append(settings["model"])
    if config.optimizer != "adamw":
        words.append(settings["optimizer"])
    if config.validation_fraction:
        words.append(f"(a trial at lr {config.lr:g})")
    return f"{' '.join(words)}, seed {config.seed}"


@dataclass
class _Job:
    config: RunConfig
    step_seconds: float
    end: int
    step: int = 0
    latest: Row | None = None
    passed_on: float = -1
    """The step of the last row that `on_eval` has had."""
    finished: bool = False


class Progress:
    """Runs that have not grokked are expected to use the share of their budget that others did."""

    def __init__(
        self,
        screen: Screen,
        jobs: list[tuple[RunConfig, float]],
        workers: int,
        on_eval: OnEval | None = None,
    ) -> None:
        self.on_eval = on_eval
        self.screen, self.workers, self.started = screen, workers, time.monotonic()
        self.jobs = {c.run_id: _Job(c, seconds, c.max_steps) for c, seconds in jobs}
        self.budget_shares: list[float] = []
        self.timed_seconds = 0.0

    def report(self, run_id: str, step: int, end: int, latest: Row) -> None:
        job = self.jobs[run_id]
        if job.finished:
            return
        # A first report may come from a resumed run, whose earlier steps took none of this time.
        if job.latest is not None:
            self.timed_seconds += (step - job.step) * job.step_seconds
        job.step, job.end = step, end
        self._evaluated(job, latest)
        self._draw()

    def _evaluated(self, job: _Job, row: Row) -> None:
        job.latest = row
        if self.on_eval and row["step"] > job.passed_on:
            job.passed_on = row["step"]
            self.on_eval(job.config, dict(row))

    def finish(self, config: RunConfig, run: "Run") -> None:
        job = self.jobs[config.run_id]
        job.finished = True
        if run.record:
            for row in run._curve:  # a worker's last reports may still be on their way
                self._evaluated(job, row)
            self.budget_shares.append(run.record["outcome"]["steps"] / config.max_steps)
        count = sum(job.finished for job in self.jobs.values())
        self.screen.line(f"[{count}/{len(self.jobs)}] {describe(config)}: {run.summary()}")

    def seconds_left(self) -> float:
        share = statistics.fmean(self.budget_shares or [1.0])
        left = []
        for job in self.jobs.values():
            if not job.finished:
                budget = job.config.max_steps
                expected = share * budget if job.step < share * budget else (job.step + budget) / 2
                end = job.end if job.end < budget else expected
                left.append((end - job.step) * job.step_seconds)
        elapsed = time.monotonic() - self.started
        # Once there is enough to go by, the pace seen replaces that of the trial steps.
        pace = elapsed / self.timed_seconds if self.timed_seconds > 30 else 1 / self.workers
        return max(sum(left) * pace, max(left, default=0.0))

    def _draw(self) -> None:
        left, elapsed = self.seconds_left(), time.monotonic() - self.started
        wait = f"{'about' if self.budget_shares else 'up to'} {duration(left)} left"
        running = [
            (job.config._named("method"), job.step, job.latest["train_acc"], job.latest["test_acc"])
            for job in self.jobs.values()
            if job.latest is not None and not job.finished
        ][:4]
        full = (f"{m} @{step:,}: train {a:.0%}, held-out {b:.0%}" for m, step, a, b in running)
        brief = ", ".join(f"{method} {held_out:.0%}" for method, _, _, held_out in running)
        share = elapsed / (elapsed + left)
        self.screen.status(share, " | ".join([wait, *full]), f"{wait} | held-out: {brief}")
