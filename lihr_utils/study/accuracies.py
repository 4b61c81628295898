"""A language model's accuracies at its last step, from the answers that its record holds."""

import math
from collections.abc import Mapping
from functools import lru_cache

import pandas as pd
import torch
from torch import Tensor

from lihr_utils.runs.formats import unpack_bits
from lihr_utils.runs.run import Run
from lihr_utils.study.frames import Runs, to_frame
from lihr_utils.tasks.graphs import GraphTask
from lihr_utils.tasks.task import Task
from lihr_utils.tasks.text import TextArithmetic
from lihr_utils.tasks.trivial import trivial_predictions

Accuracies = dict[str, float]

_PARTS = ["no_twin", "all", "ood", "ood_unshown"]


def accuracies(runs: Runs, trivial: bool = False) -> pd.DataFrame:
    """Return the frame of runs on text or graphs, with their last accuracy read in more ways.

    `no_twin_acc` is on the held-out inputs with no mirrored pair or isomorphic graph in training,
    `all_acc` on training and held-out inputs together, `ood_acc` out of domain, and
    `ood_unshown_acc` on the lifts of held-out pairs. With `trivial`, rows for predictors that
    understand nothing come first, with the status "trivial".
    """
    frame = to_frame(runs)
    found = [of_run(run) or {} for run in frame["run"]]
    parts = {f"{part}_acc": [each.get(part, math.nan) for each in found] for part in _PARTS}
    frame = frame.assign(**parts)
    if not trivial:
        return frame
    rows = [
        {name: row[name] for name in ("profile", "task", "task_title", "seed")}
        | {"arm": f"({predictor})", "status": "trivial", "leak": 0.0}
        | {f"{part}_acc": share for part, share in scores.items()}
        for row in frame.drop_duplicates(["profile", "task", "seed"]).to_dict("records")
        if row["run"].config
        for predictor, scores in _of_trivial_predictors(row["run"].config.build_task()).items()
    ]
    return pd.DataFrame([*rows, *frame.to_dict("records")], columns=frame.columns)


def answers(runs: Runs) -> pd.DataFrame:
    """Say for each run on text arithmetic, and each pair `a`, `b`, whether it ended `correct`."""
    names, parts = ["id", "profile", "task", "arm", "seed", "status"], []
    for row in to_frame(runs).to_dict("records"):
        for split, correct in (correct_answers(row["run"]) or {}).items():
            if not isinstance(task := row["run"].config.build_task(), TextArithmetic):
                raise ValueError(f"task={row['task']!r}: must be arithmetic as text.")
            a, b = task.splits[split][0][:, ::2].T.numpy()
            own = {"split": split, "a": a, "b": b, "correct": correct.numpy()}
            parts.append(pd.DataFrame({name: row[name] for name in names} | own))
    empty = pd.DataFrame(columns=[*names, "split", "a", "b", "correct"])
    return pd.concat(parts or [empty], ignore_index=True)


def _shares(task: Task, correct: Mapping[str, Tensor]) -> Accuracies:
    """Take the share that is correct of each split, and of these parts:

    "all" is the training and held-out inputs together. "no_twin" is the held-out inputs with no
    mirrored pair or isomorphic graph in training. "ood_unshown" is the lifts of held-out pairs.
    """
    parts = {**correct, "all": torch.cat([correct["train"], correct["test"]])}
    if isinstance(task, TextArithmetic | GraphTask):
        parts["no_twin"] = correct["test"][task.without_twin]
    if "ood" in correct:
        parts["ood_unshown"] = correct["ood"][task.is_held_out(task.splits["ood"][0])]
    return {name: float(part.double().mean()) for name, part in parts.items()}


def correct_answers(run: Run) -> dict[str, Tensor] | None:
    if (
        run.config is None
        or run.status not in ("grokked", "censored")
        or "correct" not in run.record
    ):
        return None
    splits = run.config.build_task().splits
    return {
        name: unpack_bits(bits, len(splits[name][1]))
        for name, bits in run.record["correct"].items()
    }


def of_run(run: Run) -> Accuracies | None:
    correct = correct_answers(run)
    return _shares(run.config.build_task(), correct) if run.config and correct else None


@lru_cache(maxsize=64)
def _of_trivial_predictors(task: Task) -> dict[str, Accuracies]:
    labels, size = torch.cat([task.train_labels, task.test_labels]), len(task.train_labels)
    right = {name: predicted == labels for name, predicted in trivial_predictions(task).items()}
    return {
        name: _shares(task, {"train": own[:size], "test": own[size:]})
        for name, own in right.items()
    }
