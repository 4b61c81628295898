"""Kendall's τ over a population of models, with a bootstrap interval."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES, LEVEL, FEWEST_MODELS = 2000, 0.95, 4
FEWEST_FOR_AN_INTERVAL = 8
"""With fewer models, a perfect ranking comes about by chance, and resampling calls it certain."""


@dataclass(frozen=True)
class Correlation:
    """A number is NaN for too few models, or where either quantity is constant."""

    tau: float = math.nan
    low: float = math.nan
    high: float = math.nan
    missing: str = "undefined"

    def __str__(self) -> str:
        if math.isnan(self.tau):
            return self.missing
        interval = "" if math.isnan(self.low) else f" ({self.low:.2f} to {self.high:.2f})"
        return f"{self.tau:.2f}{interval}".replace("-", "−")


def kendall(x: ArrayLike, y: ArrayLike, less: ArrayLike | None = None) -> Correlation:
    """Return τ-b, and the percentile interval from resampling the models.

    A model with a NaN is left out. With `less`, that measure's τ with y is taken off, on the same
    resamples.
    """
    from scipy.stats import kendalltau  # slow to import, and most notebooks do without

    y = np.asarray(y, dtype=float)
    measures = [np.asarray(each, dtype=float) for each in (x, less) if each is not None]
    if any(each.shape != y.shape for each in measures):
        raise ValueError(f"x has {len(measures[0])} values and y {len(y)}: they must pair up.")
    known = ~np.isnan([y, *measures]).any(axis=0)
    y, measures = y[known], [each[known] for each in measures]
    if len(y) < FEWEST_MODELS or any(np.ptp(each) == 0 for each in (*measures, y)):
        return Correlation()
    tau, *other = (float(kendalltau(each, y).statistic) for each in measures)
    if len(y) < FEWEST_FOR_AN_INTERVAL:
        return Correlation(tau - sum(other))
    taus, *others = (_resampled(each, y) for each in measures)
    low, high = np.nanquantile(taus - sum(others), [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Correlation(tau - sum(other), float(low), float(high))


def _resampled(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # A resample is a count for each model, so all of them take three matrix products.
    counts = np.random.default_rng(0).multinomial(len(x), np.full(len(x), 1 / len(x)), RESAMPLES)
    dx, dy = np.sign(x[:, None] - x), np.sign(y[:, None] - y)
    both, in_x, in_y = (
        ((counts @ pairs) * counts).sum(axis=1) for pairs in (dx * dy, dx**2, dy**2)
    )
    with np.errstate(invalid="ignore"):  # a resample of equal values has no τ
        return both / np.sqrt(in_x * in_y)
