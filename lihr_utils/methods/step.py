"""What a gradient rule is handed. A rule adds one step's gradient to the parameters' `.grad`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """One minibatch, the model as a function of it, and this step's randomness.

    A pass over the batch may run in several parts. A rule never sees them, so one perturbation
    of the weights covers all.
    """

    parameters: list[Tensor]
    inputs: Tensor
    labels: Tensor
    forward: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    """Losses of shape (k, rows) from (inputs, k sets of labels, partners, α)."""
    draw_partners: Callable[[], Tensor]
    partner_generator: torch.Generator
    """On the CPU, so that drawing a number from it never waits for the device."""
    noise_generator: torch.Generator
    rows_at_once: int
    count_pass: Callable[[], None]

    def _parts(self, partners: Tensor | None, alpha: float, labels: Tensor) -> Iterator[Tensor]:
        self.count_pass()
        for start in range(0, len(self.inputs), self.rows_at_once):
            rows = slice(start, start + self.rows_at_once)
            own_partners = None if partners is None else partners[rows]
            yield self.forward(self.inputs[rows], labels[:, rows], own_partners, alpha)

    @torch.no_grad()
    def losses(self, partners: Tensor, alpha: float) -> Tensor:
        """Return each example's loss at x + α(partner − x), under the label of x."""
        return torch.cat(list(self._parts(partners, alpha, self.labels[None])), dim=1)[0]

    def backward(
        self,
        partners: Tensor | None = None,
        alpha: float = 0.0,
        scale: float = 1.0,
        partner_labels: Tensor | None = None,
    ) -> Tensor:
        """Add `scale` times the mean loss's gradient to `.grad`, and return that loss.

        The label is that of x, unless `partner_labels` are given to be mixed in by α too.
        """
        labels = torch.stack([y for y in (self.labels, partner_labels) if y is not None])
        shares = []
        for losses in self._parts(partners, alpha, labels):
            mixed = losses[0] if partner_labels is None else losses[0].lerp(losses[1], alpha)
            share = mixed.mean() * (len(mixed) / len(self.inputs))
            (share * scale).backward()
            shares.append(share.detach())
        return torch.stack(shares).sum()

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
