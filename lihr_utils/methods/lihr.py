"""LIHR: the gradient at mixed inputs and noisy weights (Algorithms 1 and 2 of the paper)."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lihr_utils.methods.step import Number, Step, in_use
from lihr_utils.noise import shifted


def lihr(step: Step, alpha: Number, sigma: Number, candidates: int = 1) -> None:
    """Take ∇ℓ(f_{W+U}(x + α(gx − x)), y), with gx the hardest of `candidates` draws.

    One candidate is LIHR-RAND and several are LIHR-MAX. One U serves the whole step.
    """
    with shifted(step.parameters, step.noise(sigma)) if in_use(sigma) else nullcontext():
        partners = hardest_partners(step, alpha, candidates) if in_use(alpha) else None
        step.backward(partners, alpha)


def hardest_partners(step: Step, alpha: Number, candidates: int) -> Tensor:
    """Pick, for each input, the drawn partner whose mix has the largest loss."""
    if candidates == 1:
        return step.draw_partners()
    drawn = [step.draw_partners() for _ in range(candidates)]
    return step.mapped(_of_largest_loss)(drawn, [step.losses(each, alpha) for each in drawn])


def _of_largest_loss(drawn: list[Tensor], losses: list[Tensor]) -> Tensor:
    hardest, rows = torch.stack(losses).argmax(dim=0), torch.stack(drawn).flatten(2)
    return rows.take_along_dim(hardest[None, :, None], dim=0).view_as(drawn[0])
