"""What a gradient rule is handed. A rule adds one step's gradient to the parameters' `.grad`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lihr_utils.noise import gaussian_offsets

_MOST_NOISE_AT_ONCE = 20_000_000

Number = float | Tensor
"""A float, or in a stack a tensor with a value for each member."""


def noise_pieces(weights: list[Tensor]) -> list[int]:
    """Say in pieces of which sizes noise is drawn. On a GPU, a small model's takes one launch."""
    sizes = [weight.numel() for weight in weights]
    return [sum(sizes)] if weights[0].is_cuda and sum(sizes) <= _MOST_NOISE_AT_ONCE else sizes


def in_use(setting: Number) -> bool:
    """Say whether α or σ is above 0, without asking the device: a stack's zeros are a float."""
    return isinstance(setting, Tensor) or setting > 0


@dataclass(frozen=True)
class Step(ABC):
    """One minibatch, the model as a function of it, and this step's randomness.

    A pass over the batch may run in several parts. A rule never sees them, so one perturbation
    of the weights covers all. In a stack, each tensor has a leading dimension of members, and a
    rule does its arithmetic through `mapped`.
    """

    parameters: list[Tensor]
    inputs: Tensor
    labels: Tensor
    forward: Callable[[Tensor, Tensor, Tensor | None, Any], Tensor]
    """Losses of shape (k, rows) from (inputs, k sets of labels, partners, α)."""
    draw_partners: Callable[[], Tensor]
    rows_at_once: int
    count_pass: Callable[[], None]

    @abstractmethod
    def noise(self, sigma: Any) -> Iterable[Tensor]:
        """Draw U ~ N(0, σ²I), a tensor for each parameter."""

    @abstractmethod
    def uniform(self) -> Number:
        """Draw a number between 0 and 1."""

    @abstractmethod
    def shuffled(self) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels in a random order."""

    @abstractmethod
    def mapped(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Make a function of one run's tensors apply to this step's."""

    def _parts(self, partners: Tensor | None, alpha: Number, labels: Tensor) -> Iterator[Tensor]:
        self.count_pass()
        for start in range(0, self.labels.shape[-1], self.rows_at_once):
            rows = slice(start, start + self.rows_at_once)
            part = (slice(None), rows)[-self.labels.ndim :]  # a stack's members come first
            own_partners = None if partners is None else partners[part]
            yield self.forward(self.inputs[part], labels[..., rows], own_partners, alpha)

    @torch.no_grad()
    def losses(self, partners: Tensor, alpha: Number) -> Tensor:
        """Return each example's loss at x + α(partner − x), under the label of x."""
        return torch.cat(list(self._parts(partners, alpha, self.labels[None])), dim=-1)[0]

    def backward(
        self,
        partners: Tensor | None = None,
        alpha: Number = 0.0,
        scale: float = 1.0,
        partner_labels: Tensor | None = None,
    ) -> Tensor:
        """Add `scale` times the mean loss's gradient to `.grad`, and return that loss.

        The label is that of x, unless `partner_labels` are given to be mixed in by α too.
        """
        labels = torch.stack([y for y in (self.labels, partner_labels) if y is not None])
        shares = []
        for losses in self._parts(partners, alpha, labels):
            mixed = losses[0] if partner_labels is None else self.mapped(torch.lerp)(*losses, alpha)
            share = mixed.mean(dim=-1) * (mixed.shape[-1] / self.labels.shape[-1])
            # Members share no weight, so the sum's gradient is each one's own.
            (share * scale).sum().backward()
            shares.append(share.detach())
        return torch.stack(shares).sum(dim=0)

    def loss_and_gradient(self) -> tuple[Tensor, list[Tensor]]:
        """Return the mean loss at clean inputs and its gradient, leaving `.grad` as it was."""
        earlier = [weight.grad for weight in self.parameters]
        for weight in self.parameters:
            weight.grad = None
        loss = self.backward()
        gradient = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.parameters]
        for weight, grad in zip(self.parameters, earlier, strict=True):
            weight.grad = grad
        return loss, gradient


@dataclass(frozen=True)
class SoloStep(Step):
    """The step of a run that trains alone."""

    partner_generator: torch.Generator
    """On the CPU, so that drawing a number from it never waits for the device."""
    noise_generator: torch.Generator

    def noise(self, sigma: float) -> Iterator[Tensor]:
        weights = self.parameters
        if len(pieces := noise_pieces(weights)) > 1:
            return gaussian_offsets(weights, sigma, self.noise_generator)
        flat = weights[0].new_empty(pieces).normal_(0.0, sigma, generator=self.noise_generator)
        return map(Tensor.view_as, flat.split([weight.numel() for weight in weights]), weights)

    def uniform(self) -> float:
        return float(torch.rand((), generator=self.partner_generator))

    def shuffled(self) -> tuple[Tensor, Tensor]:
        order = torch.randperm(len(self.inputs), generator=self.partner_generator)
        order = order.to(self.inputs.device)
        return self.inputs[order], self.labels[order]

    def mapped(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return function
