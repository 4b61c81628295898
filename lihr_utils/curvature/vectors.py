"""Vectors as long as a model: sums in float64 without a copy of them, and room to keep them."""

import math

import psutil
import torch
from torch import Tensor


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Cut the last axis to fit a CPU's cache. A GPU takes more, and sums it accurately."""
    return tensor.split(2**16 if tensor.is_cpu else 2**24, dim=-1)


def dot(one: Tensor, other: Tensor) -> float:
    pairs = zip(pieces(one), pieces(other), strict=True)
    return float(sum((a * b).sum(dtype=torch.float64) for a, b in pairs))


def length(vector: Tensor) -> float:
    return math.sqrt(sum(piece.double().square().sum() for piece in pieces(vector)))


def overlaps(rows: Tensor, vector: Tensor) -> Tensor:
    """Return rows @ vector. In one go, a float32 sum of millions of terms loses most digits."""
    pairs = zip(pieces(rows), pieces(vector), strict=True)
    return torch.stack([a @ b for a, b in pairs]).sum(dim=0, dtype=torch.float64).to(vector.dtype)


def require_room(vectors: int, bytes_each: int, device: torch.device, advice: str) -> None:
    """Refuse at once what the allocator would refuse later, or the system would end us for."""
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        room = psutil.virtual_memory().available
    if (needed := vectors * bytes_each) > room:
        raise ValueError(
            f"This needs {needed / 1e9:,.1f} GB for {vectors:,} vectors of the Hessian's size, and "
            f"{device} has {room / 1e9:,.1f} GB. {advice}"
        )
