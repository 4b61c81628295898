"""Gradients at perturbed weights, with the clean weights restored bit for bit."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lihr_utils.checks import positive_number

TOLERATED_ROUNDING_LOSS = 0.05
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STEP_OUTSIDE = "Call backward() inside the `with` block and optimizer.step() after it."


def gaussian_offsets(
    weights: Iterable[Tensor], sigma: float, generator: torch.Generator | None
) -> Iterator[Tensor]:
    """Draw U ~ N(0, σ²I) a tensor at a time, so that all of it is never in memory."""
    for weight in weights:
        device = weight.device if generator is None else generator.device
        dtype = torch.promote_types(weight.dtype, torch.float32)
        offset = torch.empty(weight.shape, dtype=dtype, device=device)
        yield offset.normal_(0.0, sigma, generator=generator).to(weight.device)


@contextmanager
def shifted(weights: Sequence[Tensor], offsets: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Hold the weights at W + offsets, and yield the copy of W that restores them.

    Subtracting the offsets again would leave rounding errors behind.
    """
    clean = [weight.detach().clone() for weight in weights]
    try:
        with torch.no_grad():
            for weight, offset in zip(weights, offsets, strict=True):
                weight.add_(offset)
        torch.clear_autocast_cache()  # it would go on serving casts of the earlier weights
        yield clean
    finally:
        with torch.no_grad():
            for weight, original in zip(weights, clean, strict=True):
                weight.copy_(original)
        torch.clear_autocast_cache()


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Turn gradients on and autocast off, whatever the caller has set."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextmanager
def weight_noise(
    parameters: Iterable[Tensor], sigma: float = 0.01, generator: torch.Generator | None = None
) -> Iterator[None]:
    """Add N(0, σ²) noise to each trainable parameter for the length of the block.

    A gradient taken inside is the gradient at W + U. In expectation it descends
    L(W) + σ²/2 · Tr ∇²L(W), up to higher orders in σ. Tied parameters are perturbed once and
    frozen ones not at all. W comes back bit for bit, also after an exception.

    >>> model = torch.nn.Linear(3, 1)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> with weight_noise(model.parameters(), sigma=0.01):
    ...     model(torch.ones(3)).square().sum().backward()
    >>> optimizer.step()
    """
    if not isinstance(generator, torch.Generator | None):
        raise ValueError(f"generator={generator!r}: must be a torch.Generator or None.")
    positive_number("sigma", sigma, or_zero=True)
    weights = trainable(parameters)
    identities = {id(weight) for weight in weights}

    def refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(id(w) in identities for group in optimizer.param_groups for w in group["params"]):
            raise RuntimeError(f"An optimiser step inside weight_noise is undone. {_STEP_OUTSIDE}")

    with (
        register_optimizer_step_pre_hook(refuse_step),
        shifted(weights, gaussian_offsets(weights, sigma, generator)) as clean,
    ):
        if sigma > 0:
            _warn_if_rounded_away(weights, clean, sigma)
        before = fingerprints(weights)
        yield
        # The hook cannot see an update that is written by hand.
        if fingerprints(weights) != before:
            raise RuntimeError(f"A weight update inside weight_noise is undone. {_STEP_OUTSIDE}")


def trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    given = [parameters] if isinstance(parameters, Tensor | torch.nn.Module) else list(parameters)
    for item in given:
        if not isinstance(item, Tensor):
            raise ValueError(
                f"parameters holds a {type(item).__name__}: pass tensors, as in model.parameters()."
            )
    weights = list({id(weight): weight for weight in given if weight.requires_grad}.values())
    if not weights:
        raise ValueError(
            "parameters holds no trainable tensor. An iterator is empty after one use: "
            "call model.parameters() anew for each block."
        )
    return weights


def fingerprints(weights: Sequence[Tensor]) -> list[int]:
    """Sum each tensor's bits as integers: exact, and with no second copy of the model."""
    real = [torch.view_as_real(w) if w.is_complex() else w for w in map(Tensor.detach, weights)]
    as_integers = [w.view(_INTEGER_OF_SIZE[w.element_size()]) for w in real]
    return torch.stack([bits.sum().to(weights[0].device) for bits in as_integers]).tolist()


def _warn_if_rounded_away(noisy: Sequence[Tensor], clean: Sequence[Tensor], sigma: float) -> None:
    coarse = [(a, b) for a, b in zip(noisy, clean, strict=True) if a.element_size() < 4]
    if not coarse:
        return
    lost = sum(int((a == b).sum()) for a, b in coarse) / sum(a.numel() for a, _ in coarse)
    if lost > TOLERATED_ROUNDING_LOSS:
        warnings.warn(
            f"Rounding to {coarse[0][0].dtype} swallows the noise on {lost:.0%} of the weights at "
            f"sigma={sigma}. Keep trainable weights in float32 and use autocast.",
            stacklevel=4,
        )
