"""Frob-SAM (Tahmasebi, Soleymani, Bahri, Jegelka and Jaillet, 2024)."""

import torch

from lihr_utils.methods.step import Step
from lihr_utils.noise import gaussian_offsets, shifted


def frob_sam(step: Step, rho: float, penalty: float, samples: int) -> None:
    """Take g₀ + (λ/ρ²)·Cov(L, g), over the losses L and gradients g at W + ρz for Gaussian z.

    The covariance is half the gradient of Var(L), which grows with the Hessian's Frobenius norm.
    """
    losses, gradients = [], []
    for _ in range(samples):
        with shifted(step.parameters, gaussian_offsets(step.parameters, rho, step.noise_generator)):
            loss, gradient = step.loss_and_gradient()
        losses.append(loss)
        gradients.append(gradient)
    # Centred losses sum to zero, so the gradients need no centring.
    centred = torch.stack(losses) - torch.stack(losses).mean()
    weights = centred * penalty / rho**2 / (samples - 1)
    for parameter, parts in zip(step.parameters, zip(*gradients, strict=True), strict=True):
        parameter.grad = torch.tensordot(weights, torch.stack(parts), dims=1)
    step.backward()
