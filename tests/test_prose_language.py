"""Notebooks 05 and 06 say in words what their committed tables and runs hold."""

import pandas as pd
import pytest
from helpers import published, says
from scipy.stats import ttest_rel

import lihr_utils as lihr

PLAIN, LIHR = "Weight decay", "LIHR-RAND"
BASELINES = [PLAIN, "SAM", "NSO"]
COMMUTING = ["text_add", "text_mul", "text_quad"]
ARITHMETIC = [*COMMUTING, "text_sub", "text_div", "text_quad_asym"]
GRAPHS = ["triangle_count", "shortest_distance", "node_degree", "max_flow", "cycle_check"]


def scores(column, tables=("table_2", "table_5")):
    """A row for each arm, and a column for each task."""
    return pd.concat(map(published, tables)).pivot(index="arm", columns="task", values=column)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return lihr.Study("small", train=False, results=tmp_path_factory.mktemp("results"))


def held_out_curves(study, tasks, arm):
    """In percent, with a row for each step and a column for each task and seed."""
    curves = lihr.curves(study.runs(tasks, arm, stored_only=True)).query("split == 'test'")
    return 100 * curves.pivot(index="step", columns=["task", "seed"], values="accuracy")


def test_06_the_small_llama_has_the_papers_gap_to_close():
    ours, paper = scores("accuracy")[ARITHMETIC], scores("paper")[ARITHMETIC]
    says("06", "within 2 points of the paper on all six tasks", "at least 98% of its training")
    assert ((ours - paper).loc[BASELINES].abs() < 2).all(axis=None)
    assert ((ours.loc[BASELINES] - ours.loc["(Memoriser)"]).abs() < 2.5).all(axis=None)
    assert (published("runs_06").query("task in @ARITHMETIC")["train_acc"] >= 0.98).all()


def test_06_the_gain_under_the_papers_protocol():
    ours = scores("accuracy")[ARITHMETIC]
    add, augmented = ours["text_add"], ours.loc["Data augmentation, orbit"]
    says("06", f"from {add[PLAIN]:.0f}% of all pairs to {add[f'{LIHR}, orbit']:.1f}%")
    assert augmented.min() > 95
    for arm in ("LIHR-RAND, orbit", "LIHR-MAX, orbit"):
        assert (ours.loc[arm] <= augmented).all()
        assert list(ours.loc[arm] > 90) == ["quad" not in task for task in ARITHMETIC]


def test_06_without_the_leak():
    held_out = scores("test_acc", ["leak_free"])
    add, trivial = held_out["text_add"], held_out.index.str.startswith("(")
    says("06", f"gets {add[LIHR]:.0f}% of the held-out pairs right")
    says("06", f"and weight decay {add[PLAIN]:.0f}%", "the memoriser by more than 3 points")
    assert (held_out[~trivial] - held_out[trivial].max() < 3).all(axis=None)
    says("06", "no method gets more than 6% right")
    assert (scores("no_twin_acc", ["leak_free"])[COMMUTING][~trivial] < 6).all(axis=None)
    lost = held_out.loc[PLAIN, COMMUTING] - held_out[COMMUTING]
    assert (lost.loc[["NSO", "Data augmentation"]] < 2.5).all(axis=None)
    assert (lost.loc[[LIHR, "LIHR-MAX", "GrokTransfer"]] > 10).all(axis=None)


def test_06_the_curves(study):
    augmented = held_out_curves(study, ARITHMETIC, lihr.Arm("data_aug", partners="orbit"))
    says("06", "within 250 steps")
    assert (augmented.loc[800] - augmented.loc[250] < 3).all()
    rising = ["text_sub", "text_div", "text_quad"]
    mixed = held_out_curves(study, rising, lihr.Arm("lihr_rand", partners="orbit"))
    assert (mixed.loc[800] > mixed.loc[600]).all()


def test_06_with_more_time(study):
    plain, mixed = (
        held_out_curves(study, "text_add", lihr.Arm(method, max_steps=8 * 800))
        for method in ("weight_decay", "lihr_rand")
    )
    last = mixed.iloc[-1]
    says("06", "pass 80% in all three seeds, and weight decay in one", "by step 3,200")
    says("06", f"ends between {last.min():.0f}% and {last.max():.0f}%", "stays at 48% in two seeds")
    assert list(last > 80) == [True] * 3
    assert sorted(plain.iloc[-1].round()) == [48, 48, 100]
    assert mixed.loc[3200:].min(axis=None) > 50 > plain.loc[:3200].max(axis=None)


def test_06_small_orbits():
    table = published("orbit_sizes").set_index(["arm", "task_title"])
    (whole, cut), sizes = (
        table.loc["α = 0.5", column][["a × b", "a × b, small group"]]
        for column in ("mean", "orbit")
    )
    says("06", f"With {sizes.iloc[1]} pairs in an orbit in place of {sizes.iloc[0]}")
    says("06", f"falls from {whole:.0f}% to {cut:.0f}%", "all four rows above 90%")
    assert list(table.loc["α = 0.8", "mean"] > 90) == [True] * 4
    assert table.loc["α = 0.5", "mean"].filter(like="ab").max() < cut


def test_06_graphs():
    fit, held_out = scores("train_acc")[GRAPHS], scores("test_acc")[GRAPHS]
    gaps, augmented = fit - held_out, held_out.loc["Data augmentation"]
    says("06", f"end {gaps.loc[PLAIN, 'triangle_count']:.0f} points lower")
    says("06", f"our gap is {gaps.loc[PLAIN, 'shortest_distance']:.0f} points")
    assert ((gaps.loc[PLAIN] - gaps.loc[["Dropout", "SAM"]])[GRAPHS[:2]] < 3).all(axis=None)
    degree = held_out["node_degree"]
    says("06", f"from {degree[PLAIN]:.0f}% to {degree['Data augmentation']:.0f}%")
    assert (augmented > held_out.loc[BASELINES].max()).all()
    assert (held_out.loc[[LIHR, "LIHR-MAX"]] - augmented < 1).all(axis=None)
    trivial = held_out.index.str.startswith("(")
    clearly = held_out[~trivial].max() > held_out[trivial].max() + 5
    assert list(clearly.index[clearly]) == ["shortest_distance", "node_degree"]
    fitted = fit.loc[["Data augmentation", LIHR, "LIHR-MAX"]].max() >= 95
    assert list(fitted.index[fitted]) == ["cycle_check"]
    says("06", f"LIHR-MAX on distance at {fit.loc['LIHR-MAX', 'shortest_distance']:.0f}%")


def test_05_the_table():
    large, fit, held_out = (scores(f"{part}_acc", ["table_6"]) for part in ("ood", "train", "test"))
    lifted, best = large.index.str.contains("lifted"), "LIHR-RAND, lifted orbit"
    assert set(large["text_add"][~lifted].round()) == {3}
    says("05", "gets 3% right", f"LIHR-RAND reaches {large.loc[best, 'text_add']:.0f}%")
    commonest = scores("all_acc").loc["(Majority class)", COMMUTING]
    assert list(commonest.round()) == [3, 6, 6]
    says("05", "scores 3% on addition, and 6% on the other two")
    assert (large[~lifted] < commonest + 0.2).all(axis=None)
    behind = ((fit + held_out) / 2 - large)[lifted]
    assert (behind.drop(best).abs() < 5).all(axis=None)
    assert list(behind.loc[best] < 5) == [True, True, False]
    says("05", "but for the last row's quadratic")
    distances = (large - scores("paper", ["table_6"])).abs().filter(like=LIHR, axis=0)
    assert list(distances.idxmin()[:2]) == [best, best]


def test_05_the_maps(study):
    def quarters(task, **changes):
        run = study.runs(task, lihr.Arm("lihr_rand", **changes), [0], stored_only=True)
        right = lihr.answers(run).pivot(index="a", columns="b", values="correct").to_numpy()
        return right.reshape(2, 31, 2, 31).swapaxes(1, 2).reshape(4, 31, 31)

    for task in COMMUTING:
        inside, *outside = quarters(task, group="lifted")
        assert min((each == inside).mean() for each in outside) > 0.8
    inside, above, beside, _ = quarters("text_add", partners="orbit")
    assert min(inside.mean(), above.diagonal().mean(), beside.diagonal().mean()) > 0.8


def test_06_a_graphs_partner(study):
    held_out = published("graph_partners").pivot(index="alpha", columns="partners", values="mean")
    assert published("graph_partners").training_mean.max() < 95
    plain = scores("test_acc").loc[PLAIN, "node_degree"]
    assert list(held_out.stack().loc[lambda each: each > plain + 10].index) == [(0.8, "train")]
    says("06", f"decay's {plain:.0f}%, to {held_out.train[0.8]:.0f}%")
    says("06", f"it gets {held_out.same_length[0.8]:.0f}%")
    lead = held_out.train - held_out.same_length
    says("06", f"leads by {lead[0.2]:.0f} and {lead[0.4]:.0f} points")
    for alpha in (0.2, 0.4):
        arms = (lihr.Arm("lihr_rand", alpha=alpha, partners=rule) for rule in held_out)
        pair = (study.runs("node_degree", arm, stored_only=True).test_acc for arm in arms)
        assert ttest_rel(*pair).pvalue > 0.05
