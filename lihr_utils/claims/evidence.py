"""One profile's runs and measurements, as a claim asks for them: all of its seeds, or none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import pandas as pd

from lihr_utils.runs.measures import Measure
from lihr_utils.study.accuracies import accuracies
from lihr_utils.study.arms import Arm
from lihr_utils.study.frames import NOT_RUN
from lihr_utils.study.paper import paper_table
from lihr_utils.study.study import Study
from lihr_utils.tasks.text import TEXT_OPERATIONS

Role = Literal["tested", "baseline", "poster"]
"""What the claim is about, what that is measured against, or a stand-in for the poster's models."""


class NotRunError(Exception):
    """Something that a claim needs is not in the store."""


@dataclass(frozen=True)
class Use:
    """Runs on one task that a claim has read, and the column by which it scores them, if any."""

    runs: pd.DataFrame
    role: Role
    scored: str | None = None


class Evidence:
    """`uses` gathers the runs on which a finding rests, for the gate."""

    def __init__(self, study: Study) -> None:
        self.study, self.profile, self.sizes = study, study.profile, study.profile.curvature
        self.name = self.profile.name + " with changes" * bool(study.overrides)
        self.uses: list[Use] = []
        self.notes: list[str] = []
        self._frames: dict[str, pd.DataFrame | None] = {}

    def stored(
        self, task: str, arm: Arm, seeds: Sequence[int] | None = None
    ) -> pd.DataFrame | None:
        seeds = seeds or self.profile.seeds
        key = repr((task, arm.method, arm.label, arm.changes, seeds))
        if key not in self._frames:
            runs = self.study.runs(task, arm, seeds, stored_only=True)
            whole = not (runs["status"] == NOT_RUN).any()
            runs = accuracies(runs) if whole and task in TEXT_OPERATIONS else runs
            self._frames[key] = runs.set_axis(list(seeds)) if whole else None
        return self._frames[key]

    def required(self, task: str, arm: Arm, seeds: Sequence[int] | None = None) -> pd.DataFrame:
        if (runs := self.stored(task, arm, seeds)) is None:
            raise NotRunError
        return runs

    def use(self, runs: pd.DataFrame, role: Role, scored: str | None = None) -> pd.DataFrame:
        self.uses += [Use(runs, role, scored)] * (len(runs) > 0)
        return runs

    def runs(
        self,
        task: str,
        arm: Arm,
        role: Role = "tested",
        scored: str | None = None,
        seeds: Sequence[int] | None = None,
    ) -> pd.DataFrame:
        """Return a row a seed, indexed by it, so that arithmetic on two arms pairs their seeds."""
        return self.use(self.required(task, arm, seeds), role, scored)

    def values(
        self, measure: str | Measure, runs: pd.DataFrame, /, **settings: Any
    ) -> pd.DataFrame:
        """Return a measurement of each run, indexed as they are. A diverged one has NaN."""
        found = self.study.measure(measure, runs, stored_only=True, **settings)
        if (found["status"] == NOT_RUN).any():
            raise NotRunError
        return found.set_axis(runs.index)


@cache
def tabled(task: str, method: str, table: int, alpha: float | None = None) -> tuple[float, float]:
    """Return a mean and standard deviation from the paper; NaN where its table has none."""
    rows = paper_table(table).query("task == @task and method == @method")
    rows = rows if alpha is None else rows[rows["alpha"] == alpha]
    return rows["paper"].mean(), rows["paper_std"].mean()
