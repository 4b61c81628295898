"""A mean over seeds with its 95% interval. A censored run gives a bound, and is never dropped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from lihr_utils.report.summaries import NOT_RUN, last_step
from lihr_utils.runs.curve import GROKKED
from lihr_utils.runs.run import Run
from lihr_utils.study.correlation import LEVEL

Bounds = tuple[float, float]
"""The least and the most that a value can be; equal where it is known."""
UNKNOWN: Bounds = (-math.inf, math.inf)
UNDETERMINED = "undetermined"


@dataclass(frozen=True)
class Finding:
    """`least` and `most` bound the estimate, and `low` and `high` are its interval."""

    least: float
    most: float
    low: float
    high: float
    count: int
    unit: str = "seed"

    @property
    def has_interval(self) -> bool:
        return self.count > 1

    def mapped(self, monotonic: Callable[[float], float]) -> "Finding":
        least, most = sorted(map(monotonic, (self.least, self.most)))
        low, high = sorted(map(monotonic, (self.low, self.high)))
        return Finding(least, most, low, high, self.count, self.unit)

    def text(self, write: Callable[[float], str]) -> str:
        if self.least == self.most:
            value = write(self.least)
        elif math.isfinite(self.least):
            value = f"at least {write(self.least)}"
        else:
            value = f"at most {write(self.most)}" if math.isfinite(self.most) else UNDETERMINED
        ends = {
            (True, True): "{} to {}; ",
            (True, False): "above {0}; ",
            (False, True): "below {1}; ",
            (False, False): "",
        }[
            self.has_interval and math.isfinite(self.low),
            self.has_interval and math.isfinite(self.high),
        ]
        sample = f"{self.count} {self.unit}{'s' * (self.count != 1)}"
        return f"{value} ({ends.format(write(self.low), write(self.high))}{sample})"


def over_seeds(values: Sequence[float | Bounds], unit: str = "seed") -> Finding:
    """Student's interval. Its lower end is that of the least values, its upper that of the most."""
    pairs = [v if isinstance(v, tuple) else (v, v) if math.isfinite(v) else UNKNOWN for v in values]
    least, most = zip(*pairs, strict=True)
    count = len(pairs)

    def margin(side: Sequence[float]) -> float:
        if count < 2 or not all(map(math.isfinite, side)):
            return math.inf
        return float(stdtrit(count - 1, (1 + LEVEL) / 2)) * stdev(side) / count**0.5

    low, high = fmean(least), fmean(most)
    return Finding(low, high, low - margin(least), high + margin(most), count, unit)


def positive_over_seeds(values: Sequence[float], on_log_scale: bool = True) -> Finding:
    """The same for what must be above zero, where a plain interval can reach below it."""
    if not on_log_scale:
        return over_seeds(values)
    if not all(0 < value < math.inf for value in values):
        return over_seeds([UNKNOWN] * len(values))
    logs = over_seeds([math.log(value) for value in values])
    return logs.mapped(math.exp)


def steps_bounds(run: Run, accuracy: float = GROKKED, split: str = "test") -> Bounds:
    """A run that diverged on the way would not have got there within its budget either."""
    if (steps := run.steps_to(accuracy, split)) is not None:
        return steps, steps
    return run.settings["max_steps"] if run.status == "diverged" else last_step(run), math.inf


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


def saving(
    comparisons: Sequence[tuple[Sequence[Run], Sequence[Run]]], accuracy: float = GROKKED
) -> Finding:
    """Return the share of the second runs' steps that the first do without.

    Equal seeds share a split, a start and batches, so they are compared in pairs.
    """
    by_comparison = [
        [(steps_bounds(a, accuracy), steps_bounds(b, accuracy)) for a, b in zip(*two, strict=True)]
        for two in comparisons
    ]
    found = ratio(list(zip(*by_comparison, strict=True))).mapped(lambda value: 1 - value)
    says_nothing = (found.least, found.most) == (-math.inf, 1)  # no saving is above 100%
    return over_seeds([UNKNOWN] * found.count) if says_nothing else found


def signed(pattern: str) -> Callable[[float], str]:
    """Write numbers with a true minus sign, and none on what rounds to zero."""
    return lambda value: pattern.replace(":", ":z").format(value).replace("-", "−")


PERCENT, TIMES = signed("{:.0%}"), signed("{:.1f}×")


def saving_cell(runs: Sequence[Run], others: Sequence[Run]) -> str:
    stored = runs and others and all(run.record for run in [*runs, *others])
    return saving([(runs, others)]).text(PERCENT) if stored else NOT_RUN
