"""The paper's claims about steps to grok, on the small transformer."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from lihr_utils.claims.evidence import TRAIN_OR_ORBIT, Evidence, with_partners
from lihr_utils.claims.rule import Band, Claim, Direction, Effect
from lihr_utils.report.leaderboard import SMALL_INIT_STD
from lihr_utils.runs.curve import GROKKED
from lihr_utils.runs.run import Run
from lihr_utils.study.grid import Arm, in_a_sentence
from lihr_utils.study.intervals import PERCENT, TIMES, Finding, ratio, saving, steps_bounds
from lihr_utils.study.paper import NO_VALUE, paper_mean

Comparison = tuple[str, Arm, Arm]
"""On this task, the first arm against the second."""

MAIN, ASYMMETRIC = ["add", "mul", "quad"], ["sub", "div", "quad_asym"]
_BEST_ALPHA = {"add": 0.4, "mul": 0.4, "quad": 0.2}
_QUADRATICS = {"quad", "quad_asym"}
_THRESHOLDS = {"95% accuracy": {"accuracy": 0.95}, "100% accuracy": {"accuracy": 1.0}}
_RAND, _MAX, _DECAY, _NSO, _AUG = map(
    Arm, ["lihr_rand", "lihr_max", "weight_decay", "nso", "data_aug"]
)
_ALPHA_ONE = Arm("data_aug", "α = 1")


def _tabled_steps(task: str, arm: Arm) -> float | None:
    if alpha := 1.0 if arm is _ALPHA_ONE else arm.changes.get("alpha"):
        return paper_mean(7, task, "lihr_rand", alpha)
    return None if arm.changes else paper_mean(4, task, arm.method)


def _saves(
    name: str,
    quantity: str,
    says: str,
    comparisons: Sequence[Comparison],
    claimed: float | None = None,
    in_ablation: bool = False,
    band: Band | None = None,
) -> Claim:
    """Steps saved, as a mean over the comparisons. The tables' value goes before `claimed`."""

    def measure(
        evidence: Evidence,
        partners: str | None = None,
        accuracy: float = GROKKED,
        without: Collection[str] = (),
    ) -> Finding:
        seeds = evidence.profile.ablation_seeds if in_ablation else None

        def runs(task: str, arm: Arm) -> list[Run]:
            return evidence.runs(task, with_partners(arm, partners), seeds)

        kept = [(runs(t, one), runs(t, other)) for t, one, other in comparisons if t not in without]
        return saving(kept, accuracy)

    tabled = [(_tabled_steps(t, one), _tabled_steps(t, other)) for t, one, other in comparisons]
    tables = NO_VALUE
    if ratios := [one / other for one, other in tabled if one and other]:
        claimed, more = 1 - fmean(ratios), fmean(1 / each for each in ratios) - 1
        tables = PERCENT(claimed) + f" (the other takes {PERCENT(more)} more)" * (more > 0)
    test = band or (Direction() if claimed is None else Effect(claimed))
    readings: dict[str, Mapping[str, object]] = {**TRAIN_OR_ORBIT, **_THRESHOLDS}
    if {task in _QUADRATICS for task, _, _ in comparisons} == {True, False}:
        readings["the quadratics left out"] = {"without": _QUADRATICS}
    return Claim(name, f"Steps saved: {quantity}", says, test, measure, PERCENT, tables, readings)


def _on(tasks: Sequence[str], one: Arm, *others: Arm) -> list[Comparison]:
    return [(task, one, other) for task in tasks for other in others]


def _on_add(name: str, one: Arm, other: Arm, says: str, in_ablation: bool = False) -> Claim:
    quantity = f"{one.label} against {in_a_sentence(other.label)}, on a + b"
    return _saves(name, quantity, says, [("add", one, other)], in_ablation=in_ablation)


def _delay(evidence: Evidence, accuracy: float = GROKKED) -> Finding:
    runs = evidence.runs("quad", _DECAY)
    return ratio(
        [[(steps_bounds(run, accuracy), steps_bounds(run, split="train"))] for run in runs]
    )


def claims() -> list[Claim]:
    fewer = "LIHR consistently takes fewer steps than the baselines (§3.2)"
    baselines = map(Arm, ["weight_decay", "sam", "nso", "data_aug", "grok_transfer"])
    noise_only = Arm("lihr_rand", "noise alone", alpha=0.0)
    random = Arm("lihr_rand", "random partners", partners="random")
    by_alpha = [
        (task, Arm("lihr_rand", alpha=alpha), _ALPHA_ONE) for task, alpha in _BEST_ALPHA.items()
    ]
    small_init = Arm("weight_decay", "Small initialisation", init_std=SMALL_INIT_STD)
    three = "on the three main tasks"
    return [
        _on_add("T1", _RAND, _DECAY, fewer, in_ablation=True),
        _on_add("T2", _MAX, _DECAY, fewer),
        _on_add("T3", _NSO, _DECAY, "Table 4 alone"),
        _on_add("T4", _RAND, _NSO, fewer),
        _on_add("T5", _MAX, _NSO, fewer),
        _on_add("T6", _RAND, _AUG, "The noise is essential (§1)"),
        _on_add("T7", _RAND, noise_only, "The augmentation is essential (§1)", in_ablation=True),
        _on_add(
            "T8",
            _RAND,
            random,
            "The gain comes from invariant structure (abstract); not tested there",
            in_ablation=True,
        ),
        _saves(
            "T9",
            f"LIHR-MAX against NSO, {three}",
            "Over 60% (abstract, §3.2)",
            _on(MAIN, _MAX, _NSO),
        ),
        _saves(
            "T10", f"LIHR-MAX against SAM, {three}", "Over 60% (§1)", _on(MAIN, _MAX, Arm("sam"))
        ),
        _saves(
            "T11",
            f"LIHR-MAX against GrokTransfer, {three}",
            "Over 70% (§3.2)",
            _on(MAIN, _MAX, Arm("grok_transfer")),
        ),
        _saves(
            "T12",
            "LIHR-RAND against five baselines, on the asymmetric tasks",
            "40% (B.2)",
            _on(ASYMMETRIC, _RAND, *baselines),
        ),
        _saves(
            "T13",
            f"LIHR-RAND against mixup, {three}",
            "57% (§3.3)",
            _on(MAIN, _RAND, Arm("mixup")),
            claimed=0.57,
        ),
        _saves(
            "T14",
            f"Table 7's best α against α = 1, {three}",
            "α = 1 takes 43% longer (§3.3)",
            by_alpha,
        ),
        _saves(
            "T15",
            "dropout against weight decay, on a² + ab + b²",
            "8% (§2.2)",
            _on(["quad"], Arm("dropout"), _DECAY),
        ),
        _saves(
            "T16",
            "SAM against weight decay, on a² + ab + b²",
            "SAM takes more steps (Figure 2)",
            _on(["quad"], Arm("sam"), _DECAY),
        ),
        Claim(
            "T17",
            "Steps to generalise over steps to fit: weight decay on a² + ab + b²",
            "2.3× (§2.2)",
            Effect(2.3, none=1),
            _delay,
            TIMES,
            readings=_THRESHOLDS,
        ),
        _saves(
            "T18",
            "LIHR-RAND against LIHR-MAX, on all six tasks",
            "7% (B.3)",
            _on(MAIN + ASYMMETRIC, _RAND, _MAX),
        ),
        *(
            _on_add(f"T{number}", _RAND, Arm(method), fewer)
            for number, method in enumerate(["dropout", "sam", "frob_sam", "grok_transfer"], 19)
        ),
        _on_add("T23", small_init, _DECAY, "It helps on addition (C.2)"),
        _saves(
            "T24",
            "small initialisation against weight decay, on a² + ab + b²",
            "It does not suffice on harder tasks (C.2)",
            _on(["quad"], small_init, _DECAY),
            band=Band(-math.inf, 0.5),
        ),
    ]
