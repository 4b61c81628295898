"""The figures of notebooks 05 and 06."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from lihr_utils.report.axes import (
    TRAINING_LINE,
    accuracy_axes,
    draw_curves,
    key,
    mark_not_run,
    mark_row_not_run,
    spread,
)
from lihr_utils.study.accuracies import accuracy_map, best_trivial, of_run
from lihr_utils.study.grid import Arm, Grid
from lihr_utils.study.paper import paper_mean
from lihr_utils.study.style import PARTNER_LINES, colour, panels, styled

_TRIVIAL: dict[str, Any] = {"color": "#AAAAAA", "linewidth": 3, "alpha": 0.6}
_PAPER: dict[str, Any] = {"marker": "D", "mfc": "white", "ms": 5, "ls": ""}


def _marked(arm: Arm) -> str:
    return arm.label + " (leaks)" * (arm.changes.get("partners") == "orbit")


@styled
def curves(grid: Grid, tasks: Sequence[str], arms: Sequence[Arm], training: bool = False) -> Figure:
    """Held-out accuracy over whole runs, above the best trivial predictor; a panel a task."""
    figure, all_axes = panels(len(tasks), height=3.6 if len(tasks) <= 3 else 2.8)
    keys = {}
    for axes, task in zip(all_axes, tasks, strict=True):
        for arm in (arm for arm in arms if arm in grid.arms_on(task)):
            runs, partners = grid.runs(task, arm), arm.changes.get("partners", "train")
            draw_curves(axes, runs, "test_acc", linestyle=PARTNER_LINES[partners])
            if training:
                draw_curves(axes, runs, "train_acc", **TRAINING_LINE)
            label = _marked(arm)
            keys[label] = key(label, colour(arm.method), linestyle=PARTNER_LINES[partners])
        accuracy_axes(axes, grid.title(task), "accuracy" if training else "held-out accuracy")
        axes.axhline(best_trivial(grid.splits(task)), zorder=1, **_TRIVIAL)
    others = [key("training", **TRAINING_LINE), key("held-out")] if training else []
    handles = [*keys.values(), *others, key("best trivial predictor", **_TRIVIAL)]
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


@styled
def final_accuracy(grid: Grid, tasks: Sequence[str], table: int) -> Figure:
    """A bar for each arm's held-out accuracy, a dot for each seed, and the paper's value."""
    rows = max(len(grid.arms_on(task)) for task in tasks)
    figure, all_axes = panels(len(tasks), height=1.6 + 0.27 * rows)
    for axes, task in zip(all_axes, tasks, strict=True):
        arms = grid.arms_on(task)
        for row, arm in enumerate(arms):
            runs = grid.runs(task, arm)
            if shares := [found["test"] for run in runs if (found := of_run(run))]:
                leaks = arm.changes.get("partners") == "orbit"
                look: dict[str, Any] = {
                    "color": colour(arm.method),
                    "alpha": 0.45,
                    "hatch": "///" * leaks,
                }
                axes.barh(row, fmean(shares), 0.7, **look)
                heights = spread(row, len(shares), 0.3)
                axes.plot(shares, heights, "o", color=colour(arm.method), ms=4)
            else:
                mark_row_not_run(axes, row, runs[0].status)
            if (paper := paper_mean(table, task, arm.method)) is not None:
                axes.plot(paper / 100, row, color="#444444", **_PAPER)
        axes.axvline(best_trivial(grid.splits(task)), **_TRIVIAL)
        # The first panel's labels serve all, and each task leaks another share.
        names = [grid.label(task, arm) if len(tasks) == 1 else _marked(arm) for arm in arms]
        labels = names if axes is all_axes[0] else [""] * len(arms)
        axes.set_yticks(range(len(arms)), labels)
        axes.set(title=grid.title(task), xlabel="held-out accuracy", xlim=(0, 1.03))
        axes.set_ylim(len(arms) - 0.4, -0.6)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    handles = [
        Patch(color="#BBBBBB", label="mean"),
        key("one seed", marker="o", ls="", ms=4),
        key("the paper, on Llama-3.2-1B (all pairs, we infer)", **_PAPER),
        key("best trivial predictor", **_TRIVIAL),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=min(4, 2 * len(tasks)))
    return figure


@styled
def accuracy_maps(grid: Grid, task: str) -> Figure:
    """Where each arm is right over [0, 2p)². Training pairs all lie in the lower left quarter."""
    arms = grid.arms_on(task)
    figure, all_axes = panels(len(arms), height=2.7, across=4 if len(arms) == 4 else 3)
    colours = mpl.colormaps["cividis"].with_extremes(bad="white")
    for axes, arm in zip(all_axes, arms, strict=True):
        runs = grid.runs(task, arm)
        p = runs[0].settings["p"]
        if (shares := accuracy_map(runs)) is None:
            mark_not_run(axes, runs[0].status)
        else:
            axes.imshow(shares.T, colours, vmin=0, vmax=1, origin="lower", interpolation="nearest")
        for line in (axes.axhline, axes.axvline):
            line(p - 0.5, color="#CC3311", lw=0.8)
        limits, ticks = (-0.5, 2 * p - 0.5), [0, p, 2 * p - 1]
        axes.set(xlim=limits, ylim=limits, xticks=ticks, yticks=ticks, aspect=1)
        axes.set(xlabel="a", ylabel="b")
        axes.set_title(grid.label(task, arm), size=9)
    scale = mpl.cm.ScalarMappable(mpl.colors.Normalize(0, 1), colours)
    label = "seeds that are right"
    figure.colorbar(scale, ax=all_axes, label=label, format=PercentFormatter(1), shrink=0.7)
    figure.suptitle(grid.title(task))
    return figure
