"""Three unbiased estimators of the trace. For each, `probes` counts products on all the data."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from lihr_utils.checks import positive_number
from lihr_utils.curvature.control import Sketch, corrected
from lihr_utils.curvature.estimate import (
    MEMORY_FOR_VECTORS,
    MOST_STEPS,
    Estimate,
    checked_count,
    in_groups,
    pooled,
    sign_probes,
)
from lihr_utils.curvature.hessian import Hessian, Operator, Product, as_operator
from lihr_utils.curvature.vectors import dot

FEWEST_PROBES_TO_STOP = 16
LONGEST_SKETCH, _BATCHES_IN_A_LOADER = 64, 16


def trace(
    H: Hessian | Tensor,
    probes: int = 32,
    seed: int = 0,
    *,
    rtol: float | None = None,
    max_probes: int = 1024,
    sketch: int | None = None,
) -> Estimate:
    """Estimate the Hessian's trace as the mean of vᵀHv, with separate probes v for each batch.

    A trace is a sum over batches, so their errors can be independent and cancel: the same data in
    smaller batches gives a smaller error for the same products. With `rtol`, more probes follow
    until stderr ≤ rtol·|value|, or until `max_probes`, where a warning says so.

    First, `sketch` products on the first batch find the large eigenvalues, whose noise is then
    taken out of every sample. By default that is up to 64, as far as they fit in 256 MB, and none
    for a matrix or a lone batch, where it would cost as much as the probes.

    >>> print(trace(torch.diag(torch.tensor([1.0, 2.0, 4.0]))))
    7 ± 0
    """
    operator, probes = as_operator(H), checked_count("probes", probes)
    if rtol is not None:
        positive_number("rtol", rtol)
        probes = max(probes, FEWEST_PROBES_TO_STOP)
        max_probes = checked_count("max_probes", max_probes, probes)
    sampler = _Sampler(operator, seed, _sketch_steps(operator, probes, sketch))
    estimate = sampler.round(probes)
    if rtol is None:
        return estimate
    # A spread of zero may be luck, so it is believed only after all the probes.
    while not 0 < estimate.stderr <= rtol * abs(estimate.value):
        done = estimate.samples
        if max_probes - done < 2:
            if estimate.stderr > 0:
                warnings.warn(f"After {done} probes, {estimate} misses rtol={rtol}.", stacklevel=2)
            break
        excess = estimate.stderr / (rtol * abs(estimate.value)) if estimate.value else math.inf
        wanted = done * min(1.1 * excess**2, 4) if estimate.stderr else max_probes
        more = min(max(math.ceil(wanted) - done, FEWEST_PROBES_TO_STOP), max_probes - done)
        estimate = _joined(estimate, sampler.round(more, done))
    return estimate


class _Sampler:
    """Draws rounds of probes, each in one pass over the batches."""

    def __init__(self, operator: Operator, seed: int, sketch_steps: int) -> None:
        self.operator, self.seed, self.sketch_steps = operator, seed, sketch_steps
        self.sketch: Sketch | None = None

    def round(self, probes: int, done: int = 0) -> Estimate:
        def draw(batch: int, multiply: Product) -> list[tuple[float, float]]:
            if self.sketch is None and self.sketch_steps:
                start = next(sign_probes(self.operator, 1, self.seed, "sketch"))
                self.sketch = Sketch(multiply, start, self.sketch_steps)
            vectors = sign_probes(self.operator, probes, self.seed, f"{done}/{batch}")
            draws: list[tuple[float, float]] = []
            for group in in_groups(self.operator, vectors, kept_each=16):
                excess = self.sketch.excess(torch.stack(group)) if self.sketch else [0] * len(group)
                draws += zip((dot(v, multiply(v)) for v in group), excess, strict=True)
            return draws

        weights, draws = zip(*self.operator._map_batches(draw), strict=True)
        samples = corrected(weights, *np.array(draws).transpose(2, 0, 1))
        return pooled(list(zip(weights, samples.tolist(), strict=True)))


def _sketch_steps(operator: Operator, probes: int, wanted: int | None) -> int:
    if wanted is not None:
        return checked_count("sketch", wanted, 0, MOST_STEPS)
    size, batches = operator.shape[0], operator._batch_count or _BATCHES_IN_A_LOADER
    # In a space hardly larger than the sketch, the error would be all rounding, which is not seen.
    if batches == 1 or probes < 3 or size <= 4 * LONGEST_SKETCH:
        return 0
    fit = MEMORY_FOR_VECTORS // (size * operator.dtype.itemsize)
    # A longer sketch pays only where many products profit from it.
    return min(round(4 * math.sqrt(probes * batches)), LONGEST_SKETCH, fit)


def _joined(one: Estimate, other: Estimate) -> Estimate:
    """Join whole rounds, not batches: a loader may have shuffled in between."""
    count = one.samples + other.samples
    a, b = one.samples / count, other.samples / count
    stderr = math.hypot(a * one.stderr, b * other.stderr)
    return Estimate(one.value + b * (other.value - one.value), stderr, count)


def hutchinson(H: Hessian | Tensor, probes: int = 32, seed: int = 0) -> Estimate:
    """Estimate Tr H as the mean of vᵀHv, with each probe shared by all batches (Hutchinson, 1989).

    >>> estimate = hutchinson(-torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
    >>> abs(estimate.value + 4) < 4 * estimate.stderr
    True
    """
    operator, samples = as_operator(H), []
    vectors = sign_probes(operator, checked_count("probes", probes), seed)
    with operator._holding() as multiply:
        for group in in_groups(operator, vectors, kept_each=2):
            samples += list(map(dot, group, multiply(group)))
    return pooled([(1.0, samples)])


def hutchpp(H: Hessian | Tensor, probes: int = 32, seed: int = 0) -> Estimate:
    """Estimate Tr H by Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).

    A quarter of the products find the dominant subspace Q, a quarter give Tr QᵀHQ exactly, and the
    rest probe what remains. It wins where a few eigenvalues dominate, and keeps `probes` vectors
    in memory.

    >>> round(hutchpp(torch.ones(50, 50), probes=8).value, 3)
    50.0
    """
    operator, probes = as_operator(H), checked_count("probes", probes, 4)
    rank = min(probes // 4, operator.shape[0])
    with operator._holding() as multiply:
        sketch = multiply(list(sign_probes(operator, rank, seed, "sketch")))
        basis = torch.linalg.qr(torch.stack(sketch, dim=1)).Q
        rest = [v - basis @ (v @ basis) for v in sign_probes(operator, probes - 2 * rank, seed)]
        vectors = [*basis.T, *rest]
        forms = list(map(dot, vectors, multiply(vectors)))
    return pooled([(1.0, [sum(forms[:rank]) + form for form in forms[rank:]])])
