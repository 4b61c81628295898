"""A run's evaluations, and what is read from them: when it grokked, and when it stops."""

import math
from typing import Any

GROKKED = 0.99
PATIENCE = 10

Row = dict[str, float]

METRICS = ["train_loss", "train_acc", "test_loss", "test_acc", "weight_norm"]
PASSES = ["gradient_passes", "forward_passes"]
TIMES = ["cpu_seconds", "wall_seconds"]
COLUMNS = ["step", *METRICS, *PASSES, *TIMES]
WHOLE_COLUMNS = {"step", *PASSES}


def own_columns(curve: list[Row]) -> list[str]:
    """Name the columns that a user's metrics have added."""
    return [name for row in curve[:1] for name in row if name not in COLUMNS]


def first_reaching(curve: list[Row], accuracy: float, column: str = "test_acc") -> Row | None:
    return next((row for row in curve if row[column] >= accuracy), None)


def steps_to(curve: list[Row], accuracy: float, column: str = "test_acc") -> int | None:
    row = first_reaching(curve, accuracy, column)
    return None if row is None else int(row["step"])


def diverged(curve: list[Row]) -> bool:
    return bool(curve) and not math.isfinite(curve[-1]["train_loss"] + curve[-1]["test_loss"])


def own_stop(curve: list[Row], settings: dict[str, Any]) -> float:
    """Return the step at which the run stops whatever its budget; infinity while that is open."""
    if diverged(curve):
        return curve[-1]["step"]
    reached = steps_to(curve, settings.get("target_accuracy", GROKKED))
    if reached is None or settings["fixed_budget"]:
        return math.inf
    return reached + PATIENCE * settings["eval_every"]


def last_step(curve: list[Row], settings: dict[str, Any]) -> int:
    """Return the step at which the run stops, as far as its curve tells so far."""
    return int(min(own_stop(curve, settings), settings["max_steps"]))


def outcome(curve: list[Row]) -> dict[str, Any]:
    grokked = steps_to(curve, GROKKED)
    later = [] if grokked is None else [row for row in curve if row["step"] > grokked]
    return {
        "status": "diverged" if diverged(curve) else "censored" if grokked is None else "grokked",
        "steps": int(curve[-1]["step"]),
        "steps_to_95": steps_to(curve, 0.95),
        "steps_to_99": grokked,
        "steps_to_100": steps_to(curve, 1.0),
        "held": all(row["test_acc"] >= GROKKED for row in later) if later else None,
    }
