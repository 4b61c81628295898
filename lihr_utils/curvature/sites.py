"""Where weights meet examples: the operations that trace probes understand.

Each is linear in its weights. So random signs in place of the weights change its output by some δy,
whose covariance follows from the input. A site draws such a δy for each example on its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lihr_utils.curvature.estimate import signs

JITTER = 1e-10


@dataclass(frozen=True)
class Site:
    """An `output`, with the examples along `axis`, and the `parameters` that it stands for.

    `lift` is linear, and turns signs of the given `shape` into a δy.
    """

    output: Tensor
    axis: int
    parameters: list[Tensor]
    shape: tuple[int, ...]
    lift: Callable[[Tensor], Tensor]

    def step(self, slope: Tensor) -> Tensor:
        """Return the δy if each example moved weights of its own along its own gradient."""
        zero = self.output.new_zeros(self.shape, requires_grad=True)
        return self.lift(torch.autograd.grad(self.lift(zero), zero, slope)[0])

    def dots(self, one: Tensor, other: Tensor) -> Tensor:
        """Return the inner product of two δy, for each example."""
        count = self.output.shape[self.axis]
        return (one * other).reshape(math.prod(one.shape[: self.axis]), count, -1).sum(dim=(0, 2))

    def scaled(self, change: Tensor, scale: Tensor) -> Tensor:
        """Multiply each example's part of a δy by its own number."""
        return change * scale.to(change).view(-1, *[1] * (change.ndim - self.axis - 1))


def draw(sites: list[Site], generator: torch.Generator, normal: bool = False) -> list[Tensor]:
    """Return a δy for each site. One draw of signs serves all, since each call has a fixed cost."""
    sizes = [math.prod(site.shape) for site in sites]
    if normal:
        drawn = torch.randn(sum(sizes), generator=generator, device=generator.device)
    else:
        drawn = signs([sum(sizes)], sites[0].output, generator)
    parts = drawn.split(sizes)
    return [s.lift(part.view(s.shape).to(s.output)) for s, part in zip(sites, parts, strict=True)]


class Watching(TorchFunctionMode):
    """Collects the `sites` of a forward pass. The axis is a guess, which the caller must test."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.selected, self.examples = set(parameters), 0
        self.sites: list[Site] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs := kwargs or {}))
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if function not in _RULES or not any(isinstance(x, nn.Parameter) for x in given):
            return output
        like = output.dtype, output.device, torch.strided, False
        alike = ((x.dtype, x.device, x.layout, x.is_nested) == like for x in given)
        # An embedding's ids alone may be of another type.
        if sum(alike) < len(given) - (function is F.embedding) or not output.ndim:
            return output
        if not self.examples and function not in (Tensor.add, Tensor.mul):
            self.examples = len(output)
        if not (output.requires_grad and output.numel() and self.selected.intersection(given)):
            return output
        with torch.no_grad():
            site = _RULES[function](self, output, *args, **kwargs)
        if site is None or not site.parameters:
            return output
        self.sites.append(site)
        return output.clone()  # an in-place activation may follow

    def _add(self, y: Tensor, one: Any = None, other: Any = None, **more: Any) -> Site | None:
        return None if more else self._elementwise(y, [(one, 1), (other, 1)])

    def _mul(self, y: Tensor, one: Any = None, other: Any = None, **more: Any) -> Site | None:
        return self._elementwise(y, [(one, other) if one in self.selected else (other, one)])

    def _layer_norm(
        self, y: Tensor, input: Tensor, shape: Any, weight: Any, bias: Any, eps: float
    ) -> Site | None:
        return self._elementwise(y, [(weight, F.layer_norm(input, shape, eps=eps)), (bias, 1)])

    def _elementwise(self, y: Tensor, terms: list[tuple[Any, Any]]) -> Site | None:
        """Describe y = Σ parameter·factor + a rest, for parameters of one shape."""
        own = {w: torch.as_tensor(c).to(y, copy=True) for w, c in terms if w in self.selected}
        if len(shapes := {(1,) * (y.ndim - w.ndim) + w.shape for w in own}) != 1:
            return None
        sizes = list(zip(shape := list(shapes.pop()), y.shape, strict=True))
        if (1, self.examples) not in sizes:
            return None
        shape[axis := sizes.index((1, self.examples))] = self.examples

        def lift(drawn: Tensor) -> Tensor:
            first, *others = (z * factor for z, factor in zip(drawn, own.values(), strict=True))
            return sum(others, first).expand_as(y)

        return Site(y, axis, list(own), (len(own), *shape), lift)

    def _linear(self, y: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Site | None:
        if weight not in self.selected:
            return self._elementwise(y, [(bias, 1)])
        if weight.ndim != 2 or self.examples not in y.shape[:-1]:
            return None
        axis = y.shape.index(self.examples)
        own = [weight, bias] if bias in self.selected and bias.shape == y.shape[-1:] else [weight]
        rows = input.movedim(axis, 0).reshape(self.examples, -1, input.shape[-1])
        return _by_rows(y, axis, own, _thin(rows, len(own) - 1))

    def _embedding(
        self, y: Tensor, ids: Tensor, weight: Tensor, padding_idx: int | None, **more: Any
    ) -> Site | None:
        if more["max_norm"] or more["scale_grad_by_freq"] or self.examples not in ids.shape:
            return None
        axis = ids.shape.index(self.examples)
        ids = ids.movedim(axis, 0).reshape(self.examples, -1, 1)
        counted = ids != (-1 if padding_idx is None else padding_idx % len(weight))
        return _by_rows(y, axis, [weight], _root(((ids == ids.mT) & counted).double()))

    def _conv2d(self, y: Tensor, *args: Any, **kwargs: Any) -> Site | None:
        if len(args) != 7 or y.ndim != 4 or len(y) != self.examples:
            return None
        x, weight, bias, stride, padding, dilation, groups = args
        if weight not in self.selected or groups != 1 or isinstance(padding, str):
            return None
        own = [weight, bias] if bias in self.selected else [weight]
        rows = F.unfold(x, weight.shape[2:], dilation, padding, stride).mT
        factor = _thin(rows, len(own) - 1).to(y).mT
        shape = (len(y), y.shape[1], factor.shape[1])
        return Site(y, 0, own, shape, lambda drawn: (drawn @ factor).view_as(y))


_RULES: dict[Any, Callable[..., Site | None]] = {
    F.linear: Watching._linear,
    F.embedding: Watching._embedding,
    F.conv2d: Watching._conv2d,
    F.layer_norm: Watching._layer_norm,
    Tensor.add: Watching._add,
    Tensor.mul: Watching._mul,
}


def _by_rows(y: Tensor, axis: int, own: list[Tensor], factor: Tensor) -> Site:
    factor, by_example = factor.to(y), y.movedim(axis, 0).shape
    shape = (len(factor), factor.shape[-1], y.shape[-1])

    def lift(drawn: Tensor) -> Tensor:
        # A matrix product for each example is slow where each is of one number.
        change = factor * drawn if shape[1] == 1 else factor @ drawn
        return change.view(by_example).movedim(0, axis).contiguous()

    return Site(y, axis, own, shape, lift)


def _thin(rows: Tensor, biases: int) -> Tensor:
    """Return for each example's X an F with FFᵀ = XXᵀ, and no more columns than rows.

    A bias is a weight whose input is 1, so it adds a column of ones to X.
    """
    if rows.shape[1] >= rows.shape[2] + biases:
        return F.pad(rows, (0, biases), value=1.0)
    if rows.shape[1] == 1:
        return (rows.square().sum(dim=2, keepdim=True) + biases).sqrt()
    return _root((rows := rows.double()) @ rows.mT + biases)


def _root(gram: Tensor) -> Tensor:
    # Equal rows make it singular.
    gram.diagonal(dim1=1, dim2=2).mul_(1 + JITTER).add_(torch.finfo(gram.dtype).tiny)
    return torch.linalg.cholesky_ex(gram).L
