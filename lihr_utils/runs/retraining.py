"""Training a recorded run again to get weights that were not kept, and judging the result."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lihr_utils.models.answers import stored_weights
from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.curve import METRICS, Row
from lihr_utils.runs.machine import resolve_device, training_numerics
from lihr_utils.runs.progress import duration
from lihr_utils.runs.recording import REPORT_EVERY_SECONDS
from lihr_utils.runs.trainer import Trainer
from lihr_utils.screen import open_screen


def training_device(record: Mapping[str, Any]) -> torch.device:
    return resolve_device(record["machine"]["device"] if torch.cuda.is_available() else "cpu")


def retrain(
    config: RunConfig,
    record: Mapping[str, Any],
    recorded: list[Row],
    step: int,
    keep: Callable[[dict[str, Tensor], dict[str, Any]], None],
    progress: bool,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights at `step` and their notes. `keep` also gets the config's earlier ones."""
    device, every = training_device(record), config.checkpoint_every
    start = shown_at = time.monotonic()

    def after_step() -> None:
        nonlocal shown_at
        if trainer.step == step or (every and trainer.step % every == 0):
            keep(stored_weights(trainer.model), _notes(trainer, recorded))
        if trainer.step and (now := time.monotonic()) - shown_at >= REPORT_EVERY_SECONDS:
            left, shown_at = duration((now - start) * (step / trainer.step - 1)), now
            where = f"retraining, at step {trainer.step:,} of {step:,}"
            screen.status(trainer.step / step, f"about {left} left | {where}")

    with open_screen(progress) as screen, training_numerics(record["machine"]["threads"], device):
        trainer = Trainer(config, device)
        trainer.run(after_step, until=step)
    return stored_weights(trainer.model), _notes(trainer, recorded)


def _notes(trainer: Trainer, recorded: list[Row]) -> dict[str, Any]:
    sound = {row["step"]: row for row in recorded if math.isfinite(row["test_loss"])}
    pairs = [(row, sound[row["step"]]) for row in trainer.curve if row["step"] in sound]
    if all(math.isclose(new["test_loss"], old["test_loss"], rel_tol=1e-6) for new, old in pairs):
        return {"step": trainer.step, "replicate": False}
    new, old = pairs[-1]
    compared = {"step": new["step"], "retrained": new["test_acc"], "recorded": old["test_acc"]}
    scored = trainer.curve[-1] if trainer.curve[-1]["step"] == trainer.step else {}
    metrics = {name: scored.get(name) for name in METRICS}
    return {"step": trainer.step, "replicate": True, "accuracies": compared, "metrics": metrics}


def departure(record: Mapping[str, Any], notes: Mapping[str, Any]) -> str:
    """Say how a replicate differs from its record."""
    machine = record["machine"]
    text = (
        "These weights are a replicate: the retrained curve departs from the record, which was "
        f"made on {machine['hardware']} with torch {machine['torch']}."
    )
    if both := notes.get("accuracies"):
        text += (
            f" At step {both['step']:,} its held-out accuracy is {both['retrained']:.1%}, "
            f"and the record's {both['recorded']:.1%}."
        )
    return text
