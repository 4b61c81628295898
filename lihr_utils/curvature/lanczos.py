"""The Lanczos recurrence, with full reorthogonalisation."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lihr_utils.curvature.vectors import dot, length, overlaps

BREAKDOWN_IN_EPS = 50


class Lanczos:
    """Builds an orthonormal basis V of the Krylov space of `start`, in which VᵀHV is tridiagonal.

    The caller multiplies `vector` by H and hands the product to `advance`, until `finished`. So
    several recurrences can share each pass over the data. The space stays orthogonal to `avoid`.
    """

    def __init__(
        self,
        start: Tensor,
        steps: int,
        basis_device: str | torch.device | None = None,
        avoid: Sequence[Tensor] = (),
    ) -> None:
        self.skipped = len(avoid)
        self.steps = min(steps, len(start) - self.skipped)
        device = start.device if basis_device is None else basis_device
        self.basis = start.new_empty((self.skipped + self.steps, len(start)), device=device)
        for row, vector in zip(self.basis, avoid, strict=False):
            row.copy_(vector)
        self.alphas: list[float] = []
        self.betas: list[float] = []
        self.scale, self.exhausted, self.finished = 0.0, False, False
        start = self._orthogonalised(start, self.skipped)
        self.vector = start / length(start)

    def run(self, multiply: Callable[[Tensor], Tensor]) -> Self:
        while not self.finished:
            self.advance(multiply(self.vector))
        return self

    def advance(self, product: Tensor) -> None:
        rows = self.skipped + len(self.alphas) + 1
        self.basis[rows - 1] = self.vector
        self.alphas.append(dot(self.vector, product))
        # This removes α·v and β times the vector before v, and what rounding left of the others.
        remainder = self._orthogonalised(product, rows)
        self.betas.append(beta := length(remainder))
        self.scale = max(self.scale, length(product))
        self.exhausted = beta <= BREAKDOWN_IN_EPS * torch.finfo(product.dtype).eps * self.scale
        self.finished = self.exhausted or len(self.alphas) == self.steps
        if not self.finished:
            self.vector = remainder / beta

    def _orthogonalised(self, vector: Tensor, rows: int) -> Tensor:
        known, result = self.basis[:rows], vector.to(self.basis.device)
        for _ in range(2):  # the second pass repairs the cancellation in the first
            result = result - overlaps(known, result) @ known
        return result.to(vector.device)

    def ritz(self, steps: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return Ritz values, ascending; their vectors in the basis, as columns; and residuals."""
        from scipy.linalg import eigh_tridiagonal

        alphas, betas = np.array(self.alphas[:steps]), np.array(self.betas[:steps])
        values, vectors = eigh_tridiagonal(alphas, betas[:-1], lapack_driver="stev")
        return values, vectors, np.abs(betas[-1] * vectors[-1])

    def in_full_space(self, coordinates: np.ndarray) -> Tensor:
        rows = self.basis[self.skipped : self.skipped + len(coordinates)]
        return (torch.as_tensor(coordinates).to(rows) @ rows).to(self.vector.device)
