"""What a claim is, and the one rule that turns a finding into a verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lihr_utils.report.summaries import NOT_RUN
from lihr_utils.study.intervals import Finding
from lihr_utils.study.paper import NO_VALUE

REPRODUCED, SAME_DIRECTION = "reproduced", "same direction"
INCONCLUSIVE, NOT_REPRODUCED = "inconclusive", "not reproduced"
VERDICTS = [REPRODUCED, SAME_DIRECTION, INCONCLUSIVE, NOT_REPRODUCED, NOT_RUN]
LIKE_THE_EFFECT, TOO_LITTLE_OF_THE_EFFECT = (0.75, 1.5), 0.5


@dataclass(frozen=True)
class Effect:
    """The quantity is `claimed`, where it would be `none` without the effect."""

    claimed: float
    none: float = 0.0

    def as_share(self, found: Finding) -> Finding:
        """Rescale a finding so that 0 is no effect, and 1 the claimed one."""
        return found.mapped(lambda value: (value - self.none) / (self.claimed - self.none))

    def judge(self, found: Finding) -> str:
        share = self.as_share(found)
        if share.low > 0:
            alike = LIKE_THE_EFFECT[0] <= share.least and share.most <= LIKE_THE_EFFECT[1]
            return REPRODUCED if alike else SAME_DIRECTION
        return NOT_REPRODUCED if share.high < TOO_LITTLE_OF_THE_EFFECT else INCONCLUSIVE


@dataclass(frozen=True)
class Direction:
    """The quantity has this sign; no size is claimed."""

    sign: int = 1

    def judge(self, found: Finding) -> str:
        low, high = sorted([self.sign * found.low, self.sign * found.high])
        return REPRODUCED if low > 0 else NOT_REPRODUCED if high <= 0 else INCONCLUSIVE


@dataclass(frozen=True)
class Band:
    """The quantity lies between two values."""

    low: float
    high: float

    def judge(self, found: Finding) -> str:
        if self.low <= found.low and found.high <= self.high:
            return REPRODUCED
        return NOT_REPRODUCED if found.high < self.low or self.high < found.low else INCONCLUSIVE


@dataclass(frozen=True)
class Claim:
    name: str
    quantity: str
    says: str
    test: Effect | Direction | Band
    measure: Callable[..., Finding]
    """Called with the `Evidence`, and with the arguments of one of the `readings` or none."""
    write: Callable[[float], str]
    tables: str = NO_VALUE
    readings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    like_for_like: bool = True
    """False if even the profile `paper` departs from the setting in which it was claimed."""

    def verdict(self, found: Finding | None, profile: str) -> str:
        if found is None:
            return NOT_RUN
        verdict = self.test.judge(found) if found.has_interval else INCONCLUSIVE
        full_size = profile == "paper" and self.like_for_like
        return SAME_DIRECTION if verdict == REPRODUCED and not full_size else verdict
