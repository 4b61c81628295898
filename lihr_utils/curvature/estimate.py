"""An estimate with its standard error, and the sampling that the estimators share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lihr_utils.checks import whole_number
from lihr_utils.curvature.hessian import Operator
from lihr_utils.randomness import keyed_generator

MOST_DRAWS, MOST_STEPS = 100_000, 10_000
MEMORY_FOR_VECTORS = 2**28
"""Bytes that an estimator may spend on handling several vectors in one pass over the data."""
_SIGNS_OF_BYTES = 2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1) - 1


@dataclass(frozen=True)
class Estimate:
    """`stderr` is over the estimator's own random draws, of which there were `samples`.

    It is infinite for a single draw, and itself unreliable for fewer than about 16.
    """

    value: float
    stderr: float
    samples: int

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.5g} ± {self.stderr:.2g}"

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.stderr:{spec}}" if spec else str(self)


def checked_count(field: str, value: float, low: int = 1, high: int = MOST_DRAWS) -> int:
    """Return a number of draws or steps as an int. It may be written as 1e3."""
    is_whole = isinstance(value, float) and value.is_integer()
    return whole_number(field, int(value) if is_whole else value, low, high)


def pooled(parts: Sequence[tuple[float, Sequence[float]]]) -> Estimate:
    """Join weighted parts with independent draws: Σwᵢ·meanᵢ, and stderr² = Σwᵢ²sᵢ²/draws."""
    weights = np.array([weight for weight, _ in parts])
    draws = np.array([samples for _, samples in parts], dtype=np.float64)
    weights, count = weights / weights.sum(), draws.shape[1]
    variance = weights**2 @ draws.var(axis=1, ddof=1) / count if count > 1 else math.inf
    return Estimate(float(weights @ draws.mean(axis=1)), math.sqrt(variance), count)


def signs(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw ±1, which has the least variance of all probes with independent entries."""
    size, device = math.prod(shape), generator.device
    # Eight signs from each draw: one for each would take longer than a small batch's product.
    draws = torch.randint(256, (-(-size // 8),), generator=generator, device=device)
    drawn = _SIGNS_OF_BYTES.to(device, like.dtype).index_select(0, draws)
    return drawn.flatten()[:size].view(shape).to(like.device)


def probe_generator(H: Operator, seed: int, stream: str) -> torch.Generator:
    return keyed_generator(whole_number("seed", seed, 0), f"probes/{stream}", 0, H.device)


def sign_probes(H: Operator, count: int, seed: int, stream: str = "0/0") -> Iterator[Tensor]:
    generator = probe_generator(H, seed, stream)
    like = torch.empty(0, dtype=H.dtype, device=H.device)
    return (signs(H.shape[:1], like, generator) for _ in range(count))


def in_groups(H: Operator, vectors: Iterator[Tensor], kept_each: int) -> Iterator[list[Tensor]]:
    """Group as many vectors as fit in memory, if each brings `kept_each` of its size along."""
    size = max(1, MEMORY_FOR_VECTORS // (kept_each * H.shape[0] * H.dtype.itemsize))
    while group := list(islice(vectors, size)):
        yield group
