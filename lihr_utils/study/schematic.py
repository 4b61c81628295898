"""Figures that explain the method and need no run."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from lihr_utils.study.style import colour, panels, styled
from lihr_utils.tasks.modular import orbit

ACCENT, SHADE, INK = colour("lihr_rand"), "#CFE8F5", "#333333"


def _example(p: int) -> tuple[int, int]:
    """An input off the diagonals, where the quadratics' orbits would collapse."""
    return 2, 5 % p or 1


@styled
def plot_schematic(p: int = 13, alpha: float = 0.2) -> Figure:
    """Draw the paper's Figure 1a for a + b mod p: mix the input, perturb the weights, average."""
    figure, (inputs, weights) = panels(2, height=3.6)
    _mixing(inputs, p, alpha)
    _noisy_gradients(weights)
    for axes in (inputs, weights):
        axes.set(aspect="equal", xlim=(-1.6, 1.6), ylim=(-1.1, 1.1))
        axes.axis("off")
    return figure


def _note(axes: Axes, text: str, point: Any, offset: tuple[float, float], **look: Any) -> None:
    look = {"ha": "center", "va": "center", "color": INK} | look
    axes.annotate(text, point, offset, textcoords="offset points", **look)


def _arrow(axes: Axes, start: Any, end: Any, color: str, width: float = 1.3) -> None:
    look = {"arrowstyle": "-|>", "color": color, "lw": width, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=look)


def _mixing(axes: Axes, p: int, alpha: float) -> None:
    a, b = _example(p)
    x = np.array([-1.15, 0.0])
    ends = np.array([[0.55, 0.85], [0.8, 0.0], [0.55, -0.85]])
    for index, end, pair in zip("₁₂₃", ends, orbit("add", p, a, b)[1:], strict=False):
        axes.plot(*zip(x, end, strict=True), color="#BBBBBB", lw=1, ls="--")
        axes.plot(*end, "o", color="#88CCEE", mec=INK, ms=9)
        axes.plot(*(x + alpha * (end - x)), "o", color=ACCENT, ms=7)
        _note(axes, f"g{index}x = {pair[0]} + {pair[1]}", end, (9, 0), ha="left")
    axes.plot(*x, "o", color=INK, ms=9)
    _note(axes, f"x = {a} + {b}", x, (-12, -17))
    _note(axes, "x + α(gx − x)", x + alpha * (ends[0] - x), (-18, 19), color=ACCENT)
    axes.set_title(f"1. Mix the embeddings of x and gx (α = {alpha:g}, mod {p})")


def _noisy_gradients(axes: Axes) -> None:
    clean, noise = np.array([-0.95, 0.3]), np.array([0.3, -0.3])
    noisy = clean + noise
    axes.add_patch(Circle((clean[0], clean[1]), 0.5, color=SHADE, alpha=0.6, lw=0))
    _arrow(axes, clean, noisy, INK)
    steps = np.array([[1.15, 0.55], [1.5, -0.15], [0.95, -0.75]])
    for index, step in zip("₁₂₃", steps, strict=True):
        _arrow(axes, noisy, noisy + step, ACCENT)
        _note(axes, f"−∇ℓ at mix with g{index}x", noisy + step, (4, 0), ha="left", color=ACCENT)
    _arrow(axes, clean, clean + steps.mean(axis=0), INK, width=2.5)
    _note(axes, "mean: the update", clean + steps.mean(axis=0), (4, 0), ha="left")
    axes.plot(*clean, "o", color=INK, ms=9)
    axes.plot(*noisy, "o", color=ACCENT, ms=7)
    _note(axes, "W", clean, (-12, 9))
    _note(axes, "W + U", noisy, (-14, -14))
    axes.set_title("2. Take the gradient at W + U, and update W")
