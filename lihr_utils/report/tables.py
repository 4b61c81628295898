"""The notebooks' tables, as frames of text. `runs_table` has the numbers behind them."""

from collections.abc import Mapping, Sequence

import pandas as pd

from lihr_utils.report.summaries import (
    cost_cell,
    held_cell,
    last_accuracy_cell,
    passes,
    ratio_cell,
    steps_cell,
)
from lihr_utils.runs.curve import PASSES, TIMES
from lihr_utils.runs.run import Run
from lihr_utils.study.grid import Arm, Grid, hardware
from lihr_utils.study.paper import NO_VALUE, paper_cell
from lihr_utils.tasks.audit import leakage
from lihr_utils.tasks.catalogue import task_title
from lihr_utils.tasks.partners import PARTNER_RULES
from lihr_utils.tasks.task import Task


def steps_table(grid: Grid) -> pd.DataFrame:
    """Steps to grok beside the paper's Table 4, with the other thresholds and the cost."""
    rows = []
    for task, arm in grid.cells():
        runs = grid.runs(task, arm)
        rows.append(
            {
                "Task": task_title(task),
                "Method": grid.label(task, arm),
                "Steps to 99%": steps_cell(runs),
                "Paper": NO_VALUE if arm.changes else paper_cell(4, task, arm.method),
                "To 95%": steps_cell(runs, 0.95),
                "To 100%": steps_cell(runs, 1.0),
                "Ends at": last_accuracy_cell(runs),
                "Held": held_cell(runs),
                "Passes": cost_cell(runs, passes),
                "CPU s": cost_cell(runs, lambda cost: cost["cpu_seconds"]),
                "Timed on": hardware([run for run in runs if run.record]) or NO_VALUE,
            }
        )
    frame = pd.DataFrame(rows)
    # Seconds from different machines do not compare. One machine is named in the caption.
    mixed = len(set(frame["Timed on"]) - {NO_VALUE}) > 1
    return frame if mixed else frame.drop(columns="Timed on")


def ratio_table(grid: Grid, base: Arm) -> pd.DataFrame:
    """Steps in units of the base's, beside the paper's Table 1."""
    return pd.DataFrame(
        {
            "Task": task_title(task),
            "Method": grid.label(task, arm),
            "Ours": ratio_cell(grid.runs(task, arm), grid.runs(task, base)),
            "Paper": paper_cell(1, task, arm.method),
        }
        for task, arm in grid.cells()
    )


def alpha_table(grid: Grid) -> pd.DataFrame:
    """Steps by α beside the paper's Table 7, whose α = 1 is plain augmentation without noise."""
    rows = []
    for task, arm in grid.cells():
        runs = grid.runs(task, arm)
        alpha, sigma = runs[0].settings["alpha"], runs[0].settings["sigma"]
        in_paper = (alpha < 1) == (sigma > 0)
        rows.append(
            {
                "Task": task_title(task),
                "α": f"{alpha:g}",
                "σ": f"{sigma:g}",
                "Steps to 99%": steps_cell(runs),
                "Paper": paper_cell(7, task, "lihr_rand", alpha) if in_paper else NO_VALUE,
                "Ends at": last_accuracy_cell(runs),
            }
        )
    return pd.DataFrame(rows)


def ablation_table(grid: Grid, arms: Mapping[tuple[str, str], Arm]) -> pd.DataFrame:
    """Steps with partners down the side and noise along the top; `arms` is keyed by both."""
    (task,) = grid.tasks
    rows: dict[str, dict[str, str]] = {}
    for (noise, partner), arm in arms.items():
        leak = grid.label(task, arm).removeprefix(arm.label)
        row = rows.setdefault(partner, {"Partner": partner + leak})
        row[noise.capitalize()] = steps_cell(grid.runs(task, arm))
    return pd.DataFrame(rows.values())


def leakage_table(tasks: Sequence[Task], draws: int) -> pd.DataFrame:
    reports = ((t, rule, leakage(t, rule, draws)) for t in tasks for rule in PARTNER_RULES)
    return pd.DataFrame(
        {
            "Task": task_title(task.name),
            "Partners": rule,
            "Are held out": f"{report.held_out:.1%}",
            "Held-out inputs reached": f"{report.held_out_reached:.1%}",
            "Keep the label": f"{report.same_label:.1%}",
            "Are x itself": f"{report.unchanged:.1%}",
        }
        for task, rule, report in reports
    )


def runs_table(runs: Sequence[Run]) -> pd.DataFrame:
    """One row of plain numbers for each run."""
    settings = ["task", "p", "model", "method", "alpha", "sigma", "partners", "optimizer", "lr"]
    settings += ["weight_decay", "init_std", "train_fraction", "seed", "max_steps"]
    outcome = ["steps", "steps_to_95", "steps_to_99", "steps_to_100", "held"]
    return pd.DataFrame(
        [
            {"run": run.id, "status": run.status}
            | {name: run.settings.get(name) for name in settings}
            | {name: run.record.get("outcome", {}).get(name) for name in outcome}
            | {f"{name}_to_99": (run.cost_to_grok or {}).get(name) for name in PASSES + TIMES}
            | {"hardware": run.record.get("machine", {}).get("hardware")}
            for run in {run.id: run for run in runs}.values()
        ],
        dtype=object,
    )
