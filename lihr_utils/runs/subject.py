"""One of our models and its task, in the terms that the curvature tools take."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lihr_utils.curvature.directions import Mix
from lihr_utils.curvature.objective import LossFn
from lihr_utils.curvature.sharpness import normalize_logits
from lihr_utils.models.answers import (
    Model,
    answer_logits,
    answer_losses,
    answer_tokens,
    exact_matches,
)
from lihr_utils.runs.config import RunConfig
from lihr_utils.tasks.partners import PARTNER_RULES, different_label_partners

Batch = tuple[Tensor, ...]
"""Inputs and labels, and then partners if there are any."""


@dataclass(frozen=True)
class Subject:
    """What `Study.measure` hands to a measure: a run's `model`, its `config` and the `device`."""

    model: Model
    config: RunConfig
    device: torch.device

    def batches(self, size: int, examples: int | None = None, split: str = "train") -> list[Batch]:
        """Cut the first `examples` of a split, which is in random order, into batches."""
        x, y = (part[:examples] for part in self.config.build_task().splits[split])
        return list(zip(x.to(self.device).split(size), y.to(self.device).split(size), strict=True))

    def mix(self, direction: str) -> Mix:
        """Add partners to a batch: by a partner rule, of a "different" label, or "none"."""
        task = self.config.build_task()

        def with_partners(batch: Batch, generator: torch.Generator) -> Batch:
            if direction == "none":
                return batch
            if direction == "different":
                partners = different_label_partners(task, batch[1].cpu(), generator)
            else:
                partners = PARTNER_RULES[direction](task, batch[0].cpu(), generator)
            return (*batch, partners.to(self.device))

        return with_partners


def cross_entropy(alpha: float = 0.0, normalised: bool = False, clip: float = math.inf) -> LossFn:
    """Make the mean loss at x + α(partner − x), each example's capped at `clip`."""

    def loss_fn(model: Any, batch: Batch) -> Tensor:
        inputs, labels, *partners = batch
        logits = answer_logits(model, inputs, labels, partners[0] if partners else None, alpha)
        logits = normalize_logits(logits) if normalised else logits
        return answer_losses(logits, answer_tokens(model, labels)).clamp(max=clip).mean()

    return loss_fn


def error_rate(model: Any, batch: Batch) -> Tensor:
    correct = exact_matches(
        answer_logits(model, batch[0], batch[1]), answer_tokens(model, batch[1])
    )
    return (~correct).double().mean()
