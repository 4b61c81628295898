import math
from functools import cache
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import published

import lihr_utils as lihr
from lihr_utils.claims import evidence as evidence_module
from lihr_utils.claims.evidence import Evidence, tabled
from lihr_utils.claims.ledger import TOPICS, judge, rows
from lihr_utils.claims.rule import Band, Claim, Direction, Effect, verdict
from lihr_utils.cli.planning import demand_of
from lihr_utils.cli.sources import notebook_sources
from lihr_utils.profiles import load_profile
from lihr_utils.study.intervals import Finding, over_seeds

CLAIMS = {claim.name: claim for topic in TOPICS.values() for claim in topic.claims()}
profile_of = cache(load_profile)


def with_curve(accuracies):
    history = pd.DataFrame({"step": range(len(accuracies)), "test_acc": accuracies})
    return {"run": SimpleNamespace(history=history)}


def as_in_the_paper(settings):
    """A run's results, taken from the paper's tables and text."""
    task, method = settings["task"], settings["method"]
    steps = tabled(task, method, 4)[0]
    if method == "lihr_rand" and settings["alpha"] == 0.4:
        steps = tabled(task, method, 7, 0.4)[0]
    percent = pd.Series([tabled(task, method, table)[0] for table in (2, 5)]).mean()
    row = dict.fromkeys(["steps", "steps_to_95", "steps_to_99", "steps_to_100"], steps)
    row |= dict.fromkeys(["test_acc", "all_acc"], percent / 100)
    row |= {"steps_to_fit": steps / 2.3, "ood_acc": tabled(task, method, 6)[0] / 100}
    row |= with_curve([percent / 100] * 5)
    return row | {"train_acc": 1.0, "best_train_acc": 1.0, "status": "grokked"}


class MadeUpStudy:
    """Its runs end as in the paper, but for what `changes(settings)` returns. None is "not run"."""

    overrides = None

    def __init__(self, profile="paper", changes=lambda settings: {}):
        self.profile, self.changes, self.asked = profile_of(profile), changes, set()

    def runs(self, task, arm, seeds, stored_only):
        assert stored_only
        if isinstance(arm, list):
            return pd.concat([self.runs(task, each, seeds, stored_only) for each in arm])
        found = []
        for config in (self.profile.config(task, arm.method, s, **arm.changes) for s in seeds):
            own = self.changes(config.settings)
            self.asked |= set() if own is None else {config.run_id}
            row = {"arm": arm.label, "task_title": str(task), "partners": None, "group": None}
            row |= config.settings | as_in_the_paper(config.settings)
            found.append(row | ({"status": "not run"} if own is None else own))
        return pd.DataFrame(found)

    def measure(self, measure, runs, stored_only, direction=None, **_):
        assert stored_only
        method = runs["method"]
        bound = method.map({"weight_decay": 0.53, "nso": 0.06 / 0.86, "lihr_rand": 0.06})
        row = dict.fromkeys(["each_w", "mean_w"], bound)
        row |= {"gap": method.map({"weight_decay": 1.28, "lihr_rand": 0.01})}
        row |= {"trace": 4.8, "loss": 9.8} if direction == "different" else {"trace": 1, "loss": 1}
        row |= {"trace_stderr": 0, "loss_stderr": 0, "all_seconds": 10, "coreset_seconds": 1}
        row |= {"compression": 1.38, "all_trace": 1, "coreset_trace": 1.02, "train_loss": 0}
        ranked = ["worst_inf_normalised", "trace_train", "error", "noisy_error"]
        row |= {name: runs["seed"] for name in ranked if name not in runs}
        return runs.assign(**row)


@pytest.fixture
def made_up(monkeypatch):
    monkeypatch.setattr(evidence_module, "accuracies", lambda runs: runs)
    return lambda *arguments, **named: Evidence(MadeUpStudy(*arguments, **named))


def only(method, **results):
    return lambda settings: results if settings["method"] == method else {}


def finding(mean, low, high):
    return Finding(
        mean, mean, low, high, 3, inner=(0.8 * low + 0.2 * mean, 0.8 * high + 0.2 * mean)
    )


@pytest.mark.parametrize(
    ("test", "found", "sign", "size", "at_its_own_setting", "elsewhere"),
    [
        (Effect(0.6), (0.46, 0.01, 0.9), "same", "similar", "reproduced", "agrees"),
        (Effect(0.6), (0.89, 0.8, 1.0), "same", "similar", "reproduced", "agrees"),
        (Effect(0.6), (0.91, 0.8, 1.0), "same", "larger", "same direction", "agrees"),
        (Effect(0.6), (0.44, 0.3, 0.58), "same", "smaller", "same direction", "agrees"),
        (Effect(0.6), (0.2, 0.1, 0.29), "same", "much smaller", "much smaller", "disagrees"),
        (Effect(0.6), (0.1, -0.1, 0.29), "unclear", "much smaller", "much smaller", "disagrees"),
        (Effect(0.6), (0.1, -0.1, 0.31), "unclear", "unclear", "inconclusive", "inconclusive"),
        (Effect(0.6), (0.6, -0.01, 1.2), "unclear", "unclear", "inconclusive", "inconclusive"),
        (Effect(-0.6), (-0.5, -0.9, -0.1), "same", "similar", "reproduced", "agrees"),
        (Effect(-0.6), (0.5, 0.1, 0.9), "opposite", None, "not reproduced", "disagrees"),
        (Effect(5, none=1), (2.0, 1.1, 3.1), "same", "smaller", "same direction", "agrees"),
        (Effect(0.15, 0, 0.1), (0, -0.11, 0.11), "tie", "unclear", "not reproduced", "disagrees"),
        (Effect(0.05, 0, 0.1), (0, -0.1, 0.1), "unclear", "unclear", *["inconclusive"] * 2),
        (Direction(), (0.2, 0.1, 0.3), "same", None, "reproduced", "agrees"),
        (Direction(-1), (0.2, 0.1, 0.3), "opposite", None, "not reproduced", "disagrees"),
        (Direction(1, 0.1), (0, -0.12, 0.12), "tie", None, "not reproduced", "disagrees"),
        (Direction(1, 0.1), (0, -0.13, 0.13), "unclear", None, "inconclusive", "inconclusive"),
        (Band(0.5, 2), (1.0, 0.6, 1.4), None, "inside", "reproduced", "agrees"),
        (Band(0.5, 2), (1.8, 1.5, 2.1), None, "unclear", "inconclusive", "inconclusive"),
        (Band(0.5, 2), (0.2, 0.0, 0.4), None, "outside", "not reproduced", "disagrees"),
    ],
)
def test_the_stated_rule(test, found, sign, size, at_its_own_setting, elsewhere):
    assert test.judge(finding(*found)) == (sign, size)
    assert verdict(sign, size, own_setting=True) == at_its_own_setting
    assert verdict(sign, size, own_setting=False) == elsewhere


@pytest.mark.parametrize("values", [[0.5], [0.5, math.nan, 0.5], [0.5, 0.5, (0.5, 1)]])
def test_one_seed_a_missing_value_or_a_bound_decides_nothing(values):
    for test in (Effect(0.5), Direction(), Band(0, 1)):
        assert verdict(*test.judge(over_seeds(values)), True) == "inconclusive"


def made_up_claim(task, tested="lihr_rand", scored="steps_to_99", **changes):
    """A claim whose finding is just what it says, so that only the gate can stop it."""

    def measure(evidence):
        evidence.runs(task, lihr.Arm(tested, **changes), "tested", scored)
        evidence.runs(task, lihr.Arm("weight_decay"), "baseline", scored)
        return over_seeds([9, 10, 11])

    return Claim("X1", "Made up", "10", Effect(10), measure, "{:.0f}")


ON_ADD, ON_TEXT = made_up_claim("add"), made_up_claim("text_add", scored="all_acc")
GATE = {
    "fit": (ON_TEXT, "small", "lihr_rand", "train_acc", 0.95, 0.949),
    "fit, at any step": (ON_ADD, "small", "lihr_rand", "best_train_acc", 0.95, 0.949),
    "regime, above": (ON_TEXT, "small", "weight_decay", "all_acc", 0.839, 0.841),
    "regime, below": (ON_TEXT, "paper", "weight_decay", "all_acc", 0.641, 0.639),
    "regime, faster": (ON_ADD, "paper", "weight_decay", "steps_to_99", 7500, 7400),
    "regime, slower": (ON_ADD, "paper", "weight_decay", "steps_to_99", 30000, 30100),
    "regime, censored": (ON_ADD, "paper", "weight_decay", "steps_to_99", 15000, math.nan),
    "rate, above": (ON_ADD, "small", "lihr_rand", "lr", 1e-3, 1.1e-3),
    "rate, below": (ON_ADD, "paper", "weight_decay", "lr", 1e-4, 0.9e-4),
    "forced, leak-free": (
        made_up_claim("text_add", "data_aug", "all_acc"),
        *("paper", "data_aug", "partners", "orbit", "train"),
    ),
    "forced, no room": (
        made_up_claim("max_flow", scored="test_acc"),
        *("small", "weight_decay", "test_acc", 0.949, 0.951),
    ),
}


@pytest.mark.parametrize("case", GATE)
def test_each_condition_of_the_gate_stops_a_made_up_claim(made_up, case):
    claim, profile, method, column, passes, fails = GATE[case]
    passed = judge(claim, made_up(profile, only(method, **{column: passes})))
    assert passed["verdict"] == {"paper": "reproduced", "small": "agrees"}[profile]
    assert passed["reason"] is None
    stopped = judge(claim, made_up(profile, only(method, **{column: fails})))
    assert (stopped["verdict"], stopped["stopped_by"]) == ("not tested", case.split(",")[0])
    assert (stopped["sign"], stopped["size"], stopped["ours"]) == (None, None, 10)


def test_a_baseline_that_never_gets_there_is_counted_and_not_averaged(made_up):
    def changes(own):
        stalls = (own["method"], own["seed"]) == ("weight_decay", 1)
        return {"steps_to_99": math.nan} if stalls else {}

    assert judge(ON_ADD, made_up("paper", changes))["reason"] == (
        "Weight decay on add misses 99% in 1 of 3 runs, and the paper's takes 15,000 steps."
    )


@pytest.mark.parametrize(("group", "why"), [("literal", "must guess"), ("lifted", "into training")])
def test_either_group_forces_the_outcome_out_of_domain(made_up, group, why):
    claim = made_up_claim("text_add", scored="ood_acc")
    found = judge(claim, made_up("small", only("lihr_rand", group=group)))
    assert found["stopped_by"] == "forced"
    assert why in found["reason"]


@pytest.mark.parametrize(("on_the_third", "stopped_by"), [(0.99, None), (0.996, "forced")])
def test_the_room_for_a_gain_is_a_mean_over_its_tasks(made_up, on_the_third, stopped_by):
    def changes(own):
        score = on_the_third if own["task"] == "text_quad" else 1.0
        return {"all_acc": score} if own["method"] == "data_aug" else {}

    assert CLAIMS["L4"].test.claimed == pytest.approx(0.4)
    assert judge(CLAIMS["L4"], made_up("small", changes))["stopped_by"] == stopped_by


def test_a_stopped_row_gives_a_reason_for_each_condition(made_up):
    def changes(settings):
        return {"train_acc": 0.02} if settings["method"] == "lihr_rand" else {"all_acc": 0.99}

    assert judge(ON_TEXT, made_up("small", changes))["reason"] == (
        "LIHR-RAND on text_add as text does not fit its training set in 3 of 3 runs, "
        "with 2% right at worst. "
        "Weight decay on text_add as text scores 99%, and the paper's 74%. "
        "Weight decay on text_add as text scores 99.0%, which leaves no room for the gain."
    )


def test_at_the_papers_own_setting_a_failure_to_fit_is_a_result(made_up):
    assert judge(ON_TEXT, made_up("paper", only("lihr_rand", train_acc=0.02)))["reason"] is None


def test_the_posters_claims_need_models_that_have_finished_learning(made_up):
    for accuracy, stopped_by in [(0.53, None), (0.52, "regime")]:
        evidence = made_up("paper", lambda _, accuracy=accuracy: {"test_acc": accuracy})
        assert judge(CLAIMS["S1"], evidence)["stopped_by"] == stopped_by


@pytest.mark.parametrize(
    ("signs", "verdicts"),
    [
        ({"cnn": -1, "vit": -1}, ["agrees", "agrees", "agrees"]),
        ({"cnn": -1, "vit": 1}, ["disagrees", "disagrees", "agrees"]),
        ({"cnn": 1, "vit": -1}, ["disagrees", "disagrees", "agrees"]),
        ({"cnn": 1, "vit": 1}, ["disagrees", "disagrees", "disagrees"]),
    ],
)
def test_a_general_claim_needs_both_architectures_and_one_on_some_settings_either(
    made_up, signs, verdicts
):
    def changes(own):
        row = dict.fromkeys(["error", "noisy_error"], own["lr"])
        row |= {"worst_inf_normalised": signs[own["model"]] * own["lr"], "test_acc": 0.9}
        return row | {"train_acc": 0.5 if own["lr"] > 0.01 else 1.0}

    evidence = made_up("small", changes)
    found = [judge(CLAIMS[name], evidence) for name in ("S1", "S2", "S3")]
    assert [row["verdict"] for row in found] == verdicts
    assert {row["count"] for row in found} == {48}  # those that do not fit are left out


WITH_A_FIGURE = [
    name
    for name, claim in CLAIMS.items()
    if isinstance(claim.test, Effect) and name not in ("T13", "L8", "L9")  # in no table
]


@pytest.mark.parametrize("name", WITH_A_FIGURE)
def test_the_papers_own_figures_give_its_claim(made_up, name):
    evidence = made_up()
    for claim in [CLAIMS[name], *CLAIMS[name].by_task.values()]:
        found = judge(claim, evidence)
        # Over several comparisons, our geometric mean lies a little off the arithmetic one.
        slack = 0.15 if name == "T14" else 0.05 if name[0] == "T" else 1e-6
        assert found["ours"] == pytest.approx(claim.test.claimed, abs=slack)
        allowed = ("method",) if name == "C8" else ("spread", "forced")
        assert found["verdict"] in ("reproduced", "agrees") or found["stopped_by"] in allowed


@pytest.mark.parametrize(("last", "noted"), [(0.62, False), (0.64, True)])
def test_a_row_says_if_its_runs_were_still_learning(made_up, last, noted):
    evidence = made_up("small", only("lihr_rand", **with_curve([0, 0.2, 0.4, 0.6, last])))
    reason = judge(CLAIMS["L15"].by_task["text_add"], evidence)["reason"]
    assert ("still learning" in (reason or "")) == noted


@pytest.mark.parametrize(
    ("name", "claimed"),
    [("T1", 1 - 6700 / 15000), ("T9", 0.416), ("T14", 0.444), ("L1", 16.867), ("L15", 25.467)],
)
def test_what_the_papers_tables_give(name, claimed):
    assert CLAIMS[name].test.claimed == pytest.approx(claimed, abs=1e-3)


def test_a_headline_is_also_given_with_the_other_denominator():
    assert CLAIMS["T9"].says.endswith("the other takes 72% more")


def test_a_difference_within_the_papers_own_deviations_is_not_judged(made_up):
    assert judge(CLAIMS["T18"], made_up())["stopped_by"] == "spread"
    # 12,000 ± 1,000 against 14,000 ± 5,000, and 47,000 ± 2,000 against 76,000 ± 4,000
    by_task = CLAIMS["T18"].by_task
    assert (by_task["sub"].within_spread, by_task["quad_asym"].within_spread) == (True, False)


def test_the_extra_seeds_count_if_both_arms_have_them_all(made_up):
    extra = profile_of("small").ablation_seeds
    assert judge(CLAIMS["T4"], made_up("small"))["count"] == len(extra) > 3
    for missing, count in [(extra[-1], 3), (0, None)]:

        def changes(settings, missing=missing):
            return None if (settings["method"], settings["seed"]) == ("nso", missing) else {}

        assert judge(CLAIMS["T4"], made_up("small", changes)).get("count") == count


@pytest.mark.parametrize(
    ("on_the_orbit", "outcome", "note"),
    [
        (
            {},
            "reproduced",
            "Leak-free LIHR-MAX misses 99% on quad, so the whole orbit is used there.",
        ),
        (
            None,
            "inconclusive",
            "Leak-free LIHR-MAX misses 99% on quad, and the orbit is not run at this size.",
        ),
    ],
)
def test_where_leak_free_lihr_fails_the_whole_orbit_is_judged(made_up, on_the_orbit, outcome, note):
    def changes(settings):
        if settings["seed"] > 2:
            return None
        if settings.get("partners") == "orbit":
            return on_the_orbit if settings["task"] == "quad" else {"steps_to_99": 1}
        fails = (settings["task"], settings["method"]) == ("quad", "lihr_max")
        return {"steps_to_99": math.nan, "steps": 80000} if fails else {}

    evidence = made_up("paper", changes)
    found = judge(CLAIMS["T9"], evidence)
    assert (found["verdict"], found["reason"]) == (outcome, note)
    most = 1 - (5300 / 8300 * 5300 / 9500 * 80000 / 54000) ** (1 / 3)
    assert judge(CLAIMS["T9"], evidence, partners="train")["at_most"] == pytest.approx(most)


@pytest.mark.parametrize(
    ("on_the_orbit", "outcome", "saved", "reason"),
    [
        (None, "not tested", 0, "and the whole orbit is not run."),
        (6700, "reproduced", 1 - 6700 / 8300, "so the whole orbit is used."),
        (8300, "not reproduced", 0, "The whole orbit gives 0% (0% to 0%; 8 seeds)."),
    ],
)
def test_a_verdict_against_lihr_waits_for_the_whole_orbit(
    made_up, on_the_orbit, outcome, saved, reason
):
    def changes(settings):
        if settings.get("partners") == "orbit":
            return on_the_orbit and {"steps_to_99": on_the_orbit}
        return {"steps_to_99": 8300}

    evidence = made_up("paper", changes)
    found = judge(CLAIMS["T4"], evidence)
    assert (found["verdict"], found["ours"]) == (outcome, pytest.approx(saved))
    assert found["reason"].endswith(reason)
    assert judge(CLAIMS["T4"], evidence, partners="train")["verdict"] == "not reproduced"


@pytest.mark.parametrize(
    ("of_nso", "note"),
    [
        ({"steps_to_fit": 6700}, None),
        ({"steps_to_fit": 6800}, "NSO needs 6,800 steps or more just to fit its training set"),
        ({"steps_to_100": math.nan}, None),
        ({"steps_to_99": 6000}, None),
        (
            {"steps_to_99": 6000, "steps_to_100": math.nan},
            "which LIHR-RAND reaches in 8 of 8 runs before we stop, and its rival in 0.",
        ),
    ],
)
def test_a_row_notes_a_rival_that_fits_late_or_seldom_gets_to_100(made_up, of_nso, note):
    reason = judge(CLAIMS["T4"], made_up("paper", only("nso", **of_nso)), partners="train")[
        "reason"
    ]
    assert note in reason if note else reason is None


def test_a_comparison_on_a_plus_b_is_also_made_on_table_1s_other_tasks(made_up):
    def changes(settings):
        return None if settings["task"] == "quad" else {}

    sizes = [made_up("paper", changes), made_up("small")]
    found = pd.DataFrame(rows(CLAIMS["T5"], sizes, readings=True))
    largest = found.query("reading == 'as claimed'").groupby("task").first()
    assert largest["profile"].to_dict() == dict.fromkeys(["all", "add", "mul"], "paper") | {
        "quad": "small"
    }
    assert list(largest.loc["mul", ["ours", "paper"]]) == pytest.approx([1 - 5300 / 9500] * 2)


def test_text_is_judged_on_the_whole_orbit_and_all_pairs_with_leak_free_beside_it(made_up):
    def changes(settings):
        return {"all_acc": 0.7} if settings.get("partners") == "train" else {"test_acc": 0.0}

    found = pd.DataFrame(rows(CLAIMS["L15"], [made_up("small", changes)], readings=True))
    on_add = found[found["task"] == "text_add"].set_index("reading")["ours"]
    assert on_add.to_dict() == pytest.approx({"as claimed": 25, "leak-free": -5})
    assert found.loc[found["decides"], ["task", "reading", "verdict"]].values.tolist() == [
        ["all", "as claimed", "agrees"]
    ]


@pytest.mark.parametrize(
    ("at_paper", "at_small", "expected"),
    [
        ({}, {}, ("paper", "reproduced")),
        (None, {}, ("small", "agrees")),
        ({"steps_to_99": 1000}, {}, ("paper", "not tested")),
        (None, None, ("small", "not run")),
    ],
)
def test_the_largest_size_that_was_run_decides(made_up, at_paper, at_small, expected):
    sizes = [made_up("paper", lambda _: at_paper), made_up("small", lambda _: at_small)]
    (row,) = rows(CLAIMS["T1"], sizes, readings=False)
    assert (row["profile"], row["verdict"]) == expected


def test_the_closed_gap_is_a_mean_over_both_methods_and_tasks(made_up):
    def changes(settings):
        held_out = {"weight_decay": 0.5, "dropout": 0.52, "sam": 0.56}[settings["method"]]
        unfit = (settings["task"], settings["method"]) == ("triangle_count", "sam")
        return {"train_acc": 0.98 if unfit else 1, "test_acc": held_out}

    assert judge(CLAIMS["L14"], made_up("paper", changes))["ours"] == pytest.approx(4.5)


def timed(seconds, hardware, device):
    run = lihr.Run.__new__(lihr.Run)
    run._curve = [dict.fromkeys(["gradient_passes", "forward_passes", "wall_seconds"], 0)]
    run._curve[0]["cpu_seconds"], run.record = seconds, {"machine": {"device": device}}
    return {"run": run, "hardware": hardware}


@pytest.mark.parametrize(
    ("hardware", "device", "added"),
    [("One", "cpu", 0.1), ("Other", "cpu", math.nan), ("One", "cuda", math.nan)],
)
def test_times_are_compared_on_one_kind_of_cpu_alone(made_up, hardware, device, added):
    runs = {"data_aug": timed(11, hardware, device), "weight_decay": timed(10, "One", device)}
    found = judge(CLAIMS["L12"], made_up("small", lambda settings: runs[settings["method"]]))
    assert found["ours"] == pytest.approx(added, nan_ok=True)


def test_every_run_that_a_verdict_needs_is_planned_by_a_notebook(made_up, tmp_path):
    profile = profile_of("paper")

    def without_extra_seeds(own):
        in_population = own["max_steps"] == profile.curvature.population_steps
        return timed(1, "", "cpu") if in_population or own["seed"] in profile.seeds else None

    evidence = made_up("paper", without_extra_seeds)
    for claim in (claim for claim in CLAIMS.values() if not claim.on_a_toy):
        for each in [claim, *claim.by_task.values()]:
            judge(each, evidence)
    parameters = {"profile": "paper", "overrides": {}, "train": False, "results": tmp_path}
    parameters |= {"device": "cpu", "workers": 1, "fresh_since": 0.0, "backend": "local"}
    planned = set()
    for source in notebook_sources():
        planned |= demand_of(source, parameters).runs.keys()
    assert len(evidence.study.asked) > 250
    assert evidence.study.asked - planned == set()


def test_the_published_ledger_is_what_the_committed_records_give(tmp_path):
    study = lihr.Study("smoke", train=False, results=tmp_path).published("small")
    found, stored = lihr.ledger(study, readings=True), published("ledger")
    assert list(found.query("decides")["claim"]) == list(CLAIMS)
    assert "not run" not in set(found["verdict"])
    # If a claim's arm and its notebook's drift apart, a reading has no runs and so no row.
    expected = {
        (name, task, reading)
        for name, claim in CLAIMS.items()
        for task, own in {"all": claim, **claim.by_task}.items()
        for reading in ["as claimed", *own.readings]
        if not (own.may_leak and reading == "whole orbit")  # run only where it is needed
    }
    assert expected - set(found.set_index(["claim", "task", "reading"]).index) == set()
    stale = "run `lihr publish --profile small --only 11`"
    assert list(found["verdict"]) == list(stored["verdict"]), stale
    for column in ("paper", "ours", "low", "high", "at_least", "at_most"):
        expected = pytest.approx(list(stored[column]), rel=1e-3, abs=1e-6, nan_ok=True)
        assert list(found[column]) == expected, stale


def test_the_ledger_needs_a_study():
    with pytest.raises(ValueError, match="study='small': must be a Study"):
        lihr.ledger("small")
