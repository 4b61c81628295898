"""The paper's claims about the accuracy of language models, in percentage points."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import pandas as pd

from lihr_utils.claims.evidence import Evidence, Role, tabled
from lihr_utils.claims.rule import Band, Claim, Effect, overlap
from lihr_utils.study.arms import METHOD_LABELS, Arm
from lihr_utils.study.intervals import Finding, over_seeds
from lihr_utils.study.paper import paper_table
from lihr_utils.tasks.text import TEXT_OPERATIONS

_POINTS = "{:.1f}"
_NAMES = {
    "weight_decay": "weight decay",
    "sam": "SAM",
    "nso": "NSO",
    "data_aug": "augmentation",
    "lihr_rand": "LIHR-RAND",
    "lihr_max": "LIHR-MAX",
}
_WITH_PARTNERS = ("data_aug", "lihr_rand", "lihr_max")
_LEAK_FREE: dict[str, dict[str, Any]] = {"leak-free": {"leaking": False}}


def _tasks(table: int) -> list[str]:
    return list(paper_table(table)["task"].unique())


def _mean(by_task: Sequence[pd.Series]) -> Finding:
    return over_seeds(list(sum(by_task, start=0 * by_task[0]) / len(by_task)))


def _is_still_learning(history: pd.DataFrame) -> bool:
    """Tell whether the last quarter of a run gains over three points on held-out inputs."""
    accuracy = history["test_acc"][history["step"] >= 0.75 * history["step"].max()]
    return len(accuracy) > 0 and bool(accuracy.iloc[-1] - accuracy.iloc[0] > 0.03)


def _accuracy(evidence: Evidence, task: str, method: str, role: Role, leaking: bool) -> pd.Series:
    """The paper's protocol: partners from the whole orbit, and all pairs scored.

    A graph's orbit is so large that it hardly leaks, and its held-out graphs are fresh draws.
    """
    arithmetic = task in TEXT_OPERATIONS
    on_orbit = leaking and arithmetic and method in _WITH_PARTNERS
    arm = Arm(method, METHOD_LABELS[method], partners="orbit") if on_orbit else Arm(method)
    scored = "all_acc" if arithmetic else "test_acc"
    runs = evidence.runs(task, arm, role, scored)
    if on_orbit and all(_is_still_learning(run.history) for run in runs["run"]):
        title = runs["task_title"].iloc[0]
        evidence.notes.append(f"{arm.label} on {title} is still learning when its runs end.")
    return 100 * runs[scored]


def _gain(
    tasks: Sequence[str], method: str, other: str, evidence: Evidence, leaking: bool = True
) -> Finding:
    return _mean(
        [
            _accuracy(evidence, task, method, "tested", leaking)
            - _accuracy(evidence, task, other, "baseline", leaking)
            for task in tasks
        ]
    )


def _gains(
    name: str,
    table: int,
    method: str,
    other: str,
    says: str,
    tasks: Sequence[str] | None = None,
    band: Band | None = None,
) -> Claim:
    """By default on a table's arithmetic, and held to the paper's gain on just those tasks."""
    where = f"Table {table}'s {'tasks' if tasks else 'arithmetic'}"
    quantity = f"Gain of {_NAMES[method]} over {_NAMES[other]}, on {where}"
    tasks = tasks or [task for task in _tasks(table) if task in TEXT_OPERATIONS]
    pairs = [(tabled(task, method, table), tabled(task, other, table)) for task in tasks]
    gains = [one - two for (one, _), (two, _) in pairs]
    return Claim(
        name,
        quantity,
        says,
        band or Effect(fmean(gains)),
        partial(_gain, tasks, method, other),
        _POINTS,
        _LEAK_FREE if method in _WITH_PARTNERS else {},
        {t: _gains(name, table, method, other, says, [t], band) for t in tasks if len(tasks) > 1},
        within_spread=not band and overlap(gains, [one + two for (_, one), (_, two) in pairs]),
    )


def _gap(evidence: Evidence, task: str, method: str = "weight_decay") -> pd.Series:
    runs = evidence.runs(task, Arm(method), "baseline")
    return 100 * (runs["train_acc"] - runs["test_acc"])


def _has_gap(name: str, task: str, title: str, claimed: float) -> Claim:
    return Claim(
        name,
        f"Weight decay's training less its held-out accuracy, on {title}",
        f"{claimed:g}, on Llama (§2.2)",
        Effect(claimed),
        lambda evidence: _mean([_gap(evidence, task)]),
        _POINTS,
        like_for_like=False,  # `paper` follows Table 3, which has Qwen3 there
    )


def _gap_closed(evidence: Evidence) -> Finding:
    return _mean(
        [
            _gap(evidence, task) - _gap(evidence, task, method)
            for task in ("shortest_distance", "triangle_count")
            for method in ("dropout", "sam")
        ]
    )


def _out_of_domain(evidence: Evidence, task: str, arm: Arm, role: Role) -> pd.Series:
    return 100 * evidence.runs(task, arm, role, "ood_acc")["ood_acc"]


def _out_of_domain_gain(evidence: Evidence, tasks: Sequence[str], **changes: Any) -> Finding:
    lihr = Arm("lihr_rand", "LIHR-RAND", partners="orbit", **changes)
    return _mean(
        [
            _out_of_domain(evidence, task, lihr, "tested")
            - _out_of_domain(evidence, task, Arm("weight_decay"), "baseline")
            for task in tasks
        ]
    )


def _gains_out_of_domain(tasks: Sequence[str]) -> Claim:
    return Claim(
        "L10",
        "Gain of LIHR-RAND over weight decay, out of domain",
        "69 (abstract, §3.2)",
        Effect(fmean(tabled(t, "lihr_rand", 6)[0] - tabled(t, "sam", 6)[0] for t in tasks)),
        partial(_out_of_domain_gain, tasks=tasks),
        _POINTS,
        {"our lifted group": {"group": "lifted"}},
        {task: _gains_out_of_domain([task]) for task in tasks if len(tasks) > 1},
    )


def _baselines_out_of_domain(evidence: Evidence) -> Finding:
    arms = [Arm(method) for method in ("weight_decay", "sam", "nso")]
    return _mean([_out_of_domain(evidence, t, arm, "baseline") for t in _tasks(6) for arm in arms])


def _transform_time(evidence: Evidence) -> Finding:
    augmented = evidence.runs("text_add", Arm("data_aug"))
    plain = evidence.runs("text_add", Arm("weight_decay"), "baseline")

    def seconds(runs: pd.DataFrame) -> pd.Series:
        return runs["run"].map(lambda run: run._cost["cpu_seconds"])

    # On unlike machines the ratio would be theirs, and CPU seconds leave out a GPU's work.
    on_a_cpu = plain["run"].map(lambda run: run.record["machine"]["device"] == "cpu")
    alike = on_a_cpu & (augmented["hardware"] == plain["hardware"])
    return _mean([(seconds(augmented) / seconds(plain) - 1).where(alike)])


def claims() -> list[Claim]:
    little = "Noise alone gains little (§3.3)"
    return [
        _gains("L1", 2, "lihr_rand", "sam", "16.5 (abstract)", _tasks(2)),
        _gains("L2", 2, "data_aug", "sam", "16, with the graphs (§3.2)"),
        _gains("L3", 2, "data_aug", "nso", "17, with the graphs (§3.3)"),
        _gains("L4", 2, "lihr_rand", "data_aug", "0.5, with the graphs (§3.2)"),
        _gains("L5", 2, "nso", "weight_decay", little, band=Band(-2, 2)),
        _gains("L6", 5, "data_aug", "sam", "28, with the graphs (B.2)"),
        _gains("L7", 5, "lihr_rand", "data_aug", "1, with the graphs (B.2)"),
        _has_gap("L8", "shortest_distance", "shortest distance", 29),
        _has_gap("L9", "triangle_count", "triangle counting", 43),
        _gains_out_of_domain(_tasks(6)),
        Claim(
            "L11",
            "Accuracy of weight decay, SAM and NSO, out of domain",
            "Zero (§3.2)",
            Band(-math.inf, 5),
            _baselines_out_of_domain,
            _POINTS,
        ),
        Claim(
            "L12",
            "Training time that transforming adds, on a + b as text",
            "Negligible (§3.2)",
            Band(-math.inf, 0.05),
            _transform_time,
            "{:.0%}",
        ),
        _gains("L13", 2, "lihr_max", "sam", "A substantial gain (Figure 1b)"),
        Claim(
            "L14",
            "Points of the gaps in L8 and L9 that dropout and SAM close",
            "The gap only reduces slightly (§2.2)",
            Band(-math.inf, 5),
            _gap_closed,
            _POINTS,
            like_for_like=False,
        ),
        _gains("L15", 2, "lihr_rand", "sam", "A substantial gain (Figure 1b)"),
        _gains("L16", 5, "lihr_rand", "sam", "28, with the graphs (B.2)"),
    ]
