"""What notebook 11's opening and the README say of the paper, against the published ledger."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import published, says

import lihr_utils as lihr

ARITHMETIC = ["text_add", "text_mul", "text_quad"]


@cache
def ledger():
    return published("ledger")


def row(claim, task="all", reading="as claimed"):
    """The row of the largest size that was run."""
    return ledger().query("claim == @claim and task == @task and reading == @reading").iloc[0]


def test_the_abstracts_claim_on_steps():
    whole, hardest = row("T9"), row("T9", "quad")
    assert (whole.verdict, whole.profile, whole["count"]) == ("inconclusive", "paper", 3)
    assert whole.low < 0 < whole.high < whole.paper
    assert (hardest.verdict, hardest.profile) == ("reproduced", "paper")
    interval = f"with a 95% interval from {whole.low:.0%} to {whole.high:.0%}"
    says("README.md", f"saves {whole.ours:.0%}, {interval}", f"table gives {whole.paper:.0%}")
    says("README.md", f"and {row('T10').paper:.0%} against SAM")
    says("11", f"saves {whole.ours:.0%} of NSO's steps, {interval}")
    more = whole.says.split("the other ")[1]
    says("11", f"takes {whole.paper:.0%} fewer steps than NSO. Put the other way, NSO {more}")
    for task in ("add", "mul"):
        own = row("T9", task)
        assert own.verdict == "inconclusive"
        interval = f"with an interval from {own.low:.0%} to {own.high:.0%}"
        ours = f"{own.ours:.0%}" + ", which is a loss" * int(own.ours < 0)
        says("11", f"saves {ours}, {interval}, and the paper has {own.paper:.0%}")


def test_where_the_gap_to_the_abstracts_claim_on_steps_comes_from():
    table = published("table_4_paper").query("task in ['add', 'mul']").set_index(["method", "task"])
    share = table.mean_to_99 / table.paper
    assert share["nso"].between(0.69, 0.71).all()
    assert (1 / share["nso"] > share["lihr_max"]).all()
    main = published("table_4_paper").query("task in ['add', 'mul', 'quad']")
    main = main.set_index(["arm", "task"])
    logs = np.log(main.mean_to_99 / main.paper)
    assert np.exp(logs["LIHR-MAX"]).between(1.15, 1.25).tolist() == [True] * 3
    assert 0.5 < logs["NSO"].sum() / (logs["NSO"] - logs["LIHR-MAX"]).sum() < 0.6
    assert share["grok_transfer"].max() < 1 / 4
    assert (table.mean_to_99["grok_transfer"] < table.mean_to_99["lihr_max"]).all()
    runs = lihr.Study("paper", train=False).runs(["add", "mul"], ["lihr_max", "nso"])
    ours, theirs = runs.groupby("arm", sort=False).steps_to_100.count()
    says("11", f"reaches in {ours} of 6 runs before we stop, and NSO in {theirs}")


def test_the_abstracts_other_claims_are_not_tested_and_why():
    for claim, condition in [("T10", "regime"), ("L1", "fit"), ("L10", "forced")]:
        assert row(claim).verdict == "not tested"
        assert condition in row(claim).stopped_by
    for graphs in ("triangle_count", "shortest_distance", "node_degree"):
        assert "fit" in row("L1", graphs).stopped_by
    at_full_size = ledger().query("profile == 'paper' and topic == 'training'")
    assert (row("T11").profile, row("T11").stopped_by) == ("paper", "regime")
    assert row("T11").reason == " ".join(row("T11", task).reason for task in ("add", "mul", "quad"))
    assert set(at_full_size.task) == {"all", "add", "mul", "quad", "sub", "div"}
    assert (row("T1", "quad").profile, row("T1", "quad").verdict) == ("paper", "not tested")
    assert row("T1").quantity == f"{row('T1', 'quad').quantity}, on a + b"


def test_the_opening_on_steps():
    decay, sam, to_95 = row("T1"), row("T10"), row("T10", reading="95%")
    assert {decay.profile, sam.profile, to_95.profile} == {"paper"}
    assert (decay.low > 0, to_95.verdict) == (True, "reproduced")
    for page in ("11", "README.md"):
        says(page, f"saves {sam.text.removesuffix(' (3 seeds)')}")
    simpler, leaking = row("T4"), row("T4", reading="whole orbit")
    assert (simpler.verdict, simpler["count"], leaking["count"]) == ("not reproduced", 8, 8)
    assert leaking.high < simpler.paper
    says(
        "11",
        f"saves {decay.ours:.0%} of the steps of plain weight decay",
        f"where the paper has {decay.paper:.0%}",
        f"where the paper's table has {sam.paper:.0%}",
        f"saving is {to_95.ours:.0%}, with an interval from {to_95.low:.0%} to {to_95.high:.0%}",
        f"{-simpler.ours:.0%} more steps than NSO, where the paper has {simpler.paper:.0%} fewer",
        f"it takes {-leaking.ours:.0%} more",
    )


def test_the_opening_on_language_models():
    leaking, clean = row("L15"), row("L15", reading="leak-free")
    short = [task for task in ARITHMETIC if row("L15", task).verdict != "agrees"]
    assert short == ["text_quad"]
    lifted = row("L10", reading="our lifted group")
    assert lifted.stopped_by == "forced"
    triangles, degree = (row("L1", task, "leak-free") for task in ("triangle_count", "node_degree"))
    assert min(triangles.low, degree.low) > 0
    scores = published("table_2").query("task == 'triangle_count'").set_index("arm").accuracy
    assert abs(scores["LIHR-RAND"] - scores[scores.index.str.startswith("(")].max()) < 1
    assert all("forced" in row(name, reading="leak-free").stopped_by for name in ("L2", "L3", "L6"))
    config = lihr.Study("small", train=False).profile.config("text_add", "sam", 0)
    assert 0.5e-4 < sum(w.numel() for w in config.build_model().parameters()) / 1.24e9 < 2e-4
    assert (leaking.verdict, leaking["count"]) == ("agrees", 3)
    says(
        "11",
        f"gains {leaking.ours:.1f} points over SAM, and the paper has {leaking.paper:.1f}",
        f"ours gains {row('L2').ours:.1f}, and the paper's {row('L2').paper:.1f}",
        f"gain {degree.ours:.1f} points on a node's degree",
        f"triangles it gains {triangles.ours:.1f}, which only brings it level",
        f"is {-clean.ours:.1f} points behind SAM after the same {config.max_steps} steps",
        f"gains {lifted.ours:.1f} points on the three tasks, and the paper has {lifted.paper:.1f}",
    )


def test_no_verdict_comes_from_runs_that_the_gate_stopped():
    stopped = ledger().stopped_by.notna()
    assert stopped.equals(ledger().verdict == "not tested")
    assert ledger().reason[stopped].notna().all()
    assert ledger().loc[stopped, ["sign", "size"]].isna().all(axis=None)


def test_a_row_without_a_figure_says_why():
    blank = ledger().query("decides and text.str.startswith('undetermined', na=False)")
    assert len(blank)
    assert blank.reason.notna().all()


def test_the_readme():
    study = lihr.Study("paper", train=False)
    arms = ["lihr_rand", "weight_decay", "nso"]
    arms += [lihr.Arm("lihr_rand", rule, partners=rule) for rule in ("random", "orbit")]
    runs = study.runs("add", arms, range(8), stored_only=True)
    assert runs.steps_to_99.notna().all()
    ours, decay, noise, random, orbit = runs.groupby("arm", sort=False).steps_to_99.mean()
    says(
        "README.md", f"{ours:,.0f} steps where plain training with weight decay takes {decay:,.0f}"
    )
    says("README.md", f"random partners ({random:,.0f})", f"partners ours takes {orbit:,.0f} steps")
    says("README.md", f"takes fewer steps ({noise:,.0f})")
    shared, *_, unshared, _ = runs.groupby("arm", sort=False).steps_to_100.count()
    assert shared > unshared
    says("11", f"{shared} of 8 runs reach with a shared label before we stop, and {unshared} with")
    flatter = row("C5")
    says("README.md", f"by {flatter.ours:.0%} from weight decay's")
    says("README.md", f"where the paper has {flatter.paper:.0%}, but")
    assert flatter.profile == row("C6").profile == "paper"
    by_seed = published("bounds_paper").pivot(index="seed", columns="arm").swaplevel(axis=1)
    assert (by_seed["NSO"][["each_w", "mean_w"]] < by_seed["LIHR-RAND"][["each_w", "mean_w"]]).all(
        axis=None
    )
    assert row("T4").high < 0
    assert (row("T8").sign, row("T8")["count"]) == ("tie", 8)

    theirs = lihr.paper_table(4).query("task == 'add'").set_index("method").paper
    says("README.md", f"not our 99%, has {theirs.lihr_rand:,.0f} and {theirs.weight_decay:,.0f}")

    leaking = row("L15")
    says(
        "README.md",
        f"{leaking.ours:.0f} points of accuracy, where the paper has {leaking.paper:.0f}",
    )
    leak_free = row("L15", reading="leak-free")
    assert leak_free.high < 0
    says("README.md", f"trails by {-leak_free.ours:.0f} points")


def test_the_control_for_partners_is_never_held_against_leaking_lihr():
    assert set(ledger().query("claim == 'T8'").reading) == {"as claimed", "95%"}
    control = ledger().query("claim == 'T8' and reading == 'as claimed' and profile == 'small'")
    like_for_like = published("ingredients").query(
        "scale == 'reduced' and accuracy == 0.99 and question.str.startswith('Shared label')"
    )
    assert control.ours.item() == pytest.approx(like_for_like.saving.item())


def test_a_verdict_against_the_paper_says_what_may_lie_behind_it():
    against = ledger().query("decides and made_in == 'paper' and verdict == 'disagrees'")
    assert against.reason.notna().all()
    assert "still learning" in row("L1", "text_quad").reason
    assert pd.isna(row("L1", "text_add").reason)
    assert row("C2", reading="the small transformer").verdict == "agrees"
    assert row("C8").stopped_by == "method"


def test_the_readings_of_the_lead_over_nso_in_the_measure():
    readings = ledger().query("claim == 'C6' and profile == 'paper' and reading != 'plain mean'")
    assert list(readings.ours < 0) == [True] * 4
    assert list(readings.query("high > 0").reading) == ["as claimed", "(E H)₊, W − W₀"]
    assert list(readings.query("high > paper").reading) == ["(E H)₊, W − W₀"]
    says("11", f"one of them has the paper's {readings.paper.iloc[0]:.0%} inside its interval")
    nso = published("bounds_paper").query("arm == 'NSO'")
    assert (nso.each_w < nso.mean_w).all()


def test_what_the_verdicts_on_the_measure_leave_out():
    decay, fall = published("bounds_paper").query("arm == 'Weight decay'"), row("C5")
    says(
        "11",
        f"weight decay's measure is {decay.each_w.mean():.1f} even after",
        f"C5's {fall.ours:.0%} is a {1 / (1 - fall.ours):.0f}-fold fall",
        f"the paper's {fall.paper:.0%} only a {1 / (1 - fall.paper):.0f}-fold one",
    )


def test_a_mean_that_lacks_a_task_gives_the_others_at_the_papers_size():
    table = published("claims_training").set_index("claim")
    own = row("T14", "quad")
    each = f"{own.text} on a² + ab + b², where the paper has {own.paper:.0%}."
    rest = "The rest is about the reduced runs."
    opening = "At the paper's size, we can judge only some tasks."
    assert table.tasks_alone["T14"].strip() == f"{opening} It saves {each} {rest}"
    assert "just to fit" in table.reason["T21"]
    assert "Dropout misses 99% in 3 of 3 runs." in table.reason["T15"]
