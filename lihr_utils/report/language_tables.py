"""The tables of notebooks 05, 06 and 10, and the arms that they compare."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lihr_utils.methods import METHODS
from lihr_utils.profiles import Profile
from lihr_utils.runs.run import Run
from lihr_utils.study.accuracies import accuracy_cell, best_trivial, of_trivial_predictors, percent
from lihr_utils.study.grid import METHOD_LABELS, Arm, Grid
from lihr_utils.study.paper import NO_VALUE, paper_cell
from lihr_utils.tasks.catalogue import LANGUAGE_TASKS, task_title
from lihr_utils.tasks.text import TEXT_OPERATIONS

_PARTS = {"test": "Held-out", "no_twin": "No twin", "all": "All inputs", "train": "Training"}
_OOD_PARTS = {"test": "Held-out", "ood": "Out of domain", "ood_unshown": "Of held-out pairs"}
_TUNED = {"lr": "Learning rate", "weight_decay": "Weight decay", "alpha": "α", "sigma": "σ"}
_IN_TABLE_6 = ("weight_decay", "sam", "nso", "data_aug", "lihr_rand")


def has_partners(method: str) -> bool:
    return "partners" in METHODS[method].defaults


def accuracy_arms(profile: Profile, dropout_on: Sequence[str]) -> list[Arm]:
    """The profile's methods where they apply, with `orbit` beside `train` on arithmetic."""
    arms = []
    for method in profile.text_methods:
        tasks = dropout_on if method == "dropout" else LANGUAGE_TASKS
        arms.append(Arm(method, None, [t for t in tasks if method in profile.methods_on(t)]))
        if has_partners(method):
            label = f"{METHOD_LABELS[method]}, orbit"
            arms.append(Arm(method, label, list(TEXT_OPERATIONS), partners="orbit"))
    return arms


def ood_arms(profile: Profile, **changes: Any) -> list[Arm]:
    """Table 6's methods and data augmentation, also on the whole orbit and the lifted group."""
    arms = []
    methods = [method for method in _IN_TABLE_6 if method in profile.text_methods]
    for method in methods or profile.text_methods:
        name = METHOD_LABELS[method]
        variants: dict[str, dict[str, str]] = {name: {}}
        if has_partners(method):
            variants[f"{name}, orbit"] = {"partners": "orbit"}
            variants[f"{name}, lifted"] = {"group": "lifted"}
        arms += [Arm(method, label, None, **own, **changes) for label, own in variants.items()]
    return arms


def setup_table(grid: Grid) -> pd.DataFrame:
    rows = []
    for task in grid.tasks:
        config = grid.configs(task, Arm("lihr_rand"))[0]
        data, settings = config.build_task(), config.settings
        rows.append(
            {
                "Task": grid.title(task),
                "Model": model_text(settings),
                "Training inputs": f"{len(data.train_inputs):,}",
                "Held-out": f"{len(data.test_inputs):,}",
                "Batch": f"{config.batch_size:,}",
                **{label: f"{settings[name]:g}" for name, label in _TUNED.items()},
                "Steps": f"{config.max_steps:,}",
            }
        )
    return pd.DataFrame(rows)


def model_text(settings: dict[str, Any]) -> str:
    model = settings["model"]
    text = model if isinstance(model, str) else model["model_type"]
    text += (
        f", {settings['layers']} layers of width {settings['width']}" if "width" in settings else ""
    )
    return text + (f", LoRA rank {settings['lora_rank']}" if "lora_rank" in settings else "")


def budget_text(grid: Grid) -> str:
    """Say at which step each task is read."""
    by_step: dict[str, list[str]] = {}
    for task in grid.tasks:
        config = grid.configs(task, Arm("weight_decay"))[0]
        step = f"step {config.max_steps:,}" + ("" if config.fixed_budget else " or on grokking")
        by_step.setdefault(step, []).append(task_title(task))
    return "Read at " + "; ".join(f"{step} for {', '.join(own)}" for step, own in by_step.items())


def accuracy_table(grid: Grid, number: int) -> pd.DataFrame:
    """The trivial predictors and then each arm, beside the paper's Table 2 or 5."""
    rows = []
    for task in grid.tasks:
        arms, title = grid.arms_on(task), {"Task": task_title(task)}
        for name, scores in of_trivial_predictors(grid.splits(task)).items():
            cells = {label: percent([s[part] for s in scores]) for part, label in _PARTS.items()}
            rows.append(title | {"Method": f"({name})"} | cells | {"Paper": NO_VALUE})
        for arm in arms:
            runs = grid.runs(task, arm)
            cells = {label: accuracy_cell(runs, part) for part, label in _PARTS.items()}
            paper = paper_cell(number, task, arm.method)
            rows.append(title | {"Method": grid.label(task, arm)} | cells | {"Paper": paper})
    return pd.DataFrame(rows)


def ood_table(grid: Grid) -> pd.DataFrame:
    """Beside the paper's Table 6, whose text describes the literal group alone."""
    return pd.DataFrame(
        {"Task": task_title(task), "Method": grid.label(task, arm)}
        | {label: accuracy_cell(grid.runs(task, arm), part) for part, label in _OOD_PARTS.items()}
        | {"Paper": NO_VALUE if "group" in arm.changes else paper_cell(6, task, arm.method)}
        for task, arm in grid.cells()
    )


def finding(grid: Grid, task: str, arms: Sequence[Arm]) -> str:
    scores = [f"{arm.label}: {accuracy_cell(grid.runs(task, arm), 'test')}" for arm in arms]
    scores.append(f"the best trivial predictor: {percent([best_trivial(grid.splits(task))])}")
    return f"{grid.title(task)}, held out, in percent. {'; '.join(scores)}."


def history_table(run: Run) -> pd.DataFrame:
    rows = [
        {
            "Step": f"{row.step:,}",
            "Training loss": f"{row.train_loss:.2f}",
            "Training accuracy": f"{row.train_acc:.0%}",
            "Held-out loss": f"{row.test_loss:.2f}",
            "Held-out accuracy": f"{row.test_acc:.0%}",
        }
        for row in run.history.itertuples()
    ]
    return pd.DataFrame(rows or [{"Step": run.status}])
