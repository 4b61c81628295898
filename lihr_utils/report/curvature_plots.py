"""Figures of stored measurements. A frame has a row for each; an empty one reads "not run"."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from lihr_utils.report.axes import (
    accuracy_axes,
    draw_curves,
    key,
    log_scale,
    mark_not_run,
    mark_row_not_run,
    spread,
    step_axis,
)
from lihr_utils.runs.run import Run
from lihr_utils.study.correlation import Correlation, kendall
from lihr_utils.study.gathering import why_empty
from lihr_utils.study.grid import METHOD_LABELS
from lihr_utils.study.style import colour, panels, styled

# Paul Tol's "vibrant" scheme, for what is not a method.
BLUE, CYAN, ORANGE, GREY = "#0077BB", "#33BBEE", "#EE7733", "#AAAAAA"
DIRECTIONS = {
    "orbit": ("invariant: whole orbit (touches held-out)", BLUE),
    "train": ("invariant: training inputs", CYAN),
    "different": ("different label", ORANGE),
    "none": ("no mixing", GREY),
}
_QUANTITIES = {"trace": "Hessian trace", "loss": "perturbed loss"}


def _by_direction(axes: Axes, frame: pd.DataFrame, x: str, quantity: str) -> None:
    axes.set_ylabel(_QUANTITIES[quantity])
    if frame.empty:
        mark_not_run(axes, why_empty(frame))
        return
    for (direction, _), rows in frame.sort_values(x).groupby(["direction", "seed"]):
        errors = 2 * rows[f"{quantity}_stderr"]
        shade = DIRECTIONS[direction][1]
        axes.errorbar(rows[x], rows[quantity], errors, color=shade, marker=".", lw=1.2, capsize=1.5)
    # A trace can be negative, which a logarithmic axis would hide.
    if (frame[quantity] > 0).all():
        log_scale(axes, "y")
    else:
        axes.axhline(0, color=GREY, lw=0.8)
        axes.yaxis.set_major_formatter("{x:,g}")


def _direction_legend(figure: Figure, names: Sequence[str]) -> None:
    keys = [key(*DIRECTIONS[name]) for name in names]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))


@styled
def along_training(frame: pd.DataFrame, runs: Sequence[Run], title: str) -> Figure:
    """The trace and the perturbed loss at each checkpoint, ± 2 standard errors, and accuracy."""
    figure, (traces, losses, accuracy) = panels(3, height=3.6)
    _by_direction(traces, frame, "step", "trace")
    _by_direction(losses, frame, "step", "loss")
    draw_curves(accuracy, runs, "train_acc", linestyle="--", linewidth=1)
    draw_curves(accuracy, runs, "test_acc")
    accuracy_axes(accuracy, "", "accuracy")
    accuracy.legend(handles=[key("training", ls="--", lw=1), key("held-out")], loc="lower right")
    for axes in (traces, losses):
        step_axis(axes)
        axes.set_xlim(accuracy.get_xlim())
    figure.suptitle(title)
    _direction_legend(figure, list(DIRECTIONS))
    return figure


@styled
def along_alpha(frame: pd.DataFrame, title: str) -> Figure:
    figure, both = panels(2, height=3.6)
    for axes, quantity in zip(both, _QUANTITIES, strict=True):
        _by_direction(axes, frame, "alpha", quantity)
        axes.set(xlabel="α", xlim=(0, 1.03))
    figure.suptitle(title)
    _direction_legend(figure, list(DIRECTIONS)[:3])
    return figure


@styled
def by_model(rows: Mapping[str, pd.DataFrame], columns: Mapping[str, str], title: str) -> Figure:
    """A row for each kind of model, a dot for each seed, and a panel for each column."""
    figure, all_axes = panels(len(columns), height=1.3 + 0.27 * len(rows), across=4)
    for axes, (column, label) in zip(all_axes, columns.items(), strict=True):
        lows: list[float] = []
        for y, frame in enumerate(rows.values()):
            if frame.empty:
                mark_row_not_run(axes, y, why_empty(frame))
                continue
            errors = 2 * frame[f"{column}_stderr"] if f"{column}_stderr" in frame else None
            lows += list(frame[column] if errors is None else frame[column] - errors)
            heights = spread(y, len(frame))
            shade = colour(frame["method"].iloc[0])
            axes.errorbar(frame[column], heights, xerr=errors, fmt="o", ms=5, lw=1, color=shade)
        if lows and 0 < 10 * min(lows) < max(lows):
            log_scale(axes, "x", ticks=4)
        else:
            axes.axvline(0, color=GREY, lw=0.8)
        axes.set_yticks(range(len(rows)), list(rows) if axes is all_axes[0] else [""] * len(rows))
        axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="y")
    figure.suptitle(title)
    return figure


Density = tuple[ArrayLike, ArrayLike]
"""Nodes and their weights."""


@styled
def densities(pairs: Mapping[str, Sequence[tuple[str, Density]]]) -> Figure:
    """In each panel, a reference density as bars and an estimate of it as a line."""
    figure, all_axes = panels(len(pairs), height=3.2, across=2)
    for axes, (title, pair) in zip(all_axes, pairs.items(), strict=True):
        axes.set(title=title, xlabel="eigenvalue", ylabel="share of the eigenvalues")
        if not pair:
            mark_not_run(axes, "not measured")
            continue
        (reference_label, reference), (label, estimate) = pair
        bins: Any = np.histogram_bin_edges(np.concatenate([reference[0], estimate[0]]), 24)
        axes.hist(reference[0], bins, weights=reference[1], color="#CCCCCC")
        axes.hist(estimate[0], bins, weights=estimate[1], histtype="step", color=BLUE, lw=1.5)
        log_scale(axes, "y")
        # Room for the legend, where no share can be.
        low = axes.get_ylim()[0]
        axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= 1])
        axes.set_ylim(low, low**-0.2)
        axes.minorticks_off()
        axes.legend(handles=[Patch(color="#CCCCCC", label=reference_label), key(label, BLUE)])
    return figure


@styled
def error_against_cost(frame: pd.DataFrame) -> Figure:
    """Root-mean-square relative error over seeds; every seed's own error is a faint dot."""
    figure, all_axes = panels(frame["matrix"].nunique(), height=3.6)
    shades = dict(zip(frame["estimator"].unique(), (BLUE, ORANGE, "#009988"), strict=False))
    for axes, (title, rows) in zip(all_axes, frame.groupby("matrix", sort=False), strict=True):
        for shift, (name, own) in zip((0.95, 1, 1.05), rows.groupby("estimator"), strict=False):
            rms = own.groupby("products")["error"].agg(lambda error: np.sqrt((error**2).mean()))
            axes.plot(
                own["products"] * shift, own["error"].abs(), ".", color=shades[name], alpha=0.15
            )
            axes.plot(rms.index, rms, "o-", color=shades[name], ms=4)
        axes.set(title=title, xlabel="matrix-vector products", ylabel="relative error of the trace")
        axes.set_xscale("log")
        log_scale(axes, "y")
        axes.set_xticks(ticks := sorted(rows["products"].unique()), list(map(str, ticks)))
        axes.set_xticks([], minor=True)
    keys = [key(name, shade) for name, shade in shades.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure


@styled
def scatter_grid(frame: pd.DataFrame, xs: Mapping[str, str], y: str, y_label: str) -> Figure:
    """A dot for each model and a panel for each measure, titled with Kendall's τ."""
    across = 3 if len(xs) % 4 else 4
    figure, all_axes = panels(len(xs), height=2.5 if len(xs) > 4 else 3.2, across=across)
    methods = list(frame["method"].unique()) if "method" in frame else []
    for index, (axes, (column, label)) in enumerate(zip(all_axes, xs.items(), strict=True)):
        axes.set_xlabel(label, size=9)
        axes.set_ylabel("" if index % across else y_label)
        if frame.empty:
            mark_not_run(axes, why_empty(frame))
            continue
        shades = frame["method"].map(colour) if methods else BLUE
        axes.scatter(frame[column], frame[y], c=shades, s=16, alpha=0.8)
        axes.set_title(f"τ = {kendall(frame[column], frame[y])}", size=9)
        if frame[column].min() > 0 and frame[column].max() > 20 * frame[column].min():
            log_scale(axes, "x", ticks=4)
        else:
            axes.locator_params(axis="x", nbins=3)
        if y == "error":
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if methods:
        keys = [key(METHOD_LABELS.get(m, m), colour(m), marker="o", ls="") for m in methods]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure


@styled
def correlations(columns: Mapping[str, Mapping[str, Correlation]]) -> Figure:
    """τ and its interval for each measure, with a panel for each thing that it is set against."""
    names = list(next(iter(columns.values())))
    figure, all_axes = panels(len(columns), height=1.2 + 0.27 * len(names))
    for axes, (title, column) in zip(all_axes, columns.items(), strict=True):
        axes.axvline(0, color=GREY, lw=0.8)
        for y, each in enumerate(column.values()):
            axes.add_line(Line2D([each.low, each.high], [y, y], color=BLUE, lw=1.2))
            axes.plot(each.tau, y, "o", color=BLUE, ms=5)
        if all(np.isnan(each.tau) for each in column.values()):
            mark_not_run(axes, str(next(iter(column.values()))))
        axes.set_yticks(range(len(names)), names if axes is all_axes[0] else [""] * len(names))
        axes.set(title=title, xlim=(-1.05, 1.05), ylim=(len(names) - 0.4, -0.6))
        axes.set(xlabel="Kendall's τ, with its 95% interval", xticks=[-1, -0.5, 0, 0.5, 1])
    return figure
