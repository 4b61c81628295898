"""The tables and figures of notebook 09."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lihr_utils.report.axes import key, log_scale, mark_not_run, mark_row_not_run, spread
from lihr_utils.report.leaderboard import Entry, Leaderboard
from lihr_utils.report.summaries import (
    NOT_RUN,
    cost_cell,
    each_seed,
    held_cell,
    last_step,
    passes,
    steps_cell,
)
from lihr_utils.runs.run import Run
from lihr_utils.study.grid import Arm, Grid
from lihr_utils.study.intervals import saving_cell, steps_bounds
from lihr_utils.study.paper import NO_VALUE
from lihr_utils.study.style import colour, panels, styled

Sweeps = Mapping[str, Mapping[float, Sequence[Arm]]]
"""By setting and value: weight decay's arm, and LIHR's."""

_NAMES = {"lr": "lr", "weight_decay": "decay", "sigma": "σ"}
_SWEPT = {"init_std": "embeddings' deviation", "lr": "learning rate"}
_SWEPT["train_fraction"] = "training fraction"
_COSTS = {"Passes": passes, "CPU s": lambda cost: cost["cpu_seconds"]}


def settings_text(settings: Mapping[str, float] | None) -> str:
    return ", ".join(f"{_NAMES[k]} {v:g}" for k, v in settings.items()) if settings else NOT_RUN


def search_table(board: Leaderboard) -> pd.DataFrame:
    def between(entry: Entry, name: str) -> str:
        tried = [candidate[name] for candidate in entry.candidates if name in candidate]
        return f"{min(tried):g} to {max(tried):g}" if tried else NO_VALUE

    rows = []
    for entry in board.entries:
        trials, best = board.trials(entry), board.chosen(entry)
        reached = sum(run.steps_to_grok is not None for run in trials)
        rows.append(
            {
                "Entry": entry.label,
                "Rates": between(entry, "lr"),
                "Decays": between(entry, "weight_decay"),
                "σ": between(entry, "sigma"),
                "Trials at 99%": f"{reached} of {len(trials)}" if best else NOT_RUN,
                "Chosen": settings_text(best),
                "Its steps": steps_cell([trials[entry.candidates.index(best)]])
                if best
                else NOT_RUN,
            }
        )
    return pd.DataFrame(rows)


def search_cautions(board: Leaderboard) -> list[str]:
    """Name the entries that a wider search might serve better."""
    cautions = []
    for entry in board.entries:
        rates = [candidate["lr"] for candidate in entry.candidates]
        if (best := board.chosen(entry)) is None:
            cautions.append(f"{entry.label}: {NOT_RUN}.")
        elif all(run.steps_to_grok is None for run in board.trials(entry)):
            cautions.append(f"{entry.label}: no trial reached 99%, so its choice is a weak one.")
        elif best["lr"] in (min(rates), max(rates)):
            cautions.append(
                f"{entry.label}: its rate is at an end of the range; a better one may lie beyond."
            )
    return cautions or ["Every entry reached 99%, at a rate inside its range."]


def race_table(board: Leaderboard) -> pd.DataFrame:
    """The entries in order of steps. A cost has its own rank in brackets."""
    ranking = board.ranking()
    runs = {entry.label: board.runs(entry) for entry in ranking}
    rows = [
        {"Rank": str(rank), "Entry": label, "Steps to 99%": steps_cell(own)}
        for rank, (label, own) in enumerate(runs.items(), start=1)
    ]
    for column, cost in _COSTS.items():
        means = {
            label: fmean(cost(each) for each in costs if each)
            for label, own in runs.items()
            if all(costs := [run.cost_to_grok for run in own])
        }
        for row, (label, own) in zip(rows, runs.items(), strict=True):
            rank = 1 + sum(mean < means[label] for mean in means.values()) if label in means else 0
            row[column] = cost_cell(own, cost, digits=int(column == "CPU s")) + f" ({rank})" * bool(
                rank
            )
    for row, own in zip(rows, runs.values(), strict=True):
        row["Held"] = held_cell(own)
    rows += [{"Rank": NO_VALUE, "Entry": e.label} for e in board.entries if e not in ranking]
    columns = ["Rank", "Entry", "Steps to 99%", *_COSTS, "Held"]
    return pd.DataFrame(rows, columns=columns, dtype=object).fillna(NOT_RUN)


def pairs(board: Leaderboard) -> list[tuple[Entry, Entry]]:
    return list(zip(board.entries[::2], board.entries[1::2], strict=True))


def _dots(axes: Axes, places: Sequence[float], runs: Sequence[Run], across: bool) -> None:
    """Mark each run's steps to 99%, or with an open arrow the step by which it was not there."""
    for place, run in zip(places, runs, strict=True):
        if run.record:
            shade, there = colour(run.settings["method"]), run.steps_to_grok is not None
            point = run.steps_to_grok if there else last_step(run), place
            marker = "o" if there else "x" if run.status == "diverged" else ">" if across else "^"
            face = shade if there else "white"
            axes.plot(*(point if across else point[::-1]), marker, color=shade, mfc=face, ms=5)


def _legend(figure: Figure, alone: str, with_lihr: str, arrow: str) -> None:
    keys = [
        key(alone, colour("weight_decay"), marker="o", ls="", ms=5),
        key(with_lihr, colour("lihr_rand"), marker="o", ls="", ms=5),
        key("not there by this step", marker=arrow, ls="", mfc="white"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)


@styled
def search_plot(board: Leaderboard) -> Figure:
    """Every trial, with a panel for each contestant."""
    figure, all_axes = panels(len(pairs(board)), height=2.9)
    for axes, pair in zip(all_axes, pairs(board), strict=True):
        for entry, shift in zip(pair, (0.97, 1.03), strict=True):
            rates = [candidate["lr"] * shift for candidate in entry.candidates]
            _dots(axes, rates, board.trials(entry), across=False)
        axes.set(title=pair[0].label, xlabel="learning rate", ylabel="steps to 99% on validation")
        axes.set(xlim=pair[0].contestant.rates, ylim=(0, 1.08 * board.sizes.search_steps))
        log_scale(axes, "x", ticks=5)
        if not axes.lines:
            mark_not_run(axes)
    _legend(figure, "a trial alone", "a trial with LIHR", "^")
    return figure


@styled
def race_plot(board: Leaderboard) -> Figure:
    """A row for each entry, the best on top, and a dot for each seed."""
    ranking = board.ranking()
    entries = ranking + [entry for entry in board.entries if entry not in ranking]
    figure, (axes,) = panels(1, height=1.5 + 0.27 * len(entries))
    for row, entry in enumerate(entries):
        if runs := board.runs(entry):
            _dots(axes, spread(row, len(runs)), runs, across=True)
        else:
            mark_row_not_run(axes, row)
    axes.set_yticks(range(len(entries)), [entry.label for entry in entries])
    axes.set(title=board.race().title(board.task), xlabel="steps to 99% held-out accuracy")
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.grid(axis="y")
    if ranking:
        log_scale(axes, "x")
    if axes.get_xscale() == "linear":
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    _legend(figure, "one seed, alone", "one seed, with LIHR", ">")
    return figure


def sweep_table(grid: Grid, sweeps: Sweeps) -> pd.DataFrame:
    (task,) = grid.tasks
    return pd.DataFrame(
        {
            "Setting": _SWEPT[name].capitalize(),
            "Value": f"{value:g}",
            "Weight decay": steps_cell(grid.runs(task, plain)),
            "LIHR-RAND": steps_cell(grid.runs(task, lihr)),
            "Steps saved": saving_cell(grid.runs(task, lihr), grid.runs(task, plain)),
        }
        for name, by_value in sweeps.items()
        for value, (plain, lihr) in by_value.items()
    )


@styled
def sweep_plot(grid: Grid, sweeps: Sweeps) -> Figure:
    """On a log scale, the distance between the colours is LIHR's gain."""
    (task,) = grid.tasks
    figure, all_axes = panels(len(sweeps), height=3.6)
    for axes, (name, by_value) in zip(all_axes, sweeps.items(), strict=True):
        axes.sharey(all_axes[0])
        for column, arms in enumerate(by_value.values()):
            for arm, shift in zip(arms, (-0.18, 0.18), strict=True):
                runs = grid.runs(task, arm)
                _dots(axes, spread(column + shift, len(runs), 0.18), runs, across=False)
                if not any(run.record for run in runs):
                    look: dict[str, Any] = {"rotation": 90, "ha": "center", "va": "center"}
                    look |= {"color": colour(arm.method), "transform": axes.get_xaxis_transform()}
                    axes.text(column + shift, 0.5, NOT_RUN, **look)
        axes.set_xticks(range(len(by_value)), [f"{value:g}" for value in by_value])
        axes.set(xlabel=_SWEPT[name], xlim=(-0.5, len(by_value) - 0.5))
        axes.grid(axis="y")
    all_axes[0].set_ylabel("steps to 99% held-out accuracy")
    if any(axes.lines for axes in all_axes):
        log_scale(all_axes[0], "y")
    figure.suptitle(grid.title(task))
    _legend(figure, "weight decay, one seed", "LIHR-RAND, one seed", "^")
    return figure


def median_steps(runs: Sequence[Run], accuracy: float) -> str:
    """A median is known as long as most seeds got there."""
    if not all(run.record for run in runs):
        return NOT_RUN
    least, most = map(median, zip(*(steps_bounds(run, accuracy) for run in runs), strict=True))
    return f"{'> ' * (least < most)}{least:,.0f}"


def confirmation_table(grid: Grid) -> pd.DataFrame:
    rows = []
    for task, arm in grid.cells():
        runs = grid.runs(task, arm)
        rows.append(
            {
                "Task": grid.title(task, arm),
                "Entry": arm.label,
                "Median to 95%": median_steps(runs, 0.95),
                "Median to 99%": median_steps(runs, 0.99),
                "Each seed to 99%": each_seed([steps_cell([run]) for run in runs]),
                "Held": held_cell(runs),
            }
        )
    return pd.DataFrame(rows or [{"Entry": NOT_RUN}])


def recipe_findings(board: Leaderboard) -> list[str]:
    """Say what the recipe is, how it was confirmed, and what LIHR adds there."""
    recipe, grid = board.recipe(), board.confirmation()
    if recipe is None:
        return ["There is no recipe: some of the leaderboard is not run."]
    findings = [
        f"The fastest of {len(board.entries)} equally tuned entries is {recipe.label} "
        f"({settings_text(board.chosen(recipe))}): {steps_cell(board.runs(recipe))} steps to 99% "
        f"on {board.race().title(board.task)}."
    ]
    own, other = grid.arms[1::-1] if recipe.with_lihr else grid.arms[:2]
    for task in grid.tasks:
        findings.append(
            f"On {grid.title(task, own)}, it {_pace(grid.runs(task, own))} "
            f"{'Without' if recipe.with_lihr else 'With'} LIHR, it {_pace(grid.runs(task, other))}"
        )
    return findings + [
        f"{arm.label}, on {grid.title(task, arm)}, {_pace(grid.runs(task, arm))}"
        for task, arm in grid.cells()
        if arm not in (own, other)
    ]


def _pace(runs: Sequence[Run]) -> str:
    """A fast start is worth less if accuracy then falls, so say that too."""
    if not all(run.record for run in runs):
        return f"is {NOT_RUN}."
    held = sum(bool(run.record["outcome"]["held"]) for run in runs)
    curves = [(run.history, run.steps_to_grok) for run in runs if run.steps_to_grok is not None]
    lows = [curve["test_acc"][curve["step"] >= step].min() for curve, step in curves]
    watched = max((curve["step"].max() - step for curve, step in curves), default=0)
    window = f" for the next {watched:,} steps" if watched else ""
    fall = f", and the worst falls to {min(lows):.0%}" if held < len(lows) else ""
    return (
        f"takes a median of {median_steps(runs, 0.95)} steps to 95% and "
        f"{median_steps(runs, 0.99)} to 99%; {held} of {len(runs)} seeds stay there{window}{fall}."
    )
