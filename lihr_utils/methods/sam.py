"""Sharpness-aware minimisation (Foret, Kleiner, Mobahi and Neyshabur, 2021)."""

import torch

from lihr_utils.methods.step import Step
from lihr_utils.noise import shifted


def sam(step: Step, rho: float) -> None:
    """Take the gradient at W + ρg/‖g‖, with one norm over all parameters."""
    _, gradient = step.loss_and_gradient()
    norm = torch.nn.utils.get_total_norm(gradient)
    scale = torch.where(norm > 0, rho / norm, 0.0)
    with shifted(step.parameters, (part * scale for part in gradient)):
        step.backward()
