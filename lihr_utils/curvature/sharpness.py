"""Adaptive m-sharpness (Andriushchenko, Croce, Müller, Hein and Flammarion, 2023).

Each batch is perturbed on its own, so m is the batch size. Adaptive means that each weight moves in
proportion to its size: δ = |w| ⊙ z.
"""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.checks import positive_number, whole_number
from lihr_utils.curvature.estimate import Estimate, checked_count, pooled
from lihr_utils.curvature.objective import LossFn, Objective, Selection, Weight
from lihr_utils.curvature.progress import count_one
from lihr_utils.curvature.vectors import length
from lihr_utils.noise import gaussian_offsets, shifted
from lihr_utils.randomness import keyed_generator

MOMENTUM = 0.25
STALLS_BEFORE_HALVING = 2


class Rise(float):
    """A float that also has a `value`, as the estimates have."""

    @property
    def value(self) -> float:
        return float(self)


def normalize_logits(logits: Tensor) -> Tensor:
    """Divide each row by its standard deviation over the classes, so that confidence drops out.

    >>> normalize_logits(torch.tensor([[0.0, 20.0]]))
    tensor([[0., 2.]])
    """
    variance = logits.var(dim=-1, keepdim=True, correction=0)
    return logits / torch.where(variance > 0, variance, 1.0).sqrt()


def average_sharpness(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    rho: float,
    draws: int = 32,
    seed: int = 0,
    *,
    adaptive: bool = True,
    weight: Weight | None = None,
    parameters: Selection = None,
    progress: bool = True,
) -> Estimate:
    """Estimate E L(w + δ) − L(w), for Gaussian δ with standard deviation ρ|w| (ρ if not adaptive).

    Each draw is used as δ and −δ, which removes the gradient's share of the variance.
    """
    objective = Objective(model, loss_fn, batches, weight, parameters)
    objective.warn_if_coarse()
    scales = _scales(objective, rho, seed, adaptive)
    weights, parts = objective.parameters, []
    draws = checked_count("draws", draws)
    showing = objective.showing("average_sharpness", draws, progress)
    with showing, objective.evaluating(), torch.no_grad():
        for index, (share, batch) in enumerate(objective.weighted_batches()):
            generator = keyed_generator(seed, "sharpness", index, weights[0].device)
            clean, rises = float(objective.loss(batch)), []
            for _ in range(draws):
                z, both = list(gaussian_offsets(weights, rho, generator)), 0.0
                for sign in (1, -1):
                    with shifted(weights, (sign * c * x for c, x in zip(scales, z, strict=True))):
                        both += float(objective.loss(batch))
                rises.append(both / 2 - clean)
                count_one()
            parts.append((share, rises))
    return pooled(parts)


def worst_sharpness(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    rho: float,
    norm: float | str = "inf",
    steps: int = 20,
    seed: int = 0,
    *,
    adaptive: bool = True,
    weight: Weight | None = None,
    parameters: Selection = None,
    progress: bool = True,
) -> Rise:
    """Return the mean over batches of max L(w + δ) − L(w), for ‖δ/|w|‖ ≤ ρ in `norm`, 2 or "inf".

    The maximum is the best loss seen in `steps` of projected ascent, so this is a lower bound.
    """
    if norm not in (2, "2", math.inf, "inf"):
        raise ValueError(f"norm={norm!r}: must be 2 or 'inf'.")
    objective = Objective(model, loss_fn, batches, weight, parameters)
    objective.warn_if_coarse()
    ascent = _Ascent(objective, _scales(objective, rho, seed, adaptive), rho, float(norm))
    steps = checked_count("steps", steps)
    with objective.showing("worst_sharpness", steps, progress), objective.evaluating():
        parts = [
            (share, [ascent.largest_rise(batch, steps, seed, index)])
            for index, (share, batch) in enumerate(objective.weighted_batches())
        ]
    return Rise(pooled(parts).value)


def _scales(objective: Objective, rho: float, seed: int, adaptive: bool) -> list[Tensor]:
    positive_number("rho", rho)
    whole_number("seed", seed, 0)
    if not adaptive:
        return [weight.new_ones(()) for weight in objective.parameters]
    zero = [name for name, weight in objective.named_parameters.items() if not weight.any()]
    # Biases often start at zero, and that is no cause for alarm.
    matrices = [name for name in zero if objective.named_parameters[name].ndim > 1]
    if names := zero if len(zero) == len(objective.parameters) else matrices:
        warnings.warn(
            f"{len(names)} parameter(s), such as {names[0]}, are all zero, so adaptive sharpness "
            "never perturbs them. Fresh LoRA adapters have B = 0, which also cancels any change to "
            "A: train or merge them first.",
            stacklevel=3,
        )
    return [weight.detach().abs() for weight in objective.parameters]


class _Ascent:
    """Steepest ascent over z in a ball, with momentum; a stall halves the step, from the best z."""

    def __init__(self, objective: Objective, scales: list[Tensor], rho: float, norm: float) -> None:
        self.objective, self.scales, self.rho, self.norm = objective, scales, rho, norm
        self.weights = objective.parameters

    def largest_rise(self, batch: Any, steps: int, seed: int, index: int) -> float:
        generator = keyed_generator(seed, "sharpness", index, self.weights[0].device)
        # At a minimum the gradient is zero, so the search starts off it.
        start = self._flat(gaussian_offsets(self.weights, 1.0, generator))
        z = previous = best_z = self.rho / 2 * self._unit(start)
        with torch.no_grad():
            clean = float(self.objective.loss(batch))
        best, best_slope = self._loss_and_slope(batch, z)
        slope, size, stalls = best_slope, 2 * self.rho, 0
        for _ in range(steps):
            plain = self._project(z + size * self._unit(slope))
            moved = z + (1 - MOMENTUM) * (plain - z) + MOMENTUM * (z - previous)
            previous, z = z, self._project(moved)
            loss, slope = self._loss_and_slope(batch, z)
            count_one()
            if loss > best:
                best, best_z, best_slope, stalls = loss, z, slope, 0
            elif (stalls := stalls + 1) == STALLS_BEFORE_HALVING:
                previous, z, slope, size, stalls = best_z, best_z, best_slope, size / 2, 0
            if math.isinf(best):
                break
        return max(best - clean, 0.0)

    def _flat(self, parts: Iterable[Tensor]) -> Tensor:
        flat = torch.cat([part.reshape(-1).to(self.weights[0].device) for part in parts])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    def _loss_and_slope(self, batch: Any, z: Tensor) -> tuple[float, Tensor]:
        parts = z.split([weight.numel() for weight in self.weights])
        triples = zip(self.scales, parts, self.weights, strict=True)
        with shifted(self.weights, (c * x.view(w.shape).to(w.device) for c, x, w in triples)):
            loss = self.objective.loss(batch, finite=False)
            gradient = self.objective.gradient(loss)
        slopes = (
            torch.zeros_like(w) if g is None else c * g
            for c, g, w in zip(self.scales, gradient, self.weights, strict=True)
        )
        return float(loss.detach()), self._flat(slopes)

    def _unit(self, direction: Tensor) -> Tensor:
        return direction / (length(direction) or 1.0) if self.norm == 2 else direction.sign()

    def _project(self, z: Tensor) -> Tensor:
        if self.norm == 2:
            return z * (self.rho / max(length(z), self.rho))
        return z.clamp(-self.rho, self.rho)
