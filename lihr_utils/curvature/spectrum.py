"""The spectrum from Lanczos: its density, its top, and the positive part of a quadratic form."""

import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lihr_utils.checks import positive_number, whole_number
from lihr_utils.curvature.estimate import (
    MOST_STEPS,
    Estimate,
    checked_count,
    in_groups,
    pooled,
    sign_probes,
)
from lihr_utils.curvature.hessian import Hessian, Product, as_operator, checked_vectors
from lihr_utils.curvature.lanczos import Lanczos
from lihr_utils.curvature.vectors import dot, length, require_room
from lihr_utils.randomness import keyed_generator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Device = str | torch.device | None
FEWEST_STEPS_TO_STOP = 8


@dataclass(frozen=True)
class Spectrum:
    """Ascending `nodes`, with `weights` that sum to 1. An eigenvalue lies within each residual."""

    nodes: Tensor
    weights: Tensor
    residuals: Tensor
    trace: Estimate

    def plot(self, ax: "Axes | None" = None, *, width: float | None = None, **line: Any) -> "Axes":
        """Draw the density on a log axis, with each node as a Gaussian of deviation `width`.

        By default that is 1/200 of the spectrum's range. To compare spectra, give them one `ax` and
        one `width`. `line` goes to `ax.plot`, as in `label="before"`.
        """
        from matplotlib import pyplot as plt

        nodes, weights = np.asarray(self.nodes), np.asarray(self.weights)
        width = (np.ptp(nodes) or abs(nodes[0]) or 1.0) / 200 if width is None else width
        positive_number("width", width)
        # Points about each node, so that no narrow peak falls between two.
        x = np.unique(np.round(4 * nodes / width)[:, None] + np.arange(-40, 41)) * width / 4
        peaks = weights / (width * math.sqrt(2 * math.pi))
        density = sum(
            peak * np.exp(-(((x - node) / width) ** 2) / 2)
            for node, peak in zip(nodes, peaks, strict=True)
        )
        # An outlier is one eigenvalue among millions, so the axis reaches below the lowest peak.
        top = 3 * np.max(density)
        limits = [max(np.interp(nodes, x, density).min() / 10, top * 1e-15), top]
        ax = plt.subplots()[1] if ax is None else ax
        limits += ax.get_ylim() if ax.lines and ax.get_yscale() == "log" else ()
        ax.plot(x, density, **line)
        ax.set(xlabel="eigenvalue", ylabel="density", yscale="log", ylim=(min(limits), max(limits)))
        if "label" in line:
            ax.legend()
        return ax


@dataclass(frozen=True)
class Eigenpairs:
    """Descending `values`, unit `vectors` as columns, and `residuals` ‖Hv − λv‖."""

    values: Tensor
    vectors: Tensor
    residuals: Tensor


@dataclass(frozen=True)
class PositiveForm:
    """`drift` is the spread of the last steps' values: a hint at the error, and no bound."""

    value: float
    drift: float
    per_batch: list[float]


def slq(
    H: Hessian | Tensor,
    steps: int = 64,
    probes: int = 4,
    seed: int = 0,
    *,
    basis_device: Device = None,
    progress: bool = True,
) -> Spectrum:
    """Estimate the spectral density by stochastic Lanczos quadrature (the paper's Algorithm 3).

    Each probe v gives a Gauss rule that matches vᵀHᵏv for k < 2·steps. The probes are those of
    `hutchinson`. A basis of `steps` vectors is kept if it fits in 2 GiB, or on `basis_device` if
    you name one. Without it, a node may come twice, and the two then share its weight.

    >>> spectrum = slq(torch.diag(torch.tensor([1.0, 1.0, 1.0, 5.0])), probes=1)
    >>> spectrum.nodes.round(decimals=4).tolist(), spectrum.weights.round(decimals=4).tolist()
    ([1.0, 5.0], [0.75, 0.25])
    """
    operator, steps = as_operator(H), checked_count("steps", steps, 1, MOST_STEPS)
    probes = checked_count("probes", probes)
    starts, rules = sign_probes(operator, probes, seed), []
    with operator._showing("slq", steps * probes, progress), operator._holding() as multiply:
        for group in in_groups(operator, starts, kept_each=steps):
            recurrences = [Lanczos(start, steps, basis_device) for start in group]
            group.clear()
            while active := [each for each in recurrences if not each.finished]:
                for each, product in zip(active, multiply([a.vector for a in active]), strict=True):
                    each.advance(product)
            rules += [(x, v[0] ** 2, r) for x, v, r in (each.ritz() for each in recurrences)]
            del recurrences, each  # their bases are the largest thing in memory
    nodes, weights, residuals = (
        torch.from_numpy(np.concatenate(x)) for x in zip(*rules, strict=True)
    )
    order = nodes.argsort()
    trace = pooled([(1.0, [operator.shape[0] * float(x @ w) for x, w, _ in rules])])
    return Spectrum(nodes[order], weights[order] / probes, residuals[order], trace)


def top_eigenvalues(
    H: Hessian | Tensor,
    k: int = 1,
    seed: int = 0,
    *,
    rtol: float = 1e-4,
    max_steps: int = 100,
    basis_device: Device = None,
    progress: bool = True,
) -> Eigenpairs:
    """Find the k largest eigenvalues (by value, not by size), to residuals of rtol·‖H‖.

    Each has a Lanczos run of its own, orthogonal to those before it, so that a repeated eigenvalue
    is found as often as it occurs. A warning names any whose residual is larger. The basis takes
    up to 2 GiB, and restarts when that is full; on a named `basis_device` it is kept whole.

    >>> matrix = torch.diag(torch.tensor([3.0, -9.0, 3.0, 1.0]))
    >>> top_eigenvalues(matrix, k=2).values.round().tolist()
    [3.0, 3.0]
    """
    operator = as_operator(H)
    k = checked_count("k", k, 1, min(operator.shape[0], MOST_STEPS))
    max_steps = checked_count("max_steps", max_steps, 1, MOST_STEPS)
    positive_number("rtol", rtol)
    generator = keyed_generator(whole_number("seed", seed, 0), "eigenvectors", 0, operator.device)
    size = operator.shape[0]
    require_room(2 * k, size * operator.dtype.itemsize, operator.device, "Lower k=.")
    vectors = torch.empty(k, size, dtype=operator.dtype, device=operator.device)
    values, residuals, norm = *torch.zeros(2, k, dtype=torch.float64), 0.0
    showing = operator._showing("top_eigenvalues", k * (max_steps + 1), progress)
    with showing, operator._holding() as multiply:
        for index, vector in enumerate(vectors):
            vector.normal_(generator=generator)
            lanczos = Lanczos(vector, max_steps, basis_device, avoid=vectors[:index])
            while not lanczos.finished:
                lanczos.advance(multiply([lanczos.vector])[0])
                ritz, coordinates, bounds = lanczos.ritz()
                norm = max(norm, float(np.abs(ritz).max()))
                # A vector inherits the residuals of those before it. And early on, a small one may
                # belong to the bulk, where the start vector lies.
                if bounds[-1] <= rtol * norm / k**0.5 and lanczos.done >= FEWEST_STEPS_TO_STOP:
                    break
            vector.copy_(lanczos.in_full_space(coordinates[:, -1]))
            steps = lanczos.done
            del lanczos
            (product,) = multiply([vector])
            values[index] = value = dot(vector, product)
            residuals[index] = residual = length(product.sub_(vector, alpha=value))
            del product
            if residual > rtol * norm:
                remedy = "Raise max_steps." if steps == max_steps else "Try model.double()."
                message = f"Eigenvalue {index + 1} misses rtol={rtol} after {steps} steps. {remedy}"
                warnings.warn(message, stacklevel=2)
    ranked, order = values.sort(descending=True)
    return Eigenpairs(ranked, torch.stack([vectors[i] for i in order], dim=1), residuals[order])


def positive_form(
    H: Hessian | Tensor,
    vector: Tensor,
    steps: int = 64,
    *,
    each_batch: bool = False,
    basis_device: Device = None,
    progress: bool = True,
) -> PositiveForm:
    """Compute vᵀH₊v, where H₊ is H with its negative eigenvalues set to zero, by Lanczos from v.

    By default the mean Hessian is truncated, (E H)₊. With `each_batch`, every batch's is, E[H₊]:
    for batches of one example, that is the quantity in the paper's Theorem 4.1.

    Successive Gauss rules swing about the truth as their nodes cross zero, so the value is the mean
    of the last third of them. It is exact if Lanczos reaches an invariant subspace.

    >>> round(positive_form(torch.diag(torch.tensor([2.0, -3.0])), torch.ones(2)).value, 4)
    2.0
    """
    operator, steps = as_operator(H), checked_count("steps", steps, 2, MOST_STEPS)
    vector = checked_vectors(operator, vector)
    if vector.ndim != 1:
        raise ValueError(f"vector has shape {tuple(vector.shape)}: must be flat.")

    def value_and_drift(_: int, multiply: Product) -> list[float]:
        if (size := length(vector)) == 0:
            return [0.0, 0.0]
        lanczos = Lanczos(vector, steps, basis_device).run(multiply)
        done = len(lanczos.alphas)
        exact = lanczos.exhausted or done == len(vector)
        rules = map(lanczos.ritz, range(done if exact else 2 * done // 3, done + 1))
        forms = [size**2 * float(nodes.clip(min=0) @ basis[0] ** 2) for nodes, basis, _ in rules]
        return [float(np.mean(forms)), float(np.std(forms))]

    with operator._showing("positive_form", steps, progress):
        if each_batch:
            parts = operator._map_batches(value_and_drift)
        else:
            with operator._holding() as block:
                parts = [(1.0, value_and_drift(0, lambda v: block([v])[0]))]
    weights, forms = zip(*parts, strict=True)
    value, drift = np.average(forms, axis=0, weights=weights)
    return PositiveForm(float(value), float(drift), [each for each, _ in forms])
