"""Quicker second derivatives for GELU and LayerNorm.

PyTorch's own work out anew, in every product, much that depends on the batch alone: on a small
transformer that is nearly half of a product's time. These gradients have the same value and the
same derivative. They cannot be differentiated a second time, which a product never does.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


@contextmanager
def quick_second_derivatives(nodes: Iterable[Any]) -> Iterator[None]:
    """Replace the gradients that these nodes of autograd's graph give within the block."""
    with ExitStack() as stack:
        for node in nodes:
            if node.name() == "GeluBackward0" and node._saved_approximate == "none":
                saved, rule = node._raw_saved_self, partial(_gelu, node)
            elif node.name() == "NativeLayerNormBackward0":
                saved, rule = node._raw_saved_input, partial(_layer_norm, node)
            else:
                continue
            # Under checkpointing, an input can be read only once.
            if saved.unpack_hook is None:
                stack.enter_context(node.register_hook(partial(_replace, rule)))
        yield


def _replace(rule: Any, theirs: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
    if theirs[0] is None or theirs[0].element_size() < 4:
        return None
    return rule(given[0], *theirs)


def _gelu(node: Any, g: Tensor, _: Tensor) -> Any:
    x = node._saved_self
    with torch.no_grad():
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x)
        square = x.square()
        bend = square.mul(-0.5).exp_().mul_(square.sub_(2)).mul_(g).div_(-math.sqrt(2 * math.pi))
    # The second term is zero, and has the right derivative in x.
    return (g * slope + (x - x.detach()) * bend,)


def _layer_norm(node: Any, g: Tensor, in_x: Tensor, in_weight: Any, in_bias: Any) -> Any:
    x, weight = node._saved_input, node._saved_weight
    if len(node._saved_normalized_shape) != 1:
        return None
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    known = in_x, in_weight, node._saved_result1, node._saved_result2
    bias = None if in_bias is None else g.sum_to_size(in_bias.shape)
    return *_LayerNormGradient.apply(g, x, weight, known), bias


class _LayerNormGradient(torch.autograd.Function):
    """J(g·weight) and Σ g·n, where n = (x − mean)·r has the symmetric Jacobian J."""

    @staticmethod
    def forward(context: Any, g: Tensor, x: Tensor, weight: Tensor, known: Any) -> Any:
        Jg, in_weight, mean, r = known
        Jg, n = Jg.detach(), (x - mean).mul_(r)
        ng, scale = (n * g) @ weight, r / -x.shape[-1]
        context.known = g, x, weight, mean, r, n, Jg.detach(), ng[..., None], scale
        context.set_materialize_grads(False)
        return Jg, None if in_weight is None else in_weight.detach()

    @staticmethod
    def backward(context: Any, v: Tensor | None, u: Tensor | None) -> Any:
        g, x, weight, mean, r, n, Jg, ng, scale = context.known
        v = torch.zeros_like(x) if v is None else v
        Jv = _times_jacobian(v, x, mean, r)
        gJv, nv = g * Jv, (n * v).sum(dim=-1, keepdim=True)
        in_x = (Jv * ng).addcmul_(Jg, nv).addcmul_(n, (gJv @ weight)[..., None]).mul_(scale)
        in_g = Jv.mul_(weight)
        if u is not None:
            in_g.addcmul_(n, u)
            in_x += _times_jacobian(g * u, x, mean, r)
        return in_g, in_x, gJv.sum_to_size(weight.shape), None


def _times_jacobian(v: Tensor, x: Tensor, mean: Tensor, r: Tensor) -> Tensor:
    backward = torch.ops.aten.native_layer_norm_backward.default
    return backward(v, x, x.shape[-1:], mean, r, None, None, (True, False, False))[0]
