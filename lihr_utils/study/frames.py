"""Runs as tidy DataFrames. A run that is missing, censored or diverged is a row with a status."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import pandas as pd

from lihr_utils.runs.config import RunConfig
from lihr_utils.runs.curve import GROKKED, METRICS, PASSES, own_columns
from lihr_utils.runs.run import Run
from lihr_utils.study.arms import default_label
from lihr_utils.tasks.audit import leaked_share
from lihr_utils.tasks.catalogue import task_title
from lihr_utils.tasks.orbits import has_found_group
from lihr_utils.tasks.task import Task

Runs: TypeAlias = pd.DataFrame | Iterable[Run]
"""A frame from `Study.runs` or `to_frame`, or the runs themselves."""

NOT_RUN = "not run"
FINISHED = ("grokked", "censored")
"""The statuses of runs that have weights and accuracies at their last step."""

NAMES = ["id", "profile", "task", "task_title", "arm", "method", "seed", "status"]
_OUTCOME = ["steps", "steps_to_95", "steps_to_99", "steps_to_100", "held"]
_RESULTS = [*_OUTCOME, "steps_to_fit", *METRICS, "best_train_acc", "best_test_acc"]
_RESULTS += ["passes_to_99", "seconds_to_99", "leak"]
_DEFAULTS = {name: field.default for name, field in RunConfig.model_fields.items()}
_SETTINGS = [name for name in _DEFAULTS if name not in NAMES]


def to_frame(runs: Runs) -> pd.DataFrame:
    """Return a row for each run: its id, status, steps to each accuracy, and every setting.

    What a run never reached is NaN. `arm` names the method, and the settings in which its runs
    differ. The column `run` holds the `Run` itself. A frame is returned as it is.
    """
    if isinstance(runs, pd.DataFrame):
        if "run" not in runs:
            raise ValueError("runs: this frame has no column 'run'. Pass one from to_frame.")
        return runs
    listed: list[Any] = list(runs) if isinstance(runs, Iterable) else [runs]
    for run in listed:
        if not isinstance(run, Run):
            raise ValueError(f"runs holds {run!r:.60}: must be a list of Run, or their frame.")
    return labelled_frame(listed, _labels(listed))


def _labels(runs: Sequence[Run]) -> list[str]:
    settings = _with_namesakes_apart(runs)
    values: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for own in settings:
        for name in _SETTINGS:
            values[own["task"], own["method"], name].add(str(own.get(name, _DEFAULTS[name])))

    def label(own: Mapping[str, Any]) -> str:
        varied = [name for name in _SETTINGS if len(values[own["task"], own["method"], name]) > 1]
        changes = {name: own[name] for name in varied if name in own and name != "split_seed"}
        return default_label(own["method"], changes)

    return [label(own) for own in settings]


def _with_namesakes_apart(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Two functions of one name, such as two versions of it, must not pass for one arm."""
    settings = [dict(run.settings) for run in runs]
    for field in ("model", "method", "optimizer"):
        coded = [own for own in settings if f"{field}_code" in own]
        versions = Counter(name for name, _ in {(o[field], o[f"{field}_code"]) for o in coded})
        for own in (own for own in coded if versions[own[field]] > 1):
            own[field] += f" ({own[f'{field}_code'][:6]})"
    return settings


def labelled_frame(
    runs: Sequence[Run], labels: Sequence[str], profile: str | None = None
) -> pd.DataFrame:
    rows = [
        {"id": run.id, "profile": profile, "arm": label, "status": run.status, "run": run}
        | {"task_title": task_title(run.settings["task"]), "leak": _leak(run)}
        | run.settings
        | _results(run)
        for run, label in zip(runs, labels, strict=True)
    ]
    frame = pd.DataFrame(rows, columns=[*NAMES, *_RESULTS, "hardware", *_SETTINGS, "run"])
    return frame.astype(dict.fromkeys(_RESULTS, float))


def _results(run: Run) -> dict[str, Any]:
    if not run.record:
        return {}
    results = {name: run.record["outcome"][name] for name in _OUTCOME}
    results["steps_to_fit"] = run.steps_to(GROKKED, "train")
    for name in ("train_acc", "test_acc"):
        results[f"best_{name}"] = max(row[name] for row in run._curve)
    if run.status in FINISHED:
        results |= {name: run._curve[-1][name] for name in METRICS}
    if cost := run.cost_to_grok:
        results["passes_to_99"] = sum(cost[name] for name in PASSES)
        # On a GPU, the CPU's seconds count its waiting, and not the GPU's work.
        on_cpu = all(machine["device"] == "cpu" for machine in _machines(run))
        results["seconds_to_99"] = cost["cpu_seconds" if on_cpu else "wall_seconds"]
    return results | {"hardware": hardware(run)}


def _machines(run: Run) -> list[dict[str, Any]]:
    return [run.record["machine"], *run.record["earlier_machines"]]


def hardware(run: Run) -> str:
    """Name every machine that a run trained on. A stacked run's seconds are only its share."""
    names = {
        each["hardware"] + " (stacked)" * each.get("stacked", False) for each in _machines(run)
    }
    return " and ".join(sorted(names))


def _leak(run: Run) -> float:
    if run.settings.get("partners") != "orbit":
        return 0.0
    if run.config is None:
        return math.nan
    task = run.config.build_task()
    return 0.0 if has_found_group(task) else _leaked_share(task, task.transform_fingerprint)


@lru_cache(maxsize=128)
def _leaked_share(task: Task, transform_fingerprint: str) -> float:
    return leaked_share(task)


def curves(runs: Runs) -> pd.DataFrame:
    """Return every evaluation in long form: `step`, `split`, `loss`, `accuracy`, `weight_norm`.

    `split` is "train" or "test". Each row also has your own metrics, and its run's columns; a
    metric named after a setting, such as "lr", takes that column. A run that is not stored has no
    rows. To see every seed, give seaborn `units="seed", estimator=None`.
    """
    frame = to_frame(runs).reset_index(drop=True)
    own = sorted({name for run in frame["run"] for name in own_columns(run._curve)})
    rows = [
        row
        | {"row": index, "split": split}
        | {"loss": row[f"{split}_loss"], "accuracy": row[f"{split}_acc"]}
        for index, run in enumerate(frame["run"])
        for split in ("train", "test")
        for row in run._curve
    ]
    columns = ["row", "step", "split", "loss", "accuracy", "weight_norm", *own]
    points = pd.DataFrame(rows, columns=columns)
    described = frame.drop(columns=["run", *METRICS, *points.columns], errors="ignore")
    return described.iloc[points.pop("row").astype(int)].reset_index(drop=True).join(points)
