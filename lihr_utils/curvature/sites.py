"""Where weights meet examples: the operations that trace probes understand.

Each is linear in its weights. So random signs in place of the weights change its output by some δy,
whose covariance follows from the input. A site draws such a δy for each example on its own.
"""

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
    """An `output`, with the examples along `axis`, and the `parameters` that it stands for."""

    output: Tensor
    axis: int
    parameters: list[Tensor]
    draw: Callable[[torch.Generator], Tensor]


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

        def draw(generator: torch.Generator) -> Tensor:
            first, *others = (signs(shape, y, generator) * factor for factor in own.values())
            return sum(others, first).expand_as(y)

        return Site(y, axis, list(own), draw)

    def _linear(self, y: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Site | None:
        if weight not in self.selected:
            return self._elementwise(y, [(bias, 1)])
        if weight.ndim != 2 or self.examples not in y.shape[:-1]:
            return None
        axis = y.shape.index(self.examples)
        own = [weight, bias] if bias in self.selected and bias.shape == y.shape[-1:] else [weight]
        rows = input.movedim(axis, 0).reshape(self.examples, -1, input.shape[-1])
        return _by_rows(y, axis, own, _thin(F.pad(rows, (0, len(own) - 1), value=1.0)))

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
        factor = _thin(F.pad(rows, (0, len(own) - 1), value=1.0)).to(y).mT
        shape = (len(y), y.shape[1], factor.shape[1])
        return Site(y, 0, own, lambda generator: (signs(shape, y, generator) @ factor).view_as(y))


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
    return Site(
        y, axis, own, lambda g: (factor @ signs(shape, y, g)).view(by_example).movedim(0, axis)
    )


def _thin(rows: Tensor) -> Tensor:
    """Return for each example's X an F with FFᵀ = XXᵀ, and no more columns than rows."""
    return rows if rows.shape[1] >= rows.shape[2] else _root((rows := rows.double()) @ rows.mT)


def _root(gram: Tensor) -> Tensor:
    # Equal rows make it singular.
    gram.diagonal(dim1=1, dim2=2).mul_(1 + JITTER).add_(torch.finfo(gram.dtype).tiny)
    return torch.linalg.cholesky_ex(gram).L
