"""The Lanczos recurrence, in bounded memory."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lihr_utils.curvature.vectors import dot, length, overlaps, pieces, require_room

BREAKDOWN_IN_EPS = 50
MEMORY_FOR_BASIS, FEWEST_TO_RESTART = 2**31, 4


class Lanczos:
    """Builds an orthonormal basis V of the Krylov space of `start`, in which VᵀHV is tridiagonal.

    The caller multiplies `vector` by H and hands the product to `advance`, until `finished`. So
    several recurrences can share each pass over the data.

    V is kept whole, and fully reorthogonalised, if it is small or `basis_device` is named.
    Otherwise only its last two vectors are: nodes then repeat and share their weight, which leaves
    a quadrature as accurate. A search for an eigenvector, orthogonal to the rows of `avoid`, needs
    its basis, and so restarts whenever that is full.
    """

    def __init__(
        self,
        start: Tensor,
        steps: int,
        basis_device: str | torch.device | None = None,
        avoid: Tensor | None = None,
    ) -> None:
        self.restarts = avoid is not None
        device = start.device if basis_device is None else torch.device(basis_device)
        self.avoid = (start[None][:0] if avoid is None else avoid).to(device)
        rows = min(steps, len(start) - len(self.avoid))
        fit = MEMORY_FOR_BASIS // start.nbytes if basis_device is None else rows
        if rows > fit:
            rows, self.steps = max(fit, FEWEST_TO_RESTART) if self.restarts else 2, steps
        else:
            self.steps = rows
        advice = "Take fewer steps, leave out basis_device=, or choose a block with parameters=."
        require_room(rows, start.nbytes, device, advice)
        self.basis = start.new_empty((rows, len(start)), device=device)
        self.alphas: list[float] = []
        self.betas: list[float] = []
        self.done, self.scale, self.exhausted, self.finished = 0, 0.0, False, False
        self.vector = self._orthogonalise(start.clone(), 0)
        self.vector /= length(self.vector)

    def run(self, multiply: Callable[[Tensor], Tensor]) -> Self:
        while not self.finished:
            self.advance(multiply(self.vector))
        return self

    def advance(self, product: Tensor) -> None:
        """Take one step. It overwrites `product`."""
        if self.restarts and len(self.alphas) == len(self.basis):
            self._restart()
        self.basis[len(self.alphas) % len(self.basis)] = self.vector
        self.alphas.append(dot(self.vector, product))
        # This removes α·v and β times the vector before v, and what rounding left of the others.
        self.vector = self._orthogonalise(product, len(self.alphas))
        self.betas.append(beta := length(self.vector))
        self.scale = max(self.scale, math.hypot(self.alphas[-1], *self.betas[-2:]))
        self.exhausted = beta <= BREAKDOWN_IN_EPS * torch.finfo(product.dtype).eps * self.scale
        self.done += 1
        self.finished = self.exhausted or self.done == self.steps
        if not self.finished:
            self.vector /= beta

    def _orthogonalise(self, vector: Tensor, rows: int) -> Tensor:
        result = vector.to(self.basis.device)
        for _ in range(2):  # the second pass repairs the cancellation in the first
            for known in filter(len, (self.avoid, self.basis[:rows])):
                result.addmv_(known.T, overlaps(known, result), alpha=-1)
        return result.to(vector.device)

    def _restart(self) -> None:
        """Keep the upper half of the Ritz vectors: a thick restart (Wu and Simon, 2000)."""
        from scipy.linalg import hessenberg

        values, vectors, _ = self.ritz()
        kept = len(values) // 2
        arrow = np.diag([0, *values[-kept:]])
        arrow[0, 1:] = arrow[1:, 0] = self.betas[-1] * vectors[-1, -kept:]
        # Turned so, only the last of them touches the next vector, and all stays tridiagonal.
        tridiagonal, turn = hessenberg(arrow, calc_q=True)
        self.alphas = tridiagonal.diagonal()[:0:-1].tolist()
        self.betas = tridiagonal.diagonal(1)[::-1].tolist()
        mixing = torch.from_numpy(vectors[:, -kept:] @ turn[1:, :0:-1]).to(self.basis)
        for piece in pieces(self.basis):
            piece[:kept] = mixing.T @ piece

    def ritz(self, steps: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return Ritz values, ascending; their vectors in the basis, as columns; and residuals."""
        from scipy.linalg import eigh_tridiagonal

        alphas, betas = np.array(self.alphas[:steps]), np.array(self.betas[:steps])
        values, vectors = eigh_tridiagonal(alphas, betas[:-1], lapack_driver="stev")
        return values, vectors, np.abs(betas[-1] * vectors[-1])

    def in_full_space(self, coordinates: np.ndarray) -> Tensor:
        rows = self.basis[: len(coordinates)]
        return (torch.as_tensor(coordinates).to(rows) @ rows).to(self.vector.device)
