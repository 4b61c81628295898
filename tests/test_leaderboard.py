from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from lihr_utils.profiles import load_profile
from lihr_utils.report import leaderboard_views as views
from lihr_utils.report.leaderboard import CONTESTANTS, SIGMAS, Leaderboard, candidates, standing
from lihr_utils.report.toy_problems import diagonal_networks
from lihr_utils.study.grid import Arm
from lihr_utils.study.study import Study

SMALLER = {"contestants": ["adamw"], "search_trials": 3, "seeds": [1, 0]}


def run(steps, best=1.0):
    return SimpleNamespace(
        steps_to_grok=steps,
        steps_to=lambda *_: steps,
        history=pd.DataFrame({"test_acc": [0.1, best, float("nan")]}),
        status="censored",
        record={"outcome": {"steps": 1000}},
    )


@pytest.mark.parametrize("contestant", CONTESTANTS.values(), ids=CONTESTANTS)
def test_candidates_lie_in_their_ranges_and_differ_by_sigma_alone(contestant):
    alone, with_lihr = candidates(contestant, False, 12), candidates(contestant, True, 24)
    assert len({each["lr"] for each in alone}) == 12
    for plain, noisy in zip(alone, with_lihr, strict=False):
        assert SIGMAS[0] <= noisy.pop("sigma") <= SIGMAS[1]
        assert plain == noisy
        assert contestant.rates[0] <= plain["lr"] <= contestant.rates[1]
        assert ("weight_decay" in plain) == (contestant.settings["optimizer"] != "norm_clip")


def test_every_entry_has_the_same_budget_and_no_trial_meets_a_held_out_input(tmp_path):
    board = Leaderboard(Study("small", train=False, results=tmp_path))
    assert len(board.entries) == 12
    held_out = board.study.profile.config("add", "weight_decay", 0).build_task().is_held_out
    for entry in board.entries:
        grid = board.search(entry)
        configs = [config for cell in grid.cells() for config in grid.configs(*cell)]
        assert len({config.run_id for config in configs}) == board.sizes.search_trials
        assert {config.max_steps for config in configs} == {board.sizes.search_steps}
        assert {config.settings.get("partners", "train") for config in configs} == {"train"}
        for task in {config.build_task() for config in configs}:
            assert not held_out(torch.cat([task.train_inputs, task.test_inputs])).any()


def test_a_censored_seed_ranks_below_any_that_got_there():
    order = [
        [run(100), run(300)],
        [run(900), run(900)],
        [run(10), run(None, 0.9)],
        [run(None, 0.8), run(None, 0.8)],
        [run(None, 0.5), run(None, 0.5)],
    ]
    assert sorted([*order[2:], *order[:2]], key=standing) == order


@pytest.mark.parametrize(
    ("steps", "text"), [([300, None, 100], "300"), ([300, None, None], "> 1,000")]
)
def test_a_median_needs_most_seeds(steps, text):
    assert views.median_steps(list(map(run, steps)), 0.99) == text


def test_a_pace_says_how_long_accuracy_was_watched_and_how_far_it_fell():
    def run(accuracies, held):
        return SimpleNamespace(
            record={"outcome": {"held": held}},
            history=pd.DataFrame({"step": [0, 10, 20, 30], "test_acc": accuracies}),
            steps_to_grok=10,
            steps_to=lambda accuracy, split: 10,
        )

    text = views._pace([run([0, 1, 1, 1], True), run([0, 1, 0.4, 1], False)])
    assert text.endswith(
        "1 of 2 seeds stay there for the next 20 steps, and the worst falls to 40%."
    )


def test_each_stage_waits_for_the_whole_of_the_one_before(tmp_path):
    def board(**changes):
        return Leaderboard(Study("smoke", SMALLER | changes, True, "cpu", 1, tmp_path))

    first = board()
    assert (first.race().arms, first.recipe(), first.confirmation().arms) == ([], None, [])
    first.study.run("search", first.search())
    assert first.recipe() is None
    first.study.run("race", first.race())
    for entry in first.entries:
        best = max(first.trials(entry), key=lambda trial: trial.history["test_acc"].max())
        _, raced = first.runs(entry)
        assert raced.settings["split_seed"] == best.settings["split_seed"] != raced.settings["seed"]
        assert "validation_fraction" not in raced.settings
        assert all(raced.settings[name] == best.settings[name] for name in entry.candidates[0])
    assert [arm.method for arm in first.confirmation().arms] == ["weight_decay", "lihr_rand"]
    assert first.confirmation().seeds == [2, 3]

    finer = board(search_trials=4)
    assert finer.recipe() is None
    assert set(views.race_table(finer)["Steps to 99%"]) == {"not run"}


def test_a_missing_arm_is_marked_beside_one_that_has_run(tmp_path):
    study, arms = (
        Study("smoke", {}, True, "cpu", 1, tmp_path),
        [Arm("weight_decay"), Arm("lihr_rand")],
    )
    study.run("one", study.grid(["add"], arms[:1]))
    (axes,) = views.sweep_plot(study.grid(["add"], arms), {"lr": {1e-3: arms}}).axes
    (mark,) = axes.texts
    assert mark.get_text() == "not run"
    assert axes.lines[0].get_xdata()[0] < 0 < mark.get_position()[0]


def test_the_diagonal_networks_fit_and_their_hessian_is_autograds():
    toy = diagonal_networks(load_profile("smoke").curvature)
    assert len(toy.u) > 0
    assert ((toy.u * toy.v) @ toy.X.T - toy.y).abs().max() < 0.05
    u, v = toy.u[0] + 0.1, toy.v[0]  # off the minimum, where the residual counts too
    expected = torch.autograd.functional.hessian(
        lambda w: (toy.X @ w.view(2, -1).prod(dim=0) - toy.y).square().mean() / 2, torch.cat([u, v])
    )
    torch.testing.assert_close(toy.hessian(u, v), expected)
