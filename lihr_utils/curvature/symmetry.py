"""One test for many faults: a true Hessian gives vᵀ(Hu) = uᵀ(Hv), also in two separate passes."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lihr_utils.curvature.vectors import dot, length
from lihr_utils.randomness import keyed_generator

TOLERANCE, ROUNDING_MARGIN, WORTH_A_WARNING = 1e-4, 30, 0.1
_WAIVER = "To go on regardless, pass check=False."


def check_symmetry(
    one_pass: Callable[[list[Tensor]], list[Tensor]], like: Tensor, loss: Callable[[], float]
) -> None:
    """Raise unless `one_pass`, which starts anew on each call, applies one symmetric matrix."""
    generator = keyed_generator(0, "symmetry", 0, like.device)
    u, v = (like.new_empty(like.shape).normal_(generator=generator) for _ in range(2))
    (Hu,) = one_pass([u])
    forth, size = dot(v, Hu), length(Hu)
    del Hu
    (Hv,) = one_pass([v])
    back, size = dot(u, Hv), max(size, length(Hv))
    del Hv
    if (gap := abs(forth - back)) <= TOLERANCE * size:
        return
    Hu = one_pass([u])[0]
    drift = abs(dot(v, Hu) - forth) + abs(dot(u, one_pass([v])[0]) - back)
    # Rounding shows in that H(3u) is not 3·Hu, on one and the same graph.
    del Hu, v
    rounding = length(torch.sub(*one_pass([3 * u, u]), alpha=3))
    if drift > max(gap / ROUNDING_MARGIN, ROUNDING_MARGIN * rounding):
        raise ValueError(
            "Two products of one vector differ, so there is no one Hessian. Does the loader "
            "give other data on each pass, as with shuffle=True and drop_last=True, or with random "
            "augmentation? Then pass list(loader). Does loss_fn or the model draw random numbers "
            f"in eval mode? Then seed them in loss_fn. {_WAIVER}"
        )
    # A saturated softmax has a curvature of the order of its loss, and an error of the order of ε.
    saturated = gap * abs(loss()) <= ROUNDING_MARGIN * torch.finfo(like.dtype).eps * size
    if saturated or gap <= ROUNDING_MARGIN * rounding:
        if gap > WORTH_A_WARNING * size:
            message = "Rounding spoils the Hessian, as it does where a batch's loss is almost 0."
            warnings.warn(f"{message} Use model.double().", stacklevel=2)
        return
    raise ValueError(
        "The Hessian is not symmetric, so autograd's derivatives are not those of the loss. "
        "Likely causes are a detach() or a gradient hook, a straight-through estimator, or "
        f"a custom or fused operation whose second derivative is wrong. {_WAIVER}"
    )
