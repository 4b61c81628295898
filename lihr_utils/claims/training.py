"""The paper's claims about steps to grok, on the small transformer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import pandas as pd

from lihr_utils.claims.evidence import Evidence, tabled
from lihr_utils.claims.rule import Band, Claim, Direction, Effect, overlap
from lihr_utils.study.arms import Arm
from lihr_utils.study.intervals import TIE_MARGIN, Bounds, Finding, ratio, steps_saved

Comparison = tuple[str, Arm, Arm]
"""On this task, the first arm against the second."""

MAIN, ASYMMETRIC = ["add", "mul", "quad"], ["sub", "div", "quad_asym"]
_BEST_ALPHA = {"add": 0.4, "mul": 0.4, "quad": 0.2}
_OTHER_DENOMINATOR = ("T9", "T11", "T14")
"""Where the text's percentage and the tables' saving differ, we quote the tables both ways."""
_THRESHOLDS = {"95%": {"steps": "steps_to_95"}}
_PARTNERS = {"leak-free": {"partners": "train"}, "whole orbit": {"partners": "orbit"}}
_RAND, _MAX, _DECAY, _NSO, _AUG = map(
    Arm, ["lihr_rand", "lihr_max", "weight_decay", "nso", "data_aug"]
)
_ALPHA_ONE = Arm("data_aug", "α = 1")


def _is_lihr(arm: Arm) -> bool:
    """Noise alone and random partners are controls, and stay as they are."""
    control = "partners" in arm.changes or arm.changes.get("alpha") == 0
    return arm.method.startswith("lihr") and not control


def _on_orbit(comparison: Comparison) -> Comparison:
    task, *arms = comparison
    one, other = (
        Arm(arm.method, arm.label, **arm.changes, partners="orbit") if _is_lihr(arm) else arm
        for arm in arms
    )
    return task, one, other


def _fairest(evidence: Evidence, comparison: Comparison, steps: str) -> Comparison:
    """The paper does not say whether LIHR's partners leak. If it fails without, try with."""
    task, *arms = comparison
    for arm in filter(_is_lihr, arms):
        if (runs := evidence.stored(task, arm)) is not None and runs[steps].isna().any():
            _, *leaking = _on_orbit(comparison)
            is_run = all(evidence.stored(task, each) is not None for each in leaking)
            note = f"Leak-free {arm.label} misses {steps.removeprefix('steps_to_')}% on "
            note += f"{runs['task_title'].iloc[0]}, " + (
                "so the whole orbit is used there."
                if is_run
                else "and the orbit is not run at this size."
            )
            evidence.notes += [note] * (note not in evidence.notes)
            return _on_orbit(comparison) if is_run else comparison
    return comparison


def _bounds(runs: pd.DataFrame, steps: str) -> list[Bounds]:
    """A run that diverged on the way would not have got there within its budget either."""
    columns = (runs[name] for name in (steps, "steps", "max_steps", "status"))
    return [
        (budget if status == "diverged" else last, math.inf) if math.isnan(at) else (at, at)
        for at, last, budget, status in zip(*columns, strict=True)
    ]


def _notes_on(one: pd.DataFrame, other: pd.DataFrame, steps: str) -> Iterator[str]:
    """What a lead in steps, or a lag, would hide."""
    name, rival = one["arm"].iloc[0], other["arm"].iloc[0]
    if (misses := one[steps].isna().sum()) and not one["method"].iloc[0].startswith("lihr"):
        goal = steps.removeprefix("steps_to_")  # `_fairest` tells of LIHR's misses
        yield f"{name} misses {goal}% in {misses} of {len(one)} runs."
    if (fits := other["steps_to_fit"].min()) > one[steps].max(skipna=False):
        yield (
            f"{rival} needs {fits:,.0f} steps or more just to fit its training set, "
            "so this lead says little about grokking."
        )
    perfect, rivals = one["steps_to_100"].count(), other["steps_to_100"].count()
    if perfect > rivals and one[steps].mean() > other[steps].mean():
        yield (
            f"The paper counts to 100%, which {name} reaches in {perfect} of {len(one)} runs "
            f"before we stop, and its rival in {rivals}."
        )


def _saving(
    comparisons: Sequence[Comparison],
    evidence: Evidence,
    partners: str | None = None,
    steps: str = "steps_to_99",
) -> Finding:
    if partners is None:
        comparisons = [_fairest(evidence, each, steps) for each in comparisons]
    elif partners == "orbit":
        comparisons = [_on_orbit(each) for each in comparisons]
    more = evidence.profile.ablation_seeds
    cells = [(task, arm) for task, *arms in comparisons for arm in arms]
    seeds = more if all(evidence.stored(*cell, more) is not None for cell in cells) else None
    compared = [
        (
            evidence.runs(task, one, "tested", steps, seeds),
            evidence.runs(task, other, "baseline", steps, seeds),
        )
        for task, one, other in comparisons
    ]
    if len(compared) == 1:
        evidence.notes += _notes_on(*compared[0], steps)
    pairs = [zip(_bounds(a, steps), _bounds(b, steps), strict=True) for a, b in compared]
    return steps_saved(list(zip(*pairs, strict=True)))


def _tabled_steps(task: str, arm: Arm) -> tuple[float, float]:
    if alpha := 1.0 if arm is _ALPHA_ONE else arm.changes.get("alpha"):
        return tabled(task, "lihr_rand", 7, alpha)
    return (math.nan, math.nan) if arm.changes else tabled(task, arm.method, 4)


def _saves(
    name: str,
    quantity: str,
    says: str,
    comparisons: Sequence[Comparison],
    test: Effect | Direction | Band | None = None,
) -> Claim:
    """Steps saved, as a mean over the comparisons. The claimed share is that of the tables."""
    tasks = list(dict.fromkeys(task for task, _, _ in comparisons))
    by_task = {
        task: _saves(name, quantity, says, [c for c in comparisons if c[0] == task], test)
        for task in (tasks if len(tasks) > 1 else [])
    }
    # Leaking LIHR against a leak-free rule for partners would measure the leak.
    may_leak = any(
        _is_lihr(one) and "partners" not in other.changes for _, one, other in comparisons
    )
    readings = _THRESHOLDS | _PARTNERS if may_leak else _THRESHOLDS
    measure = partial(_saving, comparisons)
    test = test or Direction(margin=TIE_MARGIN)
    claim = Claim(name, quantity, says, test, measure, "{:.0%}", readings, by_task, may_leak)

    pairs = [(_tabled_steps(t, one), _tabled_steps(t, other)) for t, one, other in comparisons]
    ratios = [one / other for (one, _), (other, _) in pairs]
    if math.isnan(claimed := 1 - fmean(ratios)):
        return claim
    if by_task and name in _OTHER_DENOMINATOR:
        says += f"; in its tables, the other takes {fmean(1 / r for r in ratios) - 1:.0%} more"
    deviations = [sum(std / mean for mean, std in pair) for pair in pairs]
    return replace(
        claim,
        says=says,
        test=Effect(claimed, margin=TIE_MARGIN),
        within_spread=overlap(list(map(math.log, ratios)), deviations),
    )


def _on(tasks: Sequence[str], one: Arm, *others: Arm) -> list[Comparison]:
    return [(task, one, other) for task in tasks for other in others]


def _delay(evidence: Evidence, steps: str = "steps_to_99") -> Finding:
    runs = evidence.runs("quad", _DECAY, "baseline", steps)
    pairs = zip(_bounds(runs, steps), _bounds(runs, "steps_to_fit"), strict=True)
    return ratio([[pair] for pair in pairs])


def claims() -> list[Claim]:
    fewer = "Consistently fewer steps (§3.2)"
    sam, dropout, transfer = map(Arm, ["sam", "dropout", "grok_transfer"])
    noise_alone = Arm("lihr_rand", "Noise alone", alpha=0.0)
    random = Arm("lihr_rand", "Random partners", partners="random")
    small_start = Arm("weight_decay", "Small initialisation", init_std=0.02)
    by_alpha = [
        (task, Arm("lihr_rand", f"LIHR-RAND at α = {alpha}", alpha=alpha), _ALPHA_ONE)
        for task, alpha in _BEST_ALPHA.items()
    ]

    def on_add(name: str, quantity: str, says: str, one: Arm, other: Arm) -> Claim:
        tasks = ["add"] if one.changes or other.changes else MAIN  # Table 1 has no controls
        own = {t: _saves(name, quantity, says, [(t, one, other)]) for t in tasks}
        by_task = own if len(own) > 1 else {}
        return replace(own["add"], quantity=f"{quantity}, on a + b", by_task=by_task)

    def on_quad(name: str, quantity: str, says: str, one: Arm, test: Band | None = None) -> Claim:
        quantity = f"{quantity} against weight decay, on a² + ab + b²"
        return _saves(name, quantity, says, [("quad", one, _DECAY)], test)

    def on_main(name: str, says: str, one: Arm, other: Arm, test: Effect | None = None) -> Claim:
        quantity = f"{one.label} against {other.label}, on Table 1's three tasks"
        return _saves(name, quantity, says, _on(MAIN, one, other), test)

    invariance = "Invariance gives the gain (abstract). The paper's control is mixup, in T13"
    return [
        on_add("T1", "LIHR-RAND against weight decay", fewer, _RAND, _DECAY),
        on_add("T2", "LIHR-MAX against weight decay", fewer, _MAX, _DECAY),
        on_add("T3", "NSO against weight decay", "Table 4 alone", _NSO, _DECAY),
        on_add("T4", "LIHR-RAND against NSO", fewer, _RAND, _NSO),
        on_add("T5", "LIHR-MAX against NSO", fewer, _MAX, _NSO),
        on_add("T6", "LIHR-RAND against augmentation", "The noise is essential (§1)", _RAND, _AUG),
        on_add(
            "T7",
            "LIHR-RAND against noise alone",
            "The augmentation is essential (§1)",
            _RAND,
            noise_alone,
        ),
        on_add("T8", "LIHR-RAND against random partners", invariance, _RAND, random),
        on_main("T9", "Over 60% (abstract, §3.2)", _MAX, _NSO),
        on_main("T10", "Over 60% (§1)", _MAX, sam),
        on_main("T11", "Over 70% (§3.2)", _MAX, transfer),
        _saves(
            "T12",
            "LIHR-RAND against five baselines, on the asymmetric tasks",
            "40% (B.2)",
            _on(ASYMMETRIC, _RAND, _DECAY, sam, _NSO, _AUG, transfer),
        ),
        on_main("T13", "57% (§3.3)", _RAND, Arm("mixup", "mixup"), Effect(0.57, margin=TIE_MARGIN)),
        _saves(
            "T14",
            "Table 7's best α against α = 1, on its three tasks",
            "α = 1 might take 43% longer (§3.3)",
            by_alpha,
        ),
        on_quad("T15", "Dropout", "8% (§2.2)", dropout),
        on_quad("T16", "SAM", "SAM takes more steps (Figure 2)", sam),
        Claim(
            "T17",
            "Weight decay's steps to generalise over its steps to fit, on a² + ab + b²",
            "2.3× (§2.2)",
            Effect(2.3, none=1),
            _delay,
            "{:.1f}×",
            _THRESHOLDS,
        ),
        _saves(
            "T18",
            "LIHR-RAND against LIHR-MAX, on all six tasks",
            "7% (B.3)",
            _on(MAIN + ASYMMETRIC, _RAND, _MAX),
        ),
        on_add("T19", "LIHR-RAND against dropout", fewer, _RAND, dropout),
        on_add("T20", "LIHR-RAND against SAM", fewer, _RAND, sam),
        on_add("T21", "LIHR-RAND against Frob-SAM", fewer, _RAND, Arm("frob_sam")),
        on_add("T22", "LIHR-RAND against GrokTransfer", fewer, _RAND, transfer),
        on_add(
            "T23",
            "Small initialisation against weight decay",
            "It helps on addition (C.2)",
            small_start,
            _DECAY,
        ),
        on_quad(
            "T24",
            "Small initialisation",
            "It does not suffice on harder tasks (C.2)",
            small_start,
            Band(-math.inf, 0.5),
        ),
    ]
