"""The paper's claims about the accuracy of language models."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from lihr_utils.claims.evidence import TRAIN_OR_ORBIT, Evidence, with_partners
from lihr_utils.claims.rule import Band, Claim, Effect
from lihr_utils.runs.run import Run
from lihr_utils.study.accuracies import of_run
from lihr_utils.study.grid import METHOD_LABELS, Arm, hardware, in_a_sentence
from lihr_utils.study.intervals import PERCENT, Finding, over_seeds, signed
from lihr_utils.study.paper import paper_mean, paper_tasks
from lihr_utils.tasks.text import TEXT_OPERATIONS

POINTS = signed("{:.1f}")
_READINGS: dict[str, Mapping[str, object]] = {
    **TRAIN_OR_ORBIT,
    "arithmetic scored on all pairs": {"part": "all"},
    "arithmetic alone": {"graphs": False},
    "graphs alone": {"graphs": True},
}


def _accuracy(run: Run, part: str) -> float:
    if part in ("train", "test"):  # the curve has these, and so spares building the task
        return 100 * float(run.history[f"{part}_acc"].iloc[-1])
    return 100 * scores[part] if (scores := of_run(run)) else math.nan


def _by_seed(
    evidence: Evidence, tasks: Sequence[str], arm: Arm, part: str, partners: str | None = None
) -> list[float]:
    """Average over the tasks. Graphs have no other readings, and stay as they are."""
    by_task = [
        [_accuracy(run, part) for run in evidence.runs(task, with_partners(arm, partners))]
        if task in TEXT_OPERATIONS
        else [_accuracy(run, "test") for run in evidence.runs(task, arm)]
        for task in tasks
    ]
    return [fmean(seed) for seed in zip(*by_task, strict=True)]


def _difference(one: Sequence[float], other: Sequence[float]) -> Finding:
    return over_seeds([a - b for a, b in zip(one, other, strict=True)])


def _gains(
    name: str, table: int, method: str, other: str, says: str, band: Band | None = None
) -> Claim:
    def measure(
        evidence: Evidence,
        partners: str | None = None,
        part: str = "test",
        graphs: bool | None = None,
    ) -> Finding:
        tasks = [t for t in paper_tasks(table) if graphs in (None, t not in TEXT_OPERATIONS)]
        return _difference(
            *(_by_seed(evidence, tasks, Arm(m), part, partners) for m in (method, other))
        )

    gain = _tabled(table, method) - _tabled(table, other)
    pair = f"{in_a_sentence(METHOD_LABELS[method])} over {in_a_sentence(METHOD_LABELS[other])}"
    quantity = f"Points of accuracy: {pair}, on Table {table}'s tasks"
    return Claim(
        name, quantity, says, band or Effect(gain), measure, POINTS, POINTS(gain), _READINGS
    )


def _tabled(table: int, method: str) -> float:
    return fmean(paper_mean(table, task, method) or math.nan for task in paper_tasks(table))


def _gap(name: str, task: str, title: str, claimed: float) -> Claim:
    def measure(evidence: Evidence) -> Finding:
        runs = evidence.runs(task, Arm("weight_decay"))
        return _difference(*([_accuracy(run, part) for run in runs] for part in ("train", "test")))

    quantity = f"Points between training and held-out accuracy: weight decay on {title}"
    says = f"{claimed:g}, on Llama (§2.2)"  # `paper` follows Table 3, which has Qwen3 there
    return Claim(name, quantity, says, Effect(claimed), measure, POINTS, like_for_like=False)


def _gap_closed(evidence: Evidence) -> Finding:
    def gaps(arm: Arm) -> list[list[float]]:
        return [
            [_accuracy(run, "train") - _accuracy(run, "test") for run in evidence.runs(task, arm)]
            for task in ("shortest_distance", "triangle_count")
        ]

    sides = gaps(Arm("weight_decay")), gaps(Arm("dropout")) + gaps(Arm("sam"))
    return _difference(*([fmean(seed) for seed in zip(*side, strict=True)] for side in sides))


def _out_of_domain_gain(
    evidence: Evidence, partners: str | None = None, **changes: object
) -> Finding:
    arms = Arm("lihr_rand", None, None, **changes), Arm("weight_decay")
    return _difference(*(_by_seed(evidence, paper_tasks(6), arm, "ood", partners) for arm in arms))


def _baselines_out_of_domain(evidence: Evidence) -> Finding:
    each = [
        _by_seed(evidence, paper_tasks(6), Arm(m), "ood") for m in ("weight_decay", "sam", "nso")
    ]
    return over_seeds([fmean(seed) for seed in zip(*each, strict=True)])


def _transform_time(evidence: Evidence) -> Finding:
    def added(augmented: Run, plain: Run) -> float:
        if hardware([augmented]) != hardware([plain]):
            return math.nan  # the ratio would be that of the two machines
        return augmented._cost["cpu_seconds"] / plain._cost["cpu_seconds"] - 1

    arms = (evidence.runs("text_add", Arm(method)) for method in ("data_aug", "weight_decay"))
    return over_seeds(list(map(added, *arms)))


def claims() -> list[Claim]:
    kept = _tabled(6, "lihr_rand")
    return [
        _gains("L1", 2, "lihr_rand", "sam", "16.5 (abstract)"),
        _gains("L2", 2, "data_aug", "sam", "16 (§3.2)"),
        _gains("L3", 2, "data_aug", "nso", "17 (§3.3)"),
        _gains("L4", 2, "lihr_rand", "data_aug", "0.5 (§3.2)"),
        _gains("L5", 2, "nso", "weight_decay", "Noise alone gains little (§3.3)", Band(-2, 2)),
        _gains("L6", 5, "data_aug", "sam", "28 (B.2)"),
        _gains("L7", 5, "lihr_rand", "data_aug", "1 (B.2)"),
        _gap("L8", "shortest_distance", "shortest distance", 29),
        _gap("L9", "triangle_count", "triangle counting", 43),
        Claim(
            "L10",
            "Points of out-of-domain accuracy: LIHR-RAND over weight decay",
            "69 (abstract, §3.2)",
            Effect(kept - 1),
            _out_of_domain_gain,
            POINTS,
            f"at least {POINTS(kept - 1)}",
            {**TRAIN_OR_ORBIT, "our lifted group, which shows large operands": {"group": "lifted"}},
        ),
        Claim(
            "L11",
            "Percent out of domain: weight decay, SAM and NSO",
            "Zero (§3.2)",
            Band(-math.inf, 5),
            _baselines_out_of_domain,
            POINTS,
            "at most 1.0",
        ),
        Claim(
            "L12",
            "Training time that transforming adds, between separate runs on a + b as text",
            "Negligible (§3.2)",
            Band(-math.inf, 0.05),
            _transform_time,
            PERCENT,
        ),
        _gains("L13", 2, "lihr_max", "sam", "Table 2 alone"),
        Claim(
            "L14",
            "Points of the gaps in L8 and L9 that dropout and SAM close",
            "The gap only reduces slightly (§2.2)",
            Band(-math.inf, 5),
            _gap_closed,
            POINTS,
            like_for_like=False,
        ),
    ]
