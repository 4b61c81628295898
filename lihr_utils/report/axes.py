"""The pieces that figures share: axes, curves, legend keys and the mark for what is missing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import (
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
    StrMethodFormatter,
)

from lihr_utils.runs.run import Run
from lihr_utils.study.style import run_colour

TRAINING_LINE: dict[str, Any] = {"linestyle": (0, (4, 2)), "linewidth": 1.0}
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center", "color": "#777777", "zorder": 5}
_CENTRED["bbox"] = {"facecolor": "white", "edgecolor": "none", "pad": 1}


def mark_not_run(axes: Axes, text: str = "not run") -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, **_CENTRED)


def mark_row_not_run(axes: Axes, row: int, text: str = "not run") -> None:
    axes.text(0.5, row, text, transform=axes.get_yaxis_transform(), **_CENTRED)


def log_scale(axes: Axes, which: str, ticks: int = 7) -> None:
    """Make the "x" or "y" axis logarithmic, with plain numbers. Call it after drawing."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    if high < 4 * low:  # too short a span for it to matter, or to hold a round tick
        axes.set(**{f"{which}scale": "linear"})
        return
    decades = math.log10(high / low)
    subs = next((s for s in [(1, 2, 5), (1, 3)] if decades * len(s) <= ticks), (1,))
    axis.set_major_locator(LogLocator(subs=subs, numticks=ticks + 2))
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())


def step_axis(axes: Axes, label: str = "optimiser steps") -> None:
    axes.set_xlabel(label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def accuracy_axes(axes: Axes, title: str, label: str) -> None:
    axes.set(title=title, ylabel=label, ylim=(-0.02, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    step_axis(axes)
    if not axes.lines:
        mark_not_run(axes)
        axes.set_xticks([])


def draw_curves(axes: Axes, runs: Sequence[Run], column: str, **look: Any) -> None:
    for run in runs:
        if run.record:
            axes.plot(
                run.history["step"],
                run.history[column],
                color=run_colour(run.settings),
                alpha=1 if len(runs) == 1 else 0.75,
                **look,
            )


def key(label: str, color: str = "#444444", **look: Any) -> Line2D:
    return Line2D([], [], label=label, color=color, **look)


def spread(centre: float, count: int, reach: float = 0.25) -> list[float]:
    """Give each seed's dot a place of its own near `centre`, so that equal values all show."""
    return list(centre + np.linspace(-reach, reach, count + 2)[1:-1])
