"""A control variate for trace probes, from a low-rank sketch of one batch's Hessian.

A trained network has a few large eigenvalues that all batches share, and they cause most of the
variance of vᵀHv. A sketch A ≈ H has a known trace, so vᵀAv − Tr A has mean zero and can be
subtracted from each sample without bias.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lihr_utils.curvature.hessian import Product
from lihr_utils.curvature.lanczos import Lanczos
from lihr_utils.curvature.vectors import require_room

FEWEST_DEGREES_OF_FREEDOM = 8
LARGEST_COEFFICIENT = 4.0


class Sketch:
    """A = V·T·Vᵀ, from Lanczos. `start` must be independent of the probes."""

    def __init__(self, multiply: Product, start: Tensor, steps: int) -> None:
        require_room(steps, start.nbytes, start.device, "Lower sketch=.")
        lanczos = Lanczos(start, steps, basis_device=start.device).run(multiply)
        self.diagonal, self.beside = np.array(lanczos.alphas), np.array(lanczos.betas[:-1])
        self.basis = lanczos.basis[: len(self.diagonal)]

    def excess(self, probes: Tensor) -> list[float]:
        """Return vᵀAv − Tr A for each row v."""
        z = (self.basis @ probes.T).cpu().double().numpy()
        return list(self.diagonal @ (z**2 - 1) + 2 * self.beside @ (z[:-1] * z[1:]))


def corrected(weights: Sequence[float], samples: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Subtract as much of the excess as helps. Shapes: (batches, probes)."""
    return samples - amounts(weights, samples, excess) * excess


def amounts(weights: Sequence[float], samples: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Fit by least squares how much of its excess each probe should lose.

    The sketch may be unlike the Hessian that is probed. Each probe's amount is fitted on the other
    probes, which keeps the estimate unbiased.
    """
    shares, probes = np.square(weights), samples.shape[1]
    # One heavy batch among light ones counts as one batch.
    batches = round(shares.sum() ** 2 / np.square(shares).sum())
    if batches * (probes - 2) < FEWEST_DEGREES_OF_FREEDOM:
        return np.zeros(probes)
    s, e = (x - x.mean(axis=1, keepdims=True) for x in (samples, excess))

    def without_each_probe(products: np.ndarray) -> np.ndarray:
        return shares @ (products.sum(axis=1, keepdims=True) - products * probes / (probes - 1))

    covariance, variance = without_each_probe(s * e), without_each_probe(e * e)
    amount = np.divide(covariance, variance, out=np.zeros(probes), where=variance > 0)
    return amount.clip(0, LARGEST_COEFFICIENT)
