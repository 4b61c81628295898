"""Every claim beside our findings at two sizes, as one tidy frame."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from lihr_utils.claims import curvature, gate, language, sharpness, training
from lihr_utils.claims.evidence import Evidence, NotRunError
from lihr_utils.claims.rule import (
    AGAINST,
    FOR,
    LARGER,
    NOT_TESTED,
    SMALLER,
    Band,
    Claim,
    Effect,
    verdict,
)
from lihr_utils.study.frames import NOT_RUN
from lihr_utils.study.intervals import signed
from lihr_utils.study.study import Study

TOPICS = {
    "training": training,
    "language": language,
    "curvature": curvature,
    "sharpness": sharpness,
}
ALL_TASKS, AS_CLAIMED = "all", "as claimed"
_COLUMNS = [
    *("claim", "made_in", "topic", "quantity", "says", "task", "reading", "profile", "decides"),
    *("verdict", "sign", "size", "stopped_by", "reason"),
    *("paper", "no_effect", "band_low", "band_high", "paper_text"),
    *("ours", "low", "high", "at_least", "at_most", "count", "text"),
]


def judge(claim: Claim, evidence: Evidence, **reading: Any) -> dict[str, Any]:
    """Nothing is said against leak-free LIHR before the whole orbit has had its chance."""
    row = _judge_once(claim, evidence, **reading)
    if not claim.may_leak or "partners" in reading or row["verdict"] not in AGAINST:
        return row
    leaking = _judge_once(claim, evidence, **reading, partners="orbit")
    if leaking["verdict"] == NOT_RUN:
        row |= {"verdict": NOT_TESTED, "sign": None, "size": None, "stopped_by": "orbit"}
        return row | {"reason": "Leak-free LIHR falls short, and the whole orbit is not run."}
    if leaking["verdict"] in FOR:
        reason = f"Leak-free LIHR saves {row['text']}, so the whole orbit is used."
        return leaking | {"reason": reason}
    notes = [row["reason"], f"The whole orbit gives {leaking['text']}."]
    return row | {"reason": " ".join(filter(None, notes))}


def _judge_once(claim: Claim, evidence: Evidence, **reading: Any) -> dict[str, Any]:
    """Measure a claim, put the runs that it read through the gate, and apply the rule."""
    evidence.uses, evidence.notes = [], []
    try:
        found = claim.measure(evidence, **reading)
    except NotRunError:
        return {"verdict": NOT_RUN}
    full_size = evidence.name == "paper"
    stops = gate.failures(claim, evidence.uses, full_size)
    if claim.within_spread:
        stops["spread"] = "The paper's own difference is within its standard deviations."
    if claim.other_method:
        stops["method"] = claim.other_method
    sign, size = (None, None) if stops else claim.test.judge(found)
    differs = size in (SMALLER, LARGER)
    if differs and isinstance(claim.test, Effect) and found.low <= claim.test.claimed <= found.high:
        evidence.notes.append("The interval holds the paper's figure.")
    return {
        "verdict": NOT_TESTED if stops else verdict(sign, size, full_size and claim.like_for_like),
        "sign": sign,
        "size": size,
        "stopped_by": ", ".join(stops) or None,
        "reason": " ".join([*stops.values(), *evidence.notes]) or None,
        "ours": found.least if found.least == found.most else math.nan,
        "low": found.low,
        "high": found.high,
        "at_least": found.least,
        "at_most": found.most,
        "count": found.count,
        "text": found.text(signed(claim.format)),
    }


def _claimed(claim: Claim) -> dict[str, Any]:
    test, write = claim.test, signed(claim.format)
    if isinstance(test, Effect):
        return {"paper": test.claimed, "no_effect": test.none, "paper_text": write(test.claimed)}
    if isinstance(test, Band):
        lower = write(test.low) if math.isfinite(test.low) else "up"
        text = f"{lower} to {write(test.high)}"
        return {"band_low": test.low, "band_high": test.high, "paper_text": text}
    return {"no_effect": 0.0, "paper_text": "above 0" if test.sign > 0 else "below 0"}


def _at_each_size(claim: Claim, sizes: list[Evidence], **reading: Any) -> Iterator[dict[str, Any]]:
    for size in sizes:
        row = judge(claim, size, **reading)
        if row["verdict"] != NOT_RUN:
            yield row | {"profile": size.name, **_claimed(claim)}
            if claim.on_a_toy:  # it is always there at its full size
                return


def rows(claim: Claim, sizes: list[Evidence], readings: bool) -> Iterator[dict[str, Any]]:
    """The first row gives the verdict: it is that of the largest size that was run."""
    about = {name: getattr(claim, name) for name in ("made_in", "quantity", "says")}
    about |= {"claim": claim.name, "task": ALL_TASKS, "reading": AS_CLAIMED, "decides": False}
    missing = {"verdict": NOT_RUN, "text": NOT_RUN, "profile": sizes[-1].name, **_claimed(claim)}
    as_claimed = _at_each_size(claim, sizes)
    yield about | next(as_claimed, missing) | {"decides": True}
    if not readings:
        return
    yield from (about | row for row in as_claimed)
    for task, own in {ALL_TASKS: claim, **claim.by_task}.items():
        ways = own.readings if own is claim else {AS_CLAIMED: {}, **own.readings}
        for reading, arguments in ways.items():
            for row in _at_each_size(own, sizes, **arguments):
                yield about | row | {"quantity": own.quantity, "task": task, "reading": reading}


def ledger(study: Study, readings: bool = False) -> pd.DataFrame:
    """Judge each claim of the paper and of the sharpness poster, from stored runs alone.

    A row has the `verdict`, its `sign` and `size`, the `paper`'s figure, and `ours` with its 95%
    interval from `low` to `high`. A censored run leaves only `at_least` and `at_most`. Where the
    runs cannot test a claim, it is "not tested", and `reason` says why.

    The committed runs of `paper` decide where there are any, and otherwise the study's own (or
    those of `small`, if the study is of `paper`). With `readings`, there is also a row for the
    other size, for each `task` alone, and for each other `reading`; `decides` marks the verdicts.
    """
    if not isinstance(study, Study):
        raise ValueError(f"study={study!r}: must be a Study, such as Study('small').")
    reduced = study.published("small") if Evidence(study).name == "paper" else study
    sizes = [Evidence(study.published("paper")), Evidence(reduced)]
    found = [
        row | {"topic": topic}
        for topic, own in TOPICS.items()
        for claim in own.claims()
        for row in rows(claim, sizes, readings)
    ]
    return pd.DataFrame(found, columns=_COLUMNS).replace([-math.inf, math.inf], math.nan)
