import math
from types import SimpleNamespace

import pandas as pd
import pytest

from lihr_utils.claims.ledger import TOPICS, Row, effects_plot
from lihr_utils.claims.rule import Band, Claim, Direction, Effect
from lihr_utils.profiles import load_profile
from lihr_utils.study.intervals import PERCENT, Finding, over_seeds
from lihr_utils.study.paper import paper_mean, paper_tasks

CLAIMS = {claim.name: claim for topic in TOPICS.values() for claim in topic.claims()}


def run(steps, status="censored", fitted=None, seed=0, **last):
    """A run that groks at `steps`, or never if that is None. `last` is its last evaluation."""
    return SimpleNamespace(
        steps_to=lambda accuracy, split="test": steps if split == "test" else fitted,
        status=status,
        settings={"max_steps": 1000, "seed": seed},
        record={"outcome": {"steps": 50 if status == "diverged" else steps or 1000}},
        history=pd.DataFrame([last]),
    )


def finding(mean, low, high):
    return Finding(mean, mean, low, high, 3)


def test_a_missing_value_decides_nothing():
    found = over_seeds([0.5, math.nan, 0.5])
    assert found.text(PERCENT) == "undetermined (3 seeds)"
    assert {test.judge(found) for test in (Effect(0.5), Direction(), Band(0, 1))} == {
        "inconclusive"
    }


@pytest.mark.parametrize(
    ("test", "found", "verdict"),
    [
        (Effect(0.6), (0.46, 0.01, 0.9), "reproduced"),
        (Effect(0.6), (0.89, 0.8, 1.0), "reproduced"),
        (Effect(0.6), (0.91, 0.8, 1.0), "same direction"),
        (Effect(0.6), (0.44, 0.3, 0.58), "same direction"),
        (Effect(0.6), (0.6, -0.01, 1.2), "inconclusive"),
        (Effect(0.6), (0.1, -0.1, 0.31), "inconclusive"),
        (Effect(0.6), (0.1, -0.1, 0.29), "not reproduced"),
        (Effect(0.6), (0.0, 0.0, 0.0), "not reproduced"),
        (Effect(-0.6), (-0.5, -0.9, -0.1), "reproduced"),
        (Effect(-0.6), (0.5, 0.1, 0.9), "not reproduced"),
        (Effect(5, none=1), (2.0, 1.1, 2.9), "same direction"),
        (Effect(5, none=1), (1.5, 0.9, 2.1), "not reproduced"),
        (Direction(), (0.2, 0.1, 0.3), "reproduced"),
        (Direction(), (0.1, -0.1, 0.3), "inconclusive"),
        (Direction(-1), (0.2, 0.1, 0.3), "not reproduced"),
        (Band(0.5, 2), (1.0, 0.6, 1.4), "reproduced"),
        (Band(0.5, 2), (1.8, 1.5, 2.1), "inconclusive"),
        (Band(0.5, 2), (0.2, 0.0, 0.4), "not reproduced"),
    ],
)
def test_the_stated_rule(test, found, verdict):
    assert test.judge(finding(*found)) == verdict


@pytest.mark.parametrize("claim", CLAIMS.values(), ids=CLAIMS)
def test_a_reduced_size_never_earns_reproduced(claim):
    for value in (getattr(claim.test, "claimed", 0), -1, 1):
        found = finding(value, value, value)
        if claim.test.judge(found) == "reproduced":
            assert claim.verdict(found, "small") == "same direction"
            assert (claim.verdict(found, "paper") == "reproduced") == claim.like_for_like
            return
    pytest.fail("nothing could reproduce this claim")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("T1", "55% (the other takes 124% more)"),  # 6,700 and 15,000
        ("T9", "42% (the other takes 72% more)"),
        ("T11", "40% (the other takes 76% more)"),
        ("T14", "44% (the other takes 85% more)"),
        ("L1", "16.9"),
        ("L6", "28.1"),
    ],
)
def test_what_the_papers_tables_give(name, text):
    assert CLAIMS[name].tables == text


class Size:
    """Stands for a profile's evidence, with these steps by method, partners and seed."""

    def __init__(self, name, steps):
        self.name, self.steps, self.profile = name, steps, SimpleNamespace(ablation_seeds=None)

    def runs(self, task, arm, seeds=None):
        own = self.steps[arm.method, arm.changes.get("partners")]
        return [run(steps, seed=seed) for seed, steps in enumerate(own)]

    def find(self, measure, **reading):
        try:
            return measure(self, **reading)
        except KeyError:
            return None


def test_a_row_pairs_seeds_prefers_the_full_size_and_names_what_would_change_it():
    plain = {("weight_decay", None): [1000, 500, 800]}
    paper = Size("paper", plain | {("lihr_rand", None): [400, 210, 300]})
    small = {("lihr_rand", None): [990, 510, 800], ("lihr_rand", "orbit"): [500, 250, 400]}
    small = Size("small", plain | small)
    cells = Row(CLAIMS["T1"], [paper, small]).cells()
    assert cells["Ours at paper"] == "60% (54% to 65%; 3 seeds)"
    assert cells["Verdict"] == "reproduced, at paper"
    assert cells["Other readings"] == (
        "At small: not reproduced. At small, with whole-orbit partners, which leak: "
        "same direction, 50% (50% to 50%; 3 seeds)."
    )
    assert Row(CLAIMS["T1"], [paper]).other_readings[0].startswith("Not tried with whole-orbit")
    nothing = Size("paper", {})
    assert Row(CLAIMS["T1"], [nothing, small]).cells()["Verdict"] == "not reproduced, at small"
    assert Row(CLAIMS["T1"], [nothing, Size("small", plain)]).cells()["Verdict"] == "not run"


class AsInThePaper:
    """Evidence whose runs and measurements, under both seeds, are the paper's own figures."""

    profile = load_profile("paper")
    sizes = profile.curvature

    def runs(self, task, arm, seeds=None):
        if task in paper_tasks(4):
            steps = paper_mean(4, task, arm.method)
            if alpha := arm.changes.get("alpha") or (arm.label == "α = 1" and 1.0):
                steps = paper_mean(7, task, "lihr_rand", alpha)
            return [run(steps, fitted=steps / 2.3, seed=seed) for seed in (0, 1)]
        share = (paper_mean(2, task, arm.method) or paper_mean(5, task, arm.method) or 0) / 100
        gap = {"shortest_distance": 0.29, "triangle_count": 0.43}.get(task, 0)
        return [run(None, test_acc=share, train_acc=share + gap)] * 2

    def values(self, measure, runs, steps=None, /, direction=None, **_):
        # The runs on a + b are told apart by their steps in Table 4.
        gap, bound = {15000: (1.28, 0.53), 8300: (0, 0.06 / 0.86), 6700: (0.01, 0.06)}.get(
            runs[0].steps_to(0.99), (0, 0)
        )
        row = {"gap": gap, "each_w": bound, "compression": 1.38}
        row |= {"trace": 4.8, "loss": 9.8} if direction == "different" else {"trace": 1, "loss": 1}
        row |= {"trace_stderr": 0, "loss_stderr": 0, "all_seconds": 10, "coreset_seconds": 1}
        return pd.DataFrame([row] * 2)


WITH_A_FIGURE = [
    n for n, c in CLAIMS.items() if isinstance(c.test, Effect) and n not in ("T13", "L10")
]


@pytest.mark.parametrize("name", WITH_A_FIGURE)
def test_the_papers_own_figures_reproduce_its_claim(name):
    claim = CLAIMS[name]
    found = claim.measure(AsInThePaper())
    # Over several tasks, our geometric mean lies a little above the paper's arithmetic one.
    assert found.least == pytest.approx(claim.test.claimed, abs=0.05 if name[0] == "T" else 1e-6)


@pytest.mark.parametrize(
    ("cpu", "text"), [("One", "10% (10% to 10%; 2 seeds)"), ("Other", "undetermined (2 seeds)")]
)
def test_times_are_compared_on_one_kind_of_cpu_alone(cpu, text):
    def runs(task, arm):
        name, seconds = (cpu, 11) if arm.method == "data_aug" else ("One", 10)
        record = {"machine": {"hardware": name}, "earlier_machines": []}
        return [SimpleNamespace(record=record, _cost={"cpu_seconds": seconds})] * 2

    assert CLAIMS["L12"].measure(SimpleNamespace(runs=runs)).text(PERCENT) == text


def test_a_reading_without_the_quadratics_is_offered_where_other_tasks_remain():
    def runs(task, arm, seeds=None):
        return [run(800 if arm.method == "nso" else None if task == "quad" else 200)]

    evidence, name = SimpleNamespace(runs=runs), "the quadratics left out"
    claim = CLAIMS["T9"]
    assert claim.measure(evidence).least == -math.inf
    assert claim.measure(evidence, **claim.readings[name]).least == pytest.approx(0.75)
    assert [name in CLAIMS[other].readings for other in ("T1", "T15", "T18")] == [0, 0, 1]


@pytest.mark.parametrize(("reading", "gain"), [("arithmetic alone", 25.47), ("graphs alone", 8.27)])
def test_a_gain_splits_by_the_kind_of_task(reading, gain):
    found = CLAIMS["L1"].measure(AsInThePaper(), **CLAIMS["L1"].readings[reading])
    assert found.least == pytest.approx(gain, abs=0.01)  # from Table 2 of the paper


def test_the_closed_gap_is_a_mean_over_both_methods_and_tasks():
    def runs(task, arm):
        held_out = {"weight_decay": 0.5, "dropout": 0.52, "sam": 0.56}[arm.method]
        train = 0.98 if (task, arm.method) == ("triangle_count", "sam") else 1
        return [run(None, train_acc=train, test_acc=held_out)] * 2

    assert CLAIMS["L14"].measure(SimpleNamespace(runs=runs)).least == pytest.approx(4.5)


def test_a_band_is_stated_in_its_row():
    claim = Claim("X1", "Error", "2%", Band(-math.inf, 0.1), lambda _: None, PERCENT)
    assert Row(claim, [Size("paper", {})]).cells()["Claim"] == "X1. Error (holds up to 10%)"


@pytest.mark.parametrize(
    ("found", "marks"),
    [
        ((0.5, 0.5, 0.2, 0.8), {("o", 0.5, "filled")}),
        ((0.5, 0.5, -3, 0.8), {("o", 0.5, "filled"), ("<", -1, "open")}),
        ((2.5, 2.5, 1, 4), {(">", 2, "filled"), (">", 2, "open")}),
        ((0.5, 3, 0.2, 3), {(">", 0.5, "filled"), (">", 2, "open")}),
        ((-2, 3, -9, 3), {("<", -1, "open"), (">", 2, "open")}),
    ],
)
def test_the_figure_marks_what_its_edge_cuts_off(found, marks):
    sizes = [Size("paper", {}), Size("small", {})]
    row = Row(Claim("X1", "Gain", "1", Effect(1), lambda _: Finding(*found, 3), PERCENT), sizes)
    ledger = SimpleNamespace(rows=lambda: [row], sizes=sizes)
    assert marks == {
        (line.get_marker(), *line.get_xdata(), "open" if line.get_mfc() == "white" else "filled")
        for line in effects_plot(ledger).axes[0].lines
        if line.get_marker() != "None"
    }


def test_the_figure_draws_no_interval_for_what_is_undetermined():
    sizes, unknown = [Size("paper", {}), Size("small", {})], over_seeds([math.nan] * 3)
    row = Row(Claim("X1", "Gain", "1", Effect(1), lambda _: unknown, PERCENT), sizes)
    (axes,) = effects_plot(SimpleNamespace(rows=lambda: [row], sizes=sizes)).axes
    assert [text.get_text() for text in axes.texts] == ["undetermined"] * 2
    assert [line.get_xdata()[0] for line in axes.lines] == [0, 1]  # the two guides
