"""Curvature and loss at inputs that are mixed with a random partner (Definition 2.5)."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lihr_utils.checks import mixing_share, positive_number, whole_number
from lihr_utils.curvature.estimate import Estimate, checked_count, pooled, sign_probes
from lihr_utils.curvature.hessian import Hessian
from lihr_utils.curvature.objective import LossFn, Objective, Selection, Weight
from lihr_utils.curvature.progress import count_one
from lihr_utils.curvature.vectors import dot
from lihr_utils.mixing import mixed_batch
from lihr_utils.noise import gaussian_offsets, shifted
from lihr_utils.randomness import keyed_generator
from lihr_utils.transforms import (
    Columns,
    Transform,
    check_alignment,
    columns_of,
    input_name,
    transformed,
)

Mix = Callable[[Any, torch.Generator], Any]
"""Turns a batch into the one that `loss_fn` gets, with randomness from a CPU generator."""


class _Paired(NamedTuple):
    given: Any
    drawn: Columns


def invariant_trace(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    mix: Mix | None = None,
    directions: int = 32,
    seed: int = 0,
    *,
    transform: Transform | None = None,
    alpha: float = 0.2,
    weight: Weight | None = None,
    parameters: Selection = None,
    check: bool = True,
    progress: bool = True,
) -> Estimate:
    """Estimate E Tr ∇²ℓ(f_W(x + α(gx − x)), y), the Hessian being in the weights.

    `transform(inputs, generator)` draws the partners gx, as in a `Task`, and they are mixed in by
    `alpha` inside the model, as in `LIHR`. For other partners, `mix(batch, generator)` returns the
    batch that `loss_fn` gets. Each direction has its own probe; the standard error covers both.
    With partners of another label, this is the control of the paper's Figure 3.
    """
    loss_fn, mix = _with_transform(model, loss_fn, mix, transform, alpha)
    if mix is None:
        raise ValueError("invariant_trace needs partners: pass transform= or mix=.")
    H = Hessian(model, loss_fn, batches, weight, parameters=parameters)
    directions = checked_count("directions", directions)
    parts = []
    with H._showing("invariant_trace", directions, progress), H._objective.evaluating():
        for index, (share, batch) in enumerate(H._objective.weighted_batches()):
            if check and index == 0:
                H._check_on([(share, mix(batch, keyed_generator(0, "symmetry")))])
            generator = keyed_generator(seed, "directions", index)
            probes = sign_probes(H, directions, seed, f"0/{index}")
            parts.append((share, [dot(v, H._product_on(mix(batch, generator))(v)) for v in probes]))
    return pooled(parts)


def perturbed_loss(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    mix: Mix | None = None,
    sigma: float = 0.01,
    draws: int = 32,
    seed: int = 0,
    *,
    transform: Transform | None = None,
    alpha: float = 0.2,
    weight: Weight | None = None,
    parameters: Selection = None,
    progress: bool = True,
) -> Estimate:
    """Estimate E ℓ(f_{W+U}(x + α(gx − x)), y) for U ~ N(0, σ²I): LIHR's objective (Figure 5).

    Each draw has its own U and, given `transform` or `mix`, its own partners. σ may be 0.
    """
    positive_number("sigma", sigma, or_zero=True)
    draws = checked_count("draws", draws)
    loss_fn, mix = _with_transform(model, loss_fn, mix, transform, alpha)
    objective = Objective(model, loss_fn, batches, weight, parameters)
    objective.warn_if_coarse()
    weights, parts = objective.parameters if sigma > 0 else [], []
    showing = objective.showing("perturbed_loss", draws, progress)
    with showing, objective.evaluating(), torch.no_grad():
        for index, (share, batch) in enumerate(objective.weighted_batches()):
            partners = keyed_generator(whole_number("seed", seed, 0), "directions", index)
            noise = keyed_generator(seed, "noise", index, objective.parameters[0].device)
            losses = []
            for _ in range(draws):
                mixed = batch if mix is None else mix(batch, partners)
                with shifted(weights, gaussian_offsets(weights, sigma, noise)):
                    losses.append(float(objective.loss(mixed)))
                count_one()
            parts.append((share, losses))
    return pooled(parts)


def _with_transform(
    model: nn.Module, loss_fn: LossFn, mix: Mix | None, transform: Transform | None, alpha: float
) -> tuple[LossFn, Mix | None]:
    """Turn a transform into a `mix` that draws partners, and a loss that mixes them in."""
    if transform is None:
        return loss_fn, mix
    if mix is not None or not callable(transform):
        raise ValueError("transform must be a function (inputs, generator), given in place of mix.")
    name, alpha = input_name(model), mixing_share(alpha)

    def draw(batch: Any, generator: torch.Generator) -> _Paired:
        given = columns_of(batch, name)
        drawn = transformed(transform, given[name], name, generator)
        check_alignment(given, drawn, name)
        return _Paired(batch, drawn)

    def mixed_loss(model: nn.Module, batch: Any) -> Tensor:
        if not isinstance(batch, _Paired):
            return loss_fn(model, batch)
        with mixed_batch(model, batch.given, batch.drawn, alpha):
            return loss_fn(model, batch.given)

    return mixed_loss, draw
