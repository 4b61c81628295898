"""An experiment as a grid: tasks × arms × seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any

from lihr_utils.profiles import Profile
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.run import Run
from lihr_utils.study.arms import METHOD_LABELS as METHOD_LABELS
from lihr_utils.study.arms import Arm as Arm
from lihr_utils.tasks.audit import leaked_share
from lihr_utils.tasks.catalogue import task_title
from lihr_utils.tasks.task import Task


def in_a_sentence(label: str) -> str:
    return label.lower() if label[1:].islower() else label


def seeds_text(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def hardware(runs: Sequence[Run]) -> str:
    machines = [m for run in runs for m in (run.record["machine"], *run.record["earlier_machines"])]
    names = {m["hardware"] + " (stacked)" * m.get("stacked", False) for m in machines}
    *others, last = sorted(names) or [""]
    return f"{', '.join(others)} and {last}" if others else last


@lru_cache(maxsize=64)
def _leaked_share(task: Task, transform_fingerprint: str) -> float:
    return leaked_share(task)


@dataclass(frozen=True)
class Grid:
    profile: Profile
    tasks: Sequence[Any]
    """Names, or `Task`s."""
    arms: Sequence[Arm]
    seeds: Sequence[int]
    look_up: Callable[[RunConfig], Run]

    def arms_on(self, task: str) -> list[Arm]:
        return [arm for arm in self.arms if arm.only_on is None or task in arm.only_on]

    def cells(self) -> Iterator[tuple[str, Arm]]:
        return ((task, arm) for task in self.tasks for arm in self.arms_on(task))

    def configs(self, task: str | Task, arm: Arm) -> list[RunConfig]:
        return [self.profile.config(task, arm.method, seed, **arm.changes) for seed in self.seeds]

    def all_configs(self) -> list[RunConfig]:
        return [config for cell in self.cells() for config in self.configs(*cell)]

    def runs(self, task: str | Task, arm: Arm) -> list[Run]:
        """Return a run for each seed; one that the store lacks has the status "not run"."""
        return [self.look_up(config) for config in self.configs(task, arm)]

    def splits(self, task: str) -> list[Task]:
        """Return the task's data under each seed."""
        return [config.build_task() for config in self.configs(task, Arm("weight_decay"))]

    def label(self, task: str | Task, arm: Arm) -> str:
        """Name an arm. One that shows the model held-out inputs says so, and how often."""
        configs = self.configs(task, arm)
        if configs[0].settings.get("partners") != "orbit":
            return arm.label
        share = fmean(
            _leaked_share(t, t.transform_fingerprint) for t in map(RunConfig.build_task, configs)
        )
        return f"{arm.label} (leaks {share:.0%})"

    def title(self, task: str | Task, arm: Arm | None = None) -> str:
        settings = self.configs(task, arm or Arm("weight_decay"))[0].settings
        return task_title(settings["task"]) + (f" (mod {settings['p']})" if "p" in settings else "")

    def provenance(self) -> str:
        """Name the seeds and the hardware, and count the runs that are missing."""
        runs = [run for cell in self.cells() for run in self.runs(*cell)]
        if not (stored := [run for run in runs if run.record]):
            return f"{seeds_text(self.seeds)}; not run"
        missing = len(runs) - len(stored)
        gap = f"; {missing} of {len(runs)} runs not run" if missing else ""
        return f"{seeds_text(self.seeds)}; trained on {hardware(stored)}{gap}"
