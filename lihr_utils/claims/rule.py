"""What a claim is, and the one rule that turns a finding into a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lihr_utils.study.intervals import Finding

REPRODUCED, SAME_DIRECTION, MUCH_SMALLER = "reproduced", "same direction", "much smaller"
NOT_REPRODUCED, AGREES, DISAGREES = "not reproduced", "agrees", "disagrees"
INCONCLUSIVE, NOT_TESTED = "inconclusive", "not tested"
FOR, AGAINST = (REPRODUCED, SAME_DIRECTION, AGREES), (MUCH_SMALLER, NOT_REPRODUCED, DISAGREES)

SAME, OPPOSITE, TIE, UNCLEAR = "same", "opposite", "tie", "unclear"
SIMILAR, SMALLER, LARGER, INSIDE, OUTSIDE = "similar", "smaller", "larger", "inside", "outside"
LIKE_THE_EFFECT, TOO_LITTLE_OF_THE_EFFECT = (0.75, 1.5), 0.5

SignAndSize = tuple[str | None, str | None]
"""What a finding shows of each; None for one about which nothing is claimed."""


@dataclass(frozen=True)
class Direction:
    """The quantity has this sign. Within `margin` of zero, it is a tie."""

    sign: int = 1
    margin: float = 0.0

    def judge(self, found: Finding) -> SignAndSize:
        low, high = sorted([self.sign * found.low, self.sign * found.high])
        if low > 0 or high < 0:
            return SAME if low > 0 else OPPOSITE, None
        return TIE if found.within(-self.margin, self.margin) else UNCLEAR, None


@dataclass(frozen=True)
class Effect:
    """The quantity is `claimed`, where it would be `none` without the effect."""

    claimed: float
    none: float = 0.0
    margin: float = 0.0

    def judge(self, found: Finding) -> SignAndSize:
        effect = self.claimed - self.none
        share = found.mapped(lambda value: (value - self.none) / effect)
        # A tie says nothing against an effect that is itself within the margin.
        margin = self.margin / abs(effect) if self.margin < abs(effect) else 0.0
        sign, _ = Direction(1, margin).judge(share)
        if sign == OPPOSITE:
            return sign, None
        if share.high < TOO_LITTLE_OF_THE_EFFECT:
            return sign, MUCH_SMALLER
        least, most = LIKE_THE_EFFECT
        if sign == SAME and least <= share.least and share.most <= most:
            return sign, SIMILAR
        if sign == SAME and (share.most < least or most < share.least):
            return sign, SMALLER if share.most < least else LARGER
        return sign, UNCLEAR


@dataclass(frozen=True)
class Band:
    """The quantity lies between two values."""

    low: float
    high: float

    def judge(self, found: Finding) -> SignAndSize:
        if self.low <= found.low and found.high <= self.high:
            return None, INSIDE
        return None, OUTSIDE if found.high < self.low or self.high < found.low else UNCLEAR


def verdict(sign: str | None, size: str | None, own_setting: bool) -> str:
    """Away from the setting of a claim, a finding neither reproduces nor refutes it."""
    if sign in (OPPOSITE, TIE) or size == OUTSIDE:
        return NOT_REPRODUCED if own_setting else DISAGREES
    if size == MUCH_SMALLER:
        return MUCH_SMALLER if own_setting else DISAGREES
    if sign != SAME and size != INSIDE:
        return INCONCLUSIVE
    if not own_setting:
        return AGREES
    return REPRODUCED if size in (None, SIMILAR, INSIDE) else SAME_DIRECTION


@dataclass(frozen=True)
class Claim:
    name: str
    quantity: str
    says: str
    test: Effect | Direction | Band
    measure: Callable[..., Finding]
    """Called with the `Evidence`, and with the arguments of one of the `readings` or none."""
    format: str
    readings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Other ways to measure it. They explain a verdict, and never give it."""
    by_task: Mapping[str, "Claim"] = field(default_factory=dict)
    """The same claim on single tasks, each held to the paper's figure for that task."""
    may_leak: bool = False
    """Whether it is judged leak-free, though the paper's LIHR may have used the whole orbit."""
    like_for_like: bool = True
    """False if even the profile `paper` departs from the setting in which it was claimed."""
    within_spread: bool = False
    """Whether the claimed difference is within the paper's own standard deviations."""
    other_method: str | None = None
    """Why what we compute is not what was claimed, if it is not."""
    on_a_toy: bool = False
    """Whether it is computed on the spot, from no stored run."""
    made_in: str = "paper"


def overlap(differences: Sequence[float], deviations: Sequence[float]) -> bool:
    """Tell whether, on average, two methods' error bars meet. `deviations` add up both bars."""
    return abs(sum(differences)) <= sum(deviations)
