"""Figures of runs. Every seed is drawn; nothing is smoothed or averaged away."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lihr_utils.report.axes import (
    TRAINING_LINE,
    accuracy_axes,
    draw_curves,
    key,
    log_scale,
    mark_row_not_run,
    spread,
    step_axis,
)
from lihr_utils.report.summaries import last_step, mean_steps
from lihr_utils.runs.run import Run
from lihr_utils.study.grid import Arm, Grid
from lihr_utils.study.style import colour, panels, run_colour, styled
from lihr_utils.tasks.task import Task


def _mark_grokking(axes: Axes, runs: Sequence[Run]) -> None:
    for run in runs:
        if run.steps_to_grok is not None:
            axes.axvline(run.steps_to_grok, color=colour(run.settings["method"]), lw=1, ls=":")


def _split_keys() -> list[Line2D]:
    return [key("training", **TRAINING_LINE), key("held-out"), key("first at 99%", lw=1, ls=":")]


@styled
def anatomy(grid: Grid, task: str, arm: Arm) -> Figure:
    """Accuracy, loss and weight norm of one arm."""
    figure, (accuracy, loss, norm) = panels(3, height=3.2)
    runs = grid.runs(task, arm)
    for axes, metric in ((accuracy, "acc"), (loss, "loss")):
        draw_curves(axes, runs, f"train_{metric}", **TRAINING_LINE)
        draw_curves(axes, runs, f"test_{metric}")
    draw_curves(norm, runs, "weight_norm")
    for axes in (accuracy, loss, norm):
        _mark_grokking(axes, runs)
        step_axis(axes)
    accuracy_axes(accuracy, "", "accuracy")
    loss.set_ylabel("cross-entropy")
    log_scale(loss, "y")
    norm.set(ylabel="norm of all weights", ylim=(0, None))
    figure.suptitle(f"{grid.label(task, arm)} on {grid.title(task)}")
    figure.legend(handles=_split_keys(), loc="outside lower center", ncols=3)
    return figure


@styled
def training_curves(grid: Grid, task: str, arms_by_title: Mapping[str, Sequence[Arm]]) -> Figure:
    """Training and held-out accuracy, with a panel for each group of arms."""
    figure, all_axes = panels(len(arms_by_title), height=3.8)
    keys = []
    for axes, (title, arms) in zip(all_axes, arms_by_title.items(), strict=True):
        for arm in arms:
            runs = grid.runs(task, arm)
            draw_curves(axes, runs, "train_acc", **TRAINING_LINE)
            draw_curves(axes, runs, "test_acc")
            _mark_grokking(axes, runs)
            keys.append(key(grid.label(task, arm), colour(arm.method)))
        accuracy_axes(axes, title, "accuracy")
    longest = max(axes.get_xlim()[1] for axes in all_axes)
    for axes in all_axes:
        axes.set_xlim(0, longest)
    figure.suptitle(grid.title(task))
    figure.legend(handles=keys + _split_keys(), loc="outside lower center", ncols=6)
    return figure


@styled
def held_out_curves(grid: Grid, task: str | Task) -> Figure:
    """Held-out accuracy of the grid's arms in one panel."""
    figure, (axes,) = panels(1, height=3.8)
    keys = _held_out(axes, grid, task)
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _held_out(axes: Axes, grid: Grid, task: str | Task) -> list[Line2D]:
    keys = []
    for arm in grid.arms:
        runs = grid.runs(task, arm)
        shade = run_colour(runs[0].settings)
        line = "--" if runs[0].settings.get("partners") == "orbit" else "-"
        draw_curves(axes, runs, "test_acc", linestyle=line)
        missing = "" if any(run.record for run in runs) else " (not run)"
        keys.append(key(grid.label(task, arm) + missing, shade, linestyle=line))
    accuracy_axes(axes, grid.title(task), "held-out accuracy")
    return keys


@styled
def steps_to_grok(grid: Grid) -> Figure:
    """A row for each arm and a dot for each seed, with a panel for each task."""
    figure, all_axes = panels(len(grid.tasks), height=1.3 + 0.27 * len(grid.arms), across=2)
    for axes, task in zip(all_axes, grid.tasks, strict=True):
        _dot_rows(axes, grid, task)
    figure.legend(handles=_dot_keys(grid), loc="outside lower right", ncols=4)
    return figure


@styled
def curves_and_steps(grid: Grid) -> Figure:
    """One task's held-out curves, beside the steps to grok, whose labels name the colours."""
    (task,) = grid.tasks
    figure = Figure((10, 3.3), layout="constrained")
    curves, dots = figure.subplots(1, 2, width_ratios=[3, 2])
    _held_out(curves, grid, task)
    _dot_rows(dots, grid, task)
    dots.set_title("a dot for each seed")
    return figure


def _dot_rows(axes: Axes, grid: Grid, task: str) -> None:
    for row, arm in enumerate(grid.arms):
        if arm in grid.arms_on(task):
            _dot_row(axes, row, grid.runs(task, arm))
        else:
            mark_row_not_run(axes, row, "not in the paper")
    axes.set_yticks(range(len(grid.arms)), [grid.label(task, arm) for arm in grid.arms])
    axes.set(title=grid.title(task), ylim=(len(grid.arms) - 0.4, -0.6))
    axes.grid(axis="y")
    axes.update_datalim([(0, 0)])
    axes.autoscale(axis="x")
    step_axis(axes, "steps to 99% held-out accuracy")
    if not axes.lines:
        axes.set_xticks([])


def _dot_keys(grid: Grid) -> list[Line2D]:
    return [
        key("one seed", marker="o", ls="", ms=5),
        *([key("mean", marker="|", ls="", ms=12)] if len(grid.seeds) > 1 else []),
        key("not there by this step", marker=">", ls="", mfc="white"),
        key("diverged", marker="x", ls=""),
    ]


def _dot_row(axes: Axes, row: int, runs: Sequence[Run]) -> None:
    shade = run_colour(runs[0].settings)
    for run, y in zip(runs, spread(row, len(runs)), strict=True):
        if run.steps_to_grok is not None:
            axes.plot(run.steps_to_grok, y, "o", color=shade, ms=5.5, alpha=0.85)
        elif run.record:
            marker = "x" if run.status == "diverged" else ">"
            axes.plot(last_step(run), y, marker, color=shade, mfc="white")
    if len(runs) > 1 and (mean := mean_steps(runs)) is not None:
        axes.plot(mean, row, "|", color=shade, ms=14)
    if not any(run.record for run in runs):
        mark_row_not_run(axes, row)
