"""The steps that one method saves against another, seed by seed."""

import math
from dataclasses import dataclass

from lihr_utils.runs.curve import GROKKED
from lihr_utils.runs.run import Run
from lihr_utils.study.frames import NOT_RUN, Runs, to_frame
from lihr_utils.study.intervals import PERCENT, saving, steps_bounds


@dataclass(frozen=True)
class Comparison:
    """The share of the baseline's steps that is saved; a negative one is a loss.

    `low` and `high` are its 95% interval. If a run never got there, `saving` is NaN, and only
    `at_least` or `at_most` may be known. `sooner` and `later` count the pairs of runs.
    """

    saving: float = math.nan
    low: float = math.nan
    high: float = math.nan
    at_least: float = math.nan
    at_most: float = math.nan
    seeds: int = 0
    sooner: int = 0
    later: int = 0
    text: str = NOT_RUN

    def __str__(self) -> str:
        return self.text


def compare(runs: Runs, baseline: Runs, accuracy: float = GROKKED) -> Comparison:
    """Say what share of the baseline's steps to a held-out accuracy the runs do without.

    Runs pair by task and seed, since those share a split, a start and their batches. Each side
    needs exactly one run for each. The mean of the ratios is geometric, over tasks and then seeds.
    """
    ours, theirs = _by_task_and_seed("runs", runs), _by_task_and_seed("baseline", baseline)
    if not ours or not theirs:
        return Comparison()
    if alone := sorted(ours.keys() ^ theirs.keys()):
        task, seed = alone[0]
        raise ValueError(
            f"Runs are paired by task and seed, and only one side has seed {seed} on {task}."
        )
    if not all(run.record for run in [*ours.values(), *theirs.values()]):
        return Comparison()
    by_task: dict[str, tuple[list[Run], list[Run]]] = {task: ([], []) for task, _ in ours}
    for (task, seed), run in ours.items():
        by_task[task][0].append(run)
        by_task[task][1].append(theirs[task, seed])
    found = saving(list(by_task.values()), accuracy)
    pairs = [(ours[key], theirs[key]) for key in ours]
    return Comparison(
        saving=found.least if found.least == found.most else math.nan,
        low=_known(found.low),
        high=_known(found.high),
        at_least=_known(found.least),
        at_most=_known(found.most),
        seeds=found.count,
        sooner=sum(_is_sooner(one, other, accuracy) for one, other in pairs),
        later=sum(_is_sooner(other, one, accuracy) for one, other in pairs),
        text=found.text(PERCENT),
    )


def _by_task_and_seed(side: str, runs: Runs) -> dict[tuple[str, int], Run]:
    found: dict[tuple[str, int], Run] = {}
    for run in to_frame(runs)["run"]:
        task, seed = key = run.settings["task"], run.settings["seed"]
        if found.setdefault(key, run).id != run.id:
            raise ValueError(f"{side} has several runs of seed {seed} on {task}: give one arm.")
    return found


def _known(value: float) -> float:
    return value if math.isfinite(value) else math.nan


def _is_sooner(run: Run, other: Run, accuracy: float) -> bool:
    (_, latest), (earliest, others_latest) = (steps_bounds(r, accuracy) for r in (run, other))
    # A run that has not got there by a step needs more than that step.
    return latest < earliest or (latest == earliest and others_latest == math.inf)
