"""The gate: whether the runs behind a finding can test the claim at all.

Each condition returns what is wrong with the runs that it is given, or None.
"""

import math
from statistics import fmean

import pandas as pd

from lihr_utils.claims.evidence import Use, tabled
from lihr_utils.claims.rule import TOO_LITTLE_OF_THE_EFFECT, Claim, Effect
from lihr_utils.tasks.text import TEXT_OPERATIONS

FITTED = 0.95
REGIME_POINTS, REGIME_FACTOR = 10, 2
PAPERS_RATES = (1e-4, 1e-3)
POSTERS_WORST_ERROR = 37.2
"""In percent, among its models trained from scratch on ImageNet."""


def _name(runs: pd.DataFrame) -> str:
    first = runs.iloc[0]
    title = first["task_title"].lower() + " as text" * (first["task"] in TEXT_OPERATIONS)
    return f"{first['arm']} on {title}"


def _unfitted(runs: pd.DataFrame) -> str | None:
    # A run with a fixed budget is read at its end, and any other on its way.
    scores = runs["train_acc"].where(runs["fixed_budget"], runs["best_train_acc"]).fillna(0)
    if scores.min() >= FITTED:
        return None
    name, worst = _name(runs[scores == scores.min()]), math.floor(100 * scores.min())
    short = f"{(scores < FITTED).sum()} of {len(runs)} runs"
    return f"{name} does not fit its training set in {short}, with {worst}% right at worst."


def _other_accuracy(runs: pd.DataFrame) -> str | None:
    task, method = runs["task"].iloc[0], runs["method"].iloc[0]
    ours = 100 * runs["all_acc" if task in TEXT_OPERATIONS else "test_acc"].fillna(0).mean()
    for theirs, _ in (tabled(task, method, table) for table in (2, 5)):
        if abs(ours - theirs) > REGIME_POINTS:
            return f"{_name(runs)} scores {ours:.0f}%, and the paper's {theirs:.0f}%."
    return None


def _other_pace(runs: pd.DataFrame, column: str) -> str | None:
    theirs, _ = tabled(runs["task"].iloc[0], runs["method"].iloc[0], 4)
    ours, goal = runs[column].mean(skipna=False), f"{column.removeprefix('steps_to_')}%"
    if math.isnan(theirs) or theirs / REGIME_FACTOR <= ours <= theirs * REGIME_FACTOR:
        return None
    if math.isnan(ours):
        misses = f"misses {goal} in {runs[column].isna().sum()} of {len(runs)} runs"
        return f"{_name(runs)} {misses}, and the paper's takes {theirs:,.0f} steps."
    return f"{_name(runs)} takes {ours:,.0f} steps to {goal}, and the paper's {theirs:,.0f}."


def _other_regime(use: Use, full_size: bool) -> str | None:
    runs = use.runs
    if use.role == "poster":
        worst = 100 * (1 - runs["test_acc"].min())
        if worst > POSTERS_WORST_ERROR + REGIME_POINTS:
            theirs = f"the poster's to {POSTERS_WORST_ERROR:.0f}%"
            return f"Held-out errors go up to {worst:.0f}%, and {theirs}."
    if use.role != "baseline" or runs["method"].iloc[0].startswith("lihr"):
        return None
    if runs["model"].iloc[0] != "transformer":
        return _other_accuracy(runs)
    # The paper's steps say nothing of those at another size.
    return _other_pace(runs, use.scored or "steps_to_99") if full_size else None


def _forced(use: Use) -> str | None:
    first = use.runs.iloc[0]
    if use.scored == "ood_acc" and first["group"] == "lifted":
        return "The lifted group brings large operands into training."
    if use.scored == "ood_acc":
        return "No training input or partner holds a large operand, so every method must guess."
    redraws = (first["method"], first["partners"]) == ("data_aug", "train")
    if redraws and (use.role, use.scored) == ("tested", "all_acc"):
        return "Leak-free augmentation of a finite table only redraws its training set."
    return None


def _no_room(claim: Claim, uses: list[Use]) -> str | None:
    """A claimed gain is a mean over its tasks, and so is the room for it."""
    baselines = [u for u in uses if u.role == "baseline" and u.scored in ("all_acc", "test_acc")]
    if not baselines or not isinstance(claim.test, Effect):
        return None
    score = 100 * fmean(use.runs[use.scored].mean() for use in baselines)
    if 100 - score >= TOO_LITTLE_OF_THE_EFFECT * claim.test.claimed:
        return None
    runs = baselines[0].runs
    name = _name(runs) if len(baselines) == 1 else f"On average, {runs['arm'].iloc[0].lower()}"
    return f"{name} scores {score:.1f}%, which leaves no room for the gain."


def _other_rate(runs: pd.DataFrame) -> str | None:
    least, most = PAPERS_RATES
    rates = [rate for rate in runs["lr"] if not least <= rate <= most]
    if runs["model"].iloc[0] != "transformer" or not rates:
        return None
    where = f"On {runs['task_title'].iloc[0]}, the learning rate"
    return f"{where} {max(rates):g} is outside the paper's range."


def failures(claim: Claim, uses: list[Use], full_size: bool) -> dict[str, str]:
    """Name each condition that fails, with its first reason, or all of them at the paper's size."""
    own_setting = full_size and claim.like_for_like  # there, a failure to fit is a result
    reasons = {
        "fit": (None if own_setting else _unfitted(use.runs) for use in uses),
        "regime": (_other_regime(use, full_size) for use in uses),
        "forced": [*map(_forced, uses), _no_room(claim, uses)],
        "rate": (_other_rate(use.runs) for use in uses),
    }
    found = {name: list(dict.fromkeys(filter(None, each))) for name, each in reasons.items()}
    return {name: " ".join(each if full_size else each[:1]) for name, each in found.items() if each}
