"""Planning: what a notebook's studies ask for, noted while they train and show nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.stored_values import Measurement


@dataclass
class Demand:
    """It grows as runs finish: a measurement needs its run, and a later stage the one before."""

    runs: dict[str, RunConfig] = field(default_factory=dict)
    measurements: dict[Path, Measurement] = field(default_factory=dict)
    unstored: set[str] = field(default_factory=set)
    """The runs that were missing just then. Whoever trains one may have made it grow."""
    studies: int = 0


_current: ContextVar[Demand | None] = ContextVar("demand", default=None)


@contextmanager
def planning() -> Iterator[Demand]:
    """Every `Study` that is made inside this block only notes what it is asked for."""
    token = _current.set(demand := Demand())
    try:
        yield demand
    finally:
        _current.reset(token)


def join_planning() -> Demand | None:
    """Count a new study in, and return where it is to note its demands; None outside planning."""
    if (demand := _current.get()) is not None:
        demand.studies += 1
    return demand
