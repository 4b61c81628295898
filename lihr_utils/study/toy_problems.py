"""Problems small enough to solve exactly, for notebooks 07, 08 and 11."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from lihr_utils.profiles.curvature import CurvatureSizes

FITTED_LOSS = 1e-4
_MEASURES = ["test_loss", "l1", "trace_balancing", "top_balancing", "trace_usual", "top_usual"]


def wishart_matrices(size: int) -> dict[str, Tensor]:
    """The two random matrices of the paper's Figure 6."""
    Z = torch.randn(size, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    wishart = Z @ Z.T / size
    spikes = torch.diag(torch.tensor([5.0, 4.0, 3.0] + [0.0] * (size - 3)))
    return {"Spiked Wishart": wishart + spikes, "Wishart": wishart}


@dataclass(frozen=True)
class DiagonalNetworks:
    """Networks x·(u ⊙ v) that fit one data set; `u` and `v` have a row for each."""

    X: Tensor
    y: Tensor
    true_beta: Tensor
    u: Tensor
    v: Tensor

    def hessian(self, u: Tensor, v: Tensor) -> Tensor:
        """Of half the mean squared error, in (u, v)."""
        jacobian = torch.cat([self.X * v, self.X * u], dim=1)
        slope = (self.X @ (u * v) - self.y) @ self.X
        return (jacobian.T @ jacobian + slope.diag(len(u)) + slope.diag(-len(u))) / len(self.X)

    @cached_property
    def measures(self) -> pd.DataFrame:
        """Each network's test loss and ‖β‖₁, and half the trace and λmax under both scalings."""
        rows = []
        for u, v in zip(self.u, self.v, strict=True):
            row = {
                "test_loss": (u * v - self.true_beta).square().sum() / 2,
                "l1": (u * v).norm(p=1),
            }
            scalings = {
                "balancing": torch.cat([u / v, v / u]).abs().sqrt(),
                "usual": torch.cat([u, v]).abs(),
            }
            H = self.hessian(u, v)
            for name, c in scalings.items():
                eigenvalues = torch.linalg.eigvalsh(c[:, None] * H * c)
                row |= {f"trace_{name}": eigenvalues.sum() / 2, f"top_{name}": eigenvalues[-1] / 2}
            rows.append({name: float(value) for name, value in row.items()})
        return pd.DataFrame(rows, columns=_MEASURES, dtype=float)


def diagonal_networks(sizes: CurvatureSizes, relevant_every: int = 10) -> DiagonalNetworks:
    """Train from starts of many sizes at many rates, all at once, and keep those that fit."""
    generator = torch.Generator().manual_seed(0)
    count, d, n = sizes.diagonal_models, sizes.diagonal_features, sizes.diagonal_examples
    relevant = torch.arange(d) % relevant_every == 0
    true_beta = torch.randn(d, generator=generator).double() * relevant
    true_beta /= true_beta.norm()
    X = torch.randn(n, d, generator=generator).double()
    y = X @ true_beta

    scales = torch.logspace(-2, -0.5, count).double()[:, None]
    rates = torch.empty(count, 1).uniform_(0.02, 0.1, generator=generator).double()
    u, v = scales * torch.randn(2, count, d, generator=generator).double()
    for _ in range(sizes.diagonal_steps):
        move = ((u * v) @ X.T - y) @ X * (rates / n)
        u, v = u.addcmul(move, v, value=-1), v.addcmul(move, u, value=-1)
    fitted = ((u * v) @ X.T - y).square().mean(dim=1) / 2 < FITTED_LOSS
    return DiagonalNetworks(X, y, true_beta, u[fitted], v[fitted])
