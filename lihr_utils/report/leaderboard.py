"""Notebook 09's contest: a search on validation inputs, a race on held-out ones, and a recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from scipy.stats import qmc

from lihr_utils.report.summaries import mean_steps
from lihr_utils.runs.run import Run
from lihr_utils.study.grid import Arm, Grid
from lihr_utils.study.study import Study

Range = tuple[float, float]

VALIDATION_FRACTION, SMALL_INIT_STD = 0.1, 0.02
SIGMAS: Range = (0.002, 0.04)
_RATES, _DECAYS = (1e-3, 3e-2), (0.3, 3.0)


@dataclass(frozen=True)
class Contestant:
    label: str
    settings: dict[str, Any]
    rates: Range = _RATES
    decays: Range | None = _DECAYS


CONTESTANTS = {
    "adamw": Contestant("Tuned AdamW", {"optimizer": "adamw"}),
    "small_init": Contestant("Small init", {"optimizer": "adamw", "init_std": SMALL_INIT_STD}),
    "grokfast": Contestant("Grokfast", {"optimizer": "grokfast"}),
    "ortho_grad": Contestant("OrthoGrad", {"optimizer": "ortho_grad"}),
    "muon": Contestant("Muon", {"optimizer": "muon"}),
    # Lion moves every weight by the whole rate.
    "norm_clip": Contestant("Norm clipping", {"optimizer": "norm_clip"}, (5e-4, 1.5e-2), None),
}


def candidates(contestant: Contestant, with_lihr: bool, count: int) -> list[dict[str, float]]:
    """Spread settings over the ranges, on a log scale. A larger count keeps the earlier ones.

    With LIHR and without, the rates and decays are the same.
    """
    ranges = {"lr": contestant.rates, "weight_decay": contestant.decays}
    ranges["sigma"] = SIGMAS if with_lihr else None
    points = qmc.Halton(len(ranges), scramble=False).random(count + 1)[1:]  # the first is a corner
    return [
        {
            name: float(f"{ends[0] * (ends[1] / ends[0]) ** position:.2g}")
            for (name, ends), position in zip(ranges.items(), point, strict=True)
            if ends
        }
        for point in points
    ]


def standing(runs: Sequence[Run]) -> tuple[float, float, float]:
    """Sort by seeds that missed 99%, then by mean steps, then by the best accuracy reached."""
    missed = sum(run.steps_to_grok is None for run in runs)
    steps = mean_steps(runs)
    best = fmean(run.history["test_acc"].max() for run in runs)
    return missed, math.inf if steps is None else steps, -best


@dataclass(frozen=True)
class Entry:
    """A contestant, alone or with LIHR on top, and the settings that it may choose from."""

    contestant: Contestant
    with_lihr: bool
    candidates: list[dict[str, float]]

    @property
    def label(self) -> str:
        return self.contestant.label + " + LIHR" * self.with_lihr

    def arm(self, *changes: dict[str, Any]) -> Arm:
        settings = dict(self.contestant.settings)
        for each in changes:
            settings |= each
        return Arm("lihr_rand" if self.with_lihr else "weight_decay", self.label, **settings)


class Leaderboard:
    """Each stage reads the runs of the one before, so train them in turn."""

    def __init__(self, study: Study) -> None:
        self.study, self.sizes = study, study.profile.leaderboard
        self.task, self.search_seeds = study.profile.tasks[0], study.profile.seeds[:1]
        self.entries = [
            Entry(each, with_lihr, candidates(each, with_lihr, self.sizes.search_trials))
            for each in (CONTESTANTS[name] for name in self.sizes.contestants)
            for with_lihr in (False, True)
        ]
        self.budget = {"max_steps": self.sizes.race_steps, "eval_every": self.sizes.race_eval_every}

    def search(self, *entries: Entry) -> Grid:
        trial = {"max_steps": self.sizes.search_steps, "validation_fraction": VALIDATION_FRACTION}
        arms = [
            entry.arm(self.budget, trial, candidate)
            for entry in entries or self.entries
            for candidate in entry.candidates
        ]
        return self.study.grid([self.task], arms, self.search_seeds)

    def trials(self, entry: Entry) -> list[Run]:
        grid = self.search(entry)
        return [run for cell in grid.cells() for run in grid.runs(*cell)]

    def chosen(self, entry: Entry) -> dict[str, float] | None:
        """Return the best candidate on the validation inputs, once all have been tried."""
        trials = self.trials(entry)
        if not all(run.record for run in trials):
            return None
        return entry.candidates[min(range(len(trials)), key=lambda i: standing([trials[i]]))]

    def _tuned(self, entries: Sequence[Entry], **changes: Any) -> list[Arm]:
        return [e.arm(self.budget, best, changes) for e in entries if (best := self.chosen(e))]

    def race(self, *entries: Entry) -> Grid:
        """All seeds keep the search's split: another would hold out what the search has seen."""
        arms = self._tuned(entries or self.entries, split_seed=self.search_seeds[0])
        return self.study.grid([self.task], arms)

    def runs(self, entry: Entry) -> list[Run]:
        """Return an entry's runs in the race; none until every seed is there."""
        grid = self.race(entry)
        runs = [run for cell in grid.cells() for run in grid.runs(*cell)]
        return runs if all(run.record for run in runs) else []

    def ranking(self) -> list[Entry]:
        """List the entries that have raced, the best first."""
        return sorted(filter(self.runs, self.entries), key=lambda entry: standing(self.runs(entry)))

    def recipe(self) -> Entry | None:
        ranking = self.ranking()
        return ranking[0] if len(ranking) == len(self.entries) else None

    def confirmation(self) -> Grid:
        """The recipe's contestant, alone and with LIHR, as tuned, under seeds of its own."""
        recipe, size = self.recipe(), self.study.profile.confirmation
        pair = [e for e in self.entries if recipe and e.contestant is recipe.contestant]
        arms = self._tuned(pair, **size)
        if "norm_clip" in self.sizes.contestants:
            public = self.budget | {"optimizer": "norm_clip", "lr": 1e-3} | size
            arms.append(Arm("weight_decay", "Norm clipping, its authors' rate", ["mul"], **public))
        seeds = self.study.profile.seeds
        fresh = [max(seeds) + 1 + index for index in range(len(seeds))]
        return self.study.grid(self.sizes.confirmation_tasks, arms, fresh)
