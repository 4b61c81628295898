"""LIHR: the gradient at mixed inputs and noisy weights (Algorithms 1 and 2 of the paper)."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lihr_utils.methods.step import Step
from lihr_utils.noise import gaussian_offsets, shifted


def lihr(step: Step, alpha: float, sigma: float, candidates: int = 1) -> None:
    """Take ∇ℓ(f_{W+U}(x + α(gx − x)), y), with gx the hardest of `candidates` draws.

    One candidate is LIHR-RAND and several are LIHR-MAX. One U serves the whole step.
    """
    noise = gaussian_offsets(step.parameters, sigma, step.noise_generator)
    with shifted(step.parameters, noise) if sigma > 0 else nullcontext():
        partners = hardest_partners(step, alpha, candidates) if alpha > 0 else None
        step.backward(partners, alpha)


def hardest_partners(step: Step, alpha: float, candidates: int) -> Tensor:
    """Pick, for each input, the drawn partner whose mix has the largest loss."""
    if candidates == 1:
        return step.draw_partners()
    drawn = torch.stack([step.draw_partners() for _ in range(candidates)])
    losses = torch.stack([step.losses(partners, alpha) for partners in drawn])
    return drawn.take_along_dim(losses.argmax(dim=0)[None, :, None], dim=0)[0]
