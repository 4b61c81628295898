"""A generalisation bound that holds: quantise the weights, count the bits, apply Occam's razor."""

import bz2
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lihr_utils.checks import is_finite_number, positive_number
from lihr_utils.curvature.estimate import pooled
from lihr_utils.curvature.objective import LossFn, Objective
from lihr_utils.curvature.progress import count_one
from lihr_utils.noise import shifted

LEVELS = (1, 2, 3, 5, 7, 11, 15, 31, 63, 127)
"""The grids that are tried: so many steps on each side of zero, up to a tensor's largest weight."""
LENGTH_BYTES = 8


@dataclass(frozen=True)
class CompressionBound:
    """With probability 1 − δ, the quantised model's expected error is at most `value`."""

    value: float
    train_error: float
    bits: int
    levels: int
    examples: int

    @property
    def vacuous(self) -> bool:
        return self.value >= 1


def compression_bound(
    model: nn.Module,
    error_fn: LossFn,
    batches: Iterable[Any],
    delta: float = 0.05,
    slack: float = 0.01,
    *,
    progress: bool = True,
) -> CompressionBound:
    """Bound the error of the coarsest quantised model within `slack` of the training error.

    The bound is error + √((bits·ln 2 + ln(1/δ)) / 2n): Hoeffding's inequality, and a union over a
    prefix-free code. `batches` is the whole training set, drawn at random from the population, and
    `error_fn(model, batch)` its mean error, with each example's in [0, 1]. Only trainable
    parameters are coded: frozen ones and buffers must not depend on this training set.
    """
    if not is_finite_number(delta) or not 0 < delta < 1:
        raise ValueError(f"delta={delta!r}: must be a number in (0, 1).")
    positive_number("slack", slack, or_zero=True)
    objective = Objective(model, error_fn, batches)
    weights = objective.parameters
    examples = round(sum(size for size, _ in objective.weighted_batches()))
    showing = objective.showing("compression_bound", len(LEVELS) + 1, progress)
    with showing, objective.evaluating(), torch.no_grad():
        allowed = _mean_error(objective) + slack
        for levels in LEVELS:
            message = encode(weights, levels)
            # The bound is about what the message decodes to, so that is what gets scored.
            with shifted(weights, map(torch.zeros_like, weights)):
                for weight, decoded in zip(weights, decode(message, weights), strict=True):
                    weight.copy_(decoded)
                error = _mean_error(objective)
            if error <= allowed:
                break
    bits = 8 * len(message)
    margin = math.sqrt((bits * math.log(2) + math.log(1 / delta)) / (2 * examples))
    return CompressionBound(error + margin, error, bits, levels, examples)


def _mean_error(objective: Objective) -> float:
    parts = []
    for size, batch in objective.weighted_batches():
        parts.append((size, [float(objective.loss(batch))]))
        count_one()
    if outside := [error for _, (error,) in parts if not 0 <= error <= 1]:
        raise ValueError(f"error_fn returned {outside[0]:g}: the bound needs errors in [0, 1].")
    return pooled(parts).value


def encode(weights: Sequence[Tensor], levels: int) -> bytes:
    """Write the message's length, each tensor's step size, and the compressed grid indices."""
    arrays = [weight.detach().float().cpu().numpy().ravel() for weight in weights]
    steps = np.array([np.abs(array).max(initial=0) / levels or 1 for array in arrays], dtype="<f4")
    indices = [np.rint(a / step).astype(np.int8) for a, step in zip(arrays, steps, strict=True)]
    body = steps.tobytes() + bz2.compress(np.concatenate(indices).tobytes())
    return struct.pack("<Q", len(body)) + body


def decode(message: bytes, like: Sequence[Tensor]) -> Iterator[Tensor]:
    """Read weights back. `like` gives their shapes alone, which the architecture fixes."""
    steps = np.frombuffer(message, "<f4", count=len(like), offset=LENGTH_BYTES)
    indices = np.frombuffer(bz2.decompress(message[LENGTH_BYTES + steps.nbytes :]), np.int8)
    parts = torch.tensor(indices).split([weight.numel() for weight in like])
    for part, step, weight in zip(parts, steps, like, strict=True):
        yield part.view(weight.shape) * float(step)
