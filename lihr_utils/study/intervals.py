"""A mean over seeds with its 95% interval. A censored run gives a bound, and is never dropped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from scipy.special import bdtr, stdtrit

from lihr_utils.runs.curve import GROKKED
from lihr_utils.runs.run import Run
from lihr_utils.study.correlation import LEVEL

Bounds = tuple[float, float]
"""The least and the most that a value can be; equal where it is known."""
UNKNOWN: Bounds = (-math.inf, math.inf)
UNDETERMINED = "undetermined"
TIE_MARGIN = 0.1
"""Two methods tie if the share of steps that one saves is shown to be within this of zero."""


@dataclass(frozen=True)
class Finding:
    """`least` and `most` bound the estimate. `low` and `high` are its interval, or infinite."""

    least: float
    most: float
    low: float
    high: float
    count: int
    unit: str = "seed"
    inner: Bounds = UNKNOWN
    """The 90% interval."""

    def within(self, lowest: float, highest: float) -> bool:
        """Test for equivalence: two one-sided tests, each at 5%."""
        return lowest < self.inner[0] and self.inner[1] < highest

    def mapped(self, monotonic: Callable[[float], float]) -> "Finding":
        def both(ends: Bounds) -> Bounds:
            if ends == UNKNOWN:  # else "a saving is at most 100%" would pass for knowledge
                return UNKNOWN
            one, other = map(monotonic, ends)
            return min(one, other), max(one, other)

        (least, most), (low, high) = both((self.least, self.most)), both((self.low, self.high))
        return replace(self, least=least, most=most, low=low, high=high, inner=both(self.inner))

    def _estimate(self, write: Callable[[float], str]) -> str:
        if self.least == self.most:
            return write(self.least)
        if math.isfinite(self.least):
            return f"at least {write(self.least)}"
        return f"at most {write(self.most)}" if math.isfinite(self.most) else UNDETERMINED

    def text(self, write: Callable[[float], str]) -> str:
        ends = {
            (True, True): "{} to {}; ",
            (True, False): "above {0}; ",
            (False, True): "below {1}; ",
            (False, False): "",
        }[math.isfinite(self.low), math.isfinite(self.high)]
        sample = f"{self.count} {self.unit}{'s' * (self.count != 1)}"
        return f"{self._estimate(write)} ({ends.format(write(self.low), write(self.high))}{sample})"


class _Saving(Finding):
    def _estimate(self, write: Callable[[float], str]) -> str:
        if self.least != self.most and self.most < -1:  # "at most −285%" is hard to read
            return f"none: it takes over {int(1 - self.most)} times the steps"
        return super()._estimate(write)


def _students_interval(values: Sequence[float], level: float) -> Bounds:
    if (count := len(values)) < 2:
        return UNKNOWN
    margin = float(stdtrit(count - 1, (1 + level) / 2)) * stdev(values) / count**0.5
    return fmean(values) - margin, fmean(values) + margin


def _sign_interval(least: Sequence[float], most: Sequence[float], level: float) -> Bounds:
    """For the median. It needs only the order of the values, so bounds will do."""
    count = len(least)
    rank = sum(bdtr(below, count, 0.5) <= (1 - level) / 2 for below in range(count))
    return (sorted(least)[rank - 1], sorted(most)[-rank]) if rank else UNKNOWN


def over_seeds(values: Sequence[float | Bounds], unit: str = "seed") -> Finding:
    """Return the mean with Student's interval, from these values' own spread.

    If one is only bounded, so is the mean, and the spread is unknown. The interval is then the
    sign test's, which takes six values or more.
    """
    pairs = [v if isinstance(v, tuple) else (v, v) if math.isfinite(v) else UNKNOWN for v in values]
    least, most = zip(*pairs, strict=True)
    outer, inner = (
        _students_interval(least, level) if least == most else _sign_interval(least, most, level)
        for level in (LEVEL, 2 * LEVEL - 1)
    )
    return Finding(fmean(least), fmean(most), *outer, len(pairs), unit, inner)


def positive_over_seeds(values: Sequence[float], on_log_scale: bool = True) -> Finding:
    """The same for what must be above zero, where a plain interval can reach below it."""
    if not on_log_scale:
        return over_seeds(values)
    if not all(0 < value < math.inf for value in values):
        return over_seeds([UNKNOWN] * len(values))
    return over_seeds([math.log(value) for value in values]).mapped(math.exp)


def steps_bounds(run: Run, accuracy: float = GROKKED, split: str = "test") -> Bounds:
    """A run that diverged on the way would not have got there within its budget either."""
    if (steps := run.steps_to(accuracy, split)) is not None:
        return steps, steps
    diverged = run.status == "diverged"
    return run.settings["max_steps"] if diverged else run.record["outcome"]["steps"], math.inf


def ratio(steps: Sequence[Sequence[tuple[Bounds, Bounds]]]) -> Finding:
    """Average the ratios of step counts, given by seed and then by comparison.

    The mean is geometric. An arithmetic one of noisy ratios would be above 1 for equal arms.
    """

    def log_of(top: float, bottom: float) -> float:
        return math.log(max(top, 1)) - math.log(max(bottom, 1))

    logs = over_seeds(
        [
            (fmean(log_of(a[0], b[1]) for a, b in seed), fmean(log_of(a[1], b[0]) for a, b in seed))
            for seed in steps
        ]
    )
    return logs.mapped(math.exp)


def steps_saved(steps: Sequence[Sequence[tuple[Bounds, Bounds]]]) -> Finding:
    """Return the share of each pair's second count that its first does without."""
    return _Saving(**vars(ratio(steps).mapped(lambda value: 1 - value)))


def saving(
    comparisons: Sequence[tuple[Sequence[Run], Sequence[Run]]], accuracy: float = GROKKED
) -> Finding:
    """The same for lists of runs. Equal seeds share a split, a start and batches, so they pair."""
    sides = [[{run.settings["seed"]: run for run in runs} for runs in two] for two in comparisons]
    seeds = sorted(sides[0][0])
    for runs in (runs for two in comparisons for runs in two):
        if (own := sorted(run.settings["seed"] for run in runs)) != seeds:
            raise ValueError(f"Runs are paired by seed, so seeds {own} cannot meet seeds {seeds}.")
    return steps_saved(
        [
            [(steps_bounds(a[seed], accuracy), steps_bounds(b[seed], accuracy)) for a, b in sides]
            for seed in seeds
        ]
    )


def signed(pattern: str) -> Callable[[float], str]:
    """Write numbers with a true minus sign, and none on what rounds to zero."""
    return lambda value: pattern.replace(":", ":z").format(value).replace("-", "−")


PERCENT = signed("{:.0%}")
