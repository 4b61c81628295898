"""What notebook 11's opening and the README say of the paper, against the published ledger."""

from functools import cache

from helpers import published, says

from lihr_utils.study.intervals import signed

PERCENT, POINTS = signed("{:.0%}"), signed("{:.1f}")


@cache
def ledger():
    return published("ledger")


def row(claim, task="all", reading="as claimed"):
    """The row of the largest size that was run."""
    return ledger().query("claim == @claim and task == @task and reading == @reading").iloc[0]


def test_the_opening_on_steps():
    decay, sam, nso = row("T1"), row("T10", "add"), row("T9", "add")
    assert {decay.profile, sam.profile, nso.profile} == {"paper"}
    assert min(decay.low, sam.low) > 0
    assert nso.verdict == "inconclusive"
    says(
        "11",
        f"saves {decay.ours:.0%} of the steps of plain weight decay",
        f"where the paper has {decay.paper:.0%}",
        f"saves {sam.ours:.0%} of the steps of SAM",
        f"saves {PERCENT(nso.ours)}, with an interval from {PERCENT(nso.low)} to {nso.high:.0%}",
        f"own table has {nso.paper:.0%}",
    )


def test_the_opening_on_language_models():
    leaking, clean = row("L1", "text_add"), row("L1", "text_add", "leak-free")
    lifted = row("L10", "text_add", "our lifted group")
    assert (leaking.verdict, leaking["count"]) == ("agrees", 3)
    says(
        "11",
        f"gains {leaking.ours:.1f} points over SAM, and the paper has {leaking.paper:.1f}",
        f"the gain is {POINTS(clean.ours)} points",
        f"gains {lifted.ours:.1f} points on $a + b$, and the paper has {lifted.paper:.1f}",
    )


def test_no_verdict_comes_from_runs_that_the_gate_stopped():
    stopped = ledger().stopped_by.notna()
    assert stopped.equals(ledger().verdict == "not tested")
    assert ledger().reason[stopped].notna().all()
    assert ledger().loc[stopped, ["sign", "size"]].isna().all(axis=None)
