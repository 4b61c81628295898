"""Checks of arguments, with messages that name the field, the value and what is allowed."""

import difflib
import math
import reprlib
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

_MOST_LISTED = 30
_KNOWN_ELSEWHERE_AS = {
    "lr": ["learning_rate"],
    "weight_decay": ["wd"],
    "max_steps": ["epochs", "num_epochs", "steps", "iterations"],
    "width": ["d_model", "hidden_size"],
    "p": ["prime", "modulus"],
}
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 100, 100


def brief(value: object) -> str:
    """Show a value in a message, however large it is."""
    return _BRIEF.repr(value)


def unknown_name(field: str, value: object, allowed: Iterable[str]) -> ValueError:
    """Make the error for a name that is not on the list, pointing to the nearest that is."""
    names = list(allowed)
    ours = {other: name for name in names for other in [name, *_KNOWN_ELSEWHERE_AS.get(name, [])]}
    nearest = difflib.get_close_matches(str(value).lower(), ours, n=1)
    hint = f" Did you mean {ours[nearest[0]]!r}?" if nearest else ""
    listed = f"Allowed: {', '.join(names)}."
    if len(names) > _MOST_LISTED:
        listed = "docs/reference.md lists the settings of a run, and docs/running.md the others."
    return ValueError(f"unknown {field} {brief(value)}.{hint} {listed}")


def known_name(field: str, value: object, allowed: Iterable[str]) -> str:
    """Return the listed spelling of `value`, whatever its letter case and hyphens."""
    names = list(allowed)
    spelling = str(value).strip().lower().replace("-", "_")
    if spelling not in names:
        raise unknown_name(field, value, names)
    return spelling


def whole_number(field: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int, if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f"from {low} to {high:,}" if high < math.inf else f"of at least {low}"
        raise ValueError(f"{field}={value!r}: must be a whole number {allowed}.")
    return int(value)


def is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def mixing_share(alpha: Any) -> float:
    if not is_finite_number(alpha) or not 0 <= alpha <= 1:
        raise ValueError(f"alpha={alpha!r}: must be a number in [0, 1].")
    return float(alpha)


def positive_number(field: str, value: Any, or_zero: bool = False) -> None:
    if not is_finite_number(value) or value < 0 or (value == 0 and not or_zero):
        allowed = "of at least 0" if or_zero else "above 0"
        raise ValueError(f"{field}={value!r}: must be a finite number {allowed}.")
