"""One profile's runs and measurements, as a claim asks for them: all of its seeds, or none."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from lihr_utils.runs.run import Run
from lihr_utils.runs.stored_values import Measurement
from lihr_utils.study.grid import Arm
from lihr_utils.study.intervals import Finding
from lihr_utils.study.study import Study

TRAIN_OR_ORBIT = {"whole-orbit partners, which leak": {"partners": "orbit"}}


class NotRunError(Exception):
    """Something that a claim needs is not in the store."""


class Evidence:
    def __init__(self, study: Study) -> None:
        self.study, self.profile, self.sizes = study, study.profile, study.profile.curvature
        self.used_runs: dict[str, Run] = {}
        self.used_measurements: set[Path] = set()

    @cached_property
    def name(self) -> str:
        """Changed settings make another profile of it, so that `paper` means the paper's."""
        return self.profile.name + " with changes" * bool(self.study.overrides)

    def runs(self, task: str, arm: Arm, seeds: Sequence[int] | None = None) -> list[Run]:
        runs = self.study.grid([task], [arm], seeds).runs(task, arm)
        if not all(run.record for run in runs):
            raise NotRunError
        self.used_runs |= {run.id: run for run in runs}
        return runs

    def values(
        self,
        measure: Callable[..., Any],
        runs: Sequence[Run],
        steps: Sequence[int | None] | None = None,
        /,
        **settings: Any,
    ) -> pd.DataFrame:
        """Return a row for each run; that of a diverged one is all NaN. None is a last step."""
        rows = []
        for run, step in zip(runs, steps or [None] * len(runs), strict=True):
            wanted = Measurement(measure, run, step, **settings)
            found = wanted.find(self.study.store)
            if found is None and run.status != "diverged":
                raise NotRunError
            self.used_measurements |= {wanted.path} if wanted.path else set()
            rows.append({"lr": run.settings["lr"]} | (found["values"] if found else {}))
        return pd.DataFrame(rows)

    def find(self, measure: Callable[..., Finding], /, **reading: Any) -> Finding | None:
        try:
            return measure(self, **reading)
        except NotRunError:
            return None


def with_partners(arm: Arm, partners: str | None) -> Arm:
    """Change the partner rule of an arm that uses the group, and leave any other as it is."""
    mixes = arm.method in ("lihr_rand", "lihr_max", "data_aug") and arm.changes.get("alpha") != 0
    if partners is None or not mixes or "partners" in arm.changes:
        return arm
    return Arm(arm.method, arm.label, **arm.changes, partners=partners)
