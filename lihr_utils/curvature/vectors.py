"""Sums over vectors as long as a model, in float64 and without a copy of them."""

import math

import torch
from torch import Tensor

PIECE = 2**20


def dot(one: Tensor, other: Tensor) -> float:
    pieces = zip(one.split(PIECE), other.split(PIECE), strict=True)
    return float(sum((a * b).sum(dtype=torch.float64) for a, b in pieces))


def length(vector: Tensor) -> float:
    return math.sqrt(sum(piece.double().square().sum() for piece in vector.split(PIECE)))


def overlaps(rows: Tensor, vector: Tensor) -> Tensor:
    """Return rows @ vector. In one go, a float32 sum of millions of terms loses most digits."""
    # A GPU sums as a tree, which keeps them.
    size = PIECE // 16 if vector.is_cpu else 16 * PIECE
    pieces = zip(rows.split(size, dim=1), vector.split(size), strict=True)
    return torch.stack([a @ b for a, b in pieces]).sum(dim=0, dtype=torch.float64).to(vector.dtype)
