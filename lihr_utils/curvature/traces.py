"""Unbiased estimators of the trace. For each, `probes` counts products on all the data."""

import math
import warnings
from typing import TYPE_CHECKING, Any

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
from lihr_utils.curvature.per_example import ExampleProbes
from lihr_utils.curvature.vectors import dot, require_room

if TYPE_CHECKING:
    import pandas as pd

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
    per_example: bool = True,
    progress: bool = True,
) -> Estimate:
    """Estimate the Hessian's trace as the mean of vᵀHv, with separate probes v for each example.

    A trace is a sum over examples, so their errors can be independent and cancel. From four probes
    up, one more product takes out the noise along each example's gradient. With `rtol`, more probes
    follow until stderr ≤ rtol·|value|, or until `max_probes`, where a warning says so.

    Each batch shares its probes instead if the loss or the layers do not allow that, if
    `per_example` is False, or if you name a `sketch`. Then `sketch` products on the first batch
    find the large eigenvalues, whose noise is taken out of every sample. By default that is up to
    64, as far as they fit in 256 MB, and none for a matrix or a lone batch.

    >>> print(trace(torch.diag(torch.tensor([1.0, 2.0, 4.0]))))
    7 ± 0
    """
    operator, probes = as_operator(H), checked_count("probes", probes)
    if rtol is not None:
        positive_number("rtol", rtol)
        probes = max(probes, FEWEST_PROBES_TO_STOP)
        max_probes = checked_count("max_probes", max_probes, probes)
    sampler = _Sampler(operator, seed, _sketch_steps(operator, probes, sketch), progress)
    if isinstance(operator, Hessian) and per_example and sketch is None:
        sampler.examples = ExampleProbes(operator, seed)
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

    def __init__(self, operator: Operator, seed: int, sketch_steps: int, progress: bool) -> None:
        self.operator, self.seed, self.sketch_steps = operator, seed, sketch_steps
        self.progress = progress
        self.sketch: Sketch | None = None
        self.examples: ExampleProbes | None = None

    def round(self, probes: int, done: int = 0) -> Estimate:
        def draw_by_example(index: int, batch: Any) -> list[tuple[float, float]] | None:
            forms = self.examples.forms(batch, probes, f"{done}/{index}") if self.examples else None
            return None if forms is None else [(form, 0) for form in forms.sum(axis=1)]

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

        with self.operator._showing("trace", probes + 2, self.progress):
            weights, draws = zip(*self.operator._map_batches(draw, draw_by_example), strict=True)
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


def layer_traces(
    H: Hessian, probes: int = 32, seed: int = 0, *, progress: bool = True
) -> "pd.DataFrame":
    """Split the trace by layer, for the price of one `trace`: a row of name, value and stderr each.

    A layer is a module with parameters of its own, and a tied one counts where it first appears.
    """
    import pandas as pd

    if not isinstance(H, Hessian):
        raise ValueError(f"H is a {type(H).__name__}: only a Hessian has layers.")
    named = H._objective.named_parameters
    layer_of = {weight: name.rpartition(".")[0] or name for name, weight in named.items()}
    probes, examples = checked_count("probes", probes), ExampleProbes(H, seed, layer_of)

    def draw(batch: int, multiply: Product) -> list[list[float]]:
        vectors = sign_probes(H, probes, seed, f"0/{batch}")
        return [list(map(dot, v.split(H._sizes), multiply(v).split(H._sizes))) for v in vectors]

    with H._showing("layer_traces", probes + 2, progress):
        parts = H._map_batches(draw, lambda i, batch: examples.forms(batch, probes, f"0/{i}"))
    weights, forms = zip(*parts, strict=True)
    layers = np.array(list(layer_of.values()))
    rows, samples = [], np.array(forms)
    for name in dict.fromkeys(layers.tolist()):
        own = pooled(list(zip(weights, samples[..., layers == name].sum(axis=-1), strict=True)))
        rows.append((name, own.value, own.stderr))
    return pd.DataFrame(rows, columns=["name", "value", "stderr"])


def hutchinson(
    H: Hessian | Tensor, probes: int = 32, seed: int = 0, *, progress: bool = True
) -> Estimate:
    """Estimate Tr H as the mean of vᵀHv, with each probe shared by all batches (Hutchinson, 1989).

    >>> estimate = hutchinson(-torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
    >>> abs(estimate.value + 4) < 4 * estimate.stderr
    True
    """
    operator, probes, samples = as_operator(H), checked_count("probes", probes), []
    vectors = sign_probes(operator, probes, seed)
    with operator._showing("hutchinson", probes, progress), operator._holding() as multiply:
        for group in in_groups(operator, vectors, kept_each=2):
            samples += list(map(dot, group, multiply(group)))
    return pooled([(1.0, samples)])


def hutchpp(
    H: Hessian | Tensor, probes: int = 32, seed: int = 0, *, progress: bool = True
) -> Estimate:
    """Estimate Tr H by Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).

    A quarter of the products find the dominant subspace Q, a quarter give Tr QᵀHQ exactly, and the
    rest probe what remains. It wins where a few eigenvalues dominate, and keeps twice `probes`
    vectors in memory.

    >>> round(hutchpp(torch.ones(50, 50), probes=8).value, 3)
    50.0
    """
    operator, probes = as_operator(H), checked_count("probes", probes, 4)
    rank = min(probes // 4, operator.shape[0])
    advice = "Lower probes=, or use trace, which keeps none."
    require_room(2 * probes, operator.shape[0] * operator.dtype.itemsize, operator.device, advice)
    with operator._showing("hutchpp", probes, progress), operator._holding() as multiply:
        sketch = multiply(list(sign_probes(operator, rank, seed, "sketch")))
        basis = torch.linalg.qr(torch.stack(sketch, dim=1)).Q
        rest = [v - basis @ (v @ basis) for v in sign_probes(operator, probes - 2 * rank, seed)]
        vectors = [*basis.T, *rest]
        forms = list(map(dot, vectors, multiply(vectors)))
    return pooled([(1.0, [sum(forms[:rank]) + form for form in forms[rank:]])])
