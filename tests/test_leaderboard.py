"""Notebook 09's recipe and contest, run from its own cells, and what it says of them."""

from types import SimpleNamespace

import jupytext
import pandas as pd
import pytest
import torch
from helpers import PROJECT, published, says, tiny

from lihr_utils.methods.optimizers import rate_factor
from lihr_utils.runs.trainer import Trainer

SMALLER = {"contestants": ["adamw"], "search_trials": 3, "seeds": [1, 0]}
SMALLER |= {"vary_init_std": [1], "vary_lr": [3e-3], "vary_train_fraction": [0.5]}


def is_loop(cell):
    return "def train_by_recipe" in cell.source


def contest(profile, results, train=False, **overrides):
    names = {}
    given = {"profile": profile, "results": results, "train": train, "overrides": overrides}
    for cell in jupytext.read(PROJECT / "notebooks" / "09_beyond_the_paper.py").cells:
        if {"parameters", "plan"} & set(cell.metadata.get("tags", [])) or is_loop(cell):
            exec(cell.source, names)
            names |= given | {"device": "cpu", "workers": 1}
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return contest("small", tmp_path_factory.mktemp("results"))


def since_99(run):
    return run.history[run.history.step >= run.steps_to_grok]


def test_the_recipe_holds_on_the_papers_model_under_fresh_seeds(small):
    fresh = small.fresh
    papers = {"p": 97, "width": 128, "layers": 2, "batch_size": 512, "train_fraction": 0.5}
    for run in fresh.run:
        assert run.settings.items() >= (papers | small.recipe).items()
        assert not {"partners", "validation_fraction"} & run.settings.keys()
        after = since_99(run)
        assert after.test_acc.min() >= 0.99
        assert after.step.max() - after.step.min() >= 1000
        assert set(after.step.diff().dropna()) == {5}
    assert dict(fresh.groupby("task").seed.nunique()) == {"add": 5, "mul": 5}
    earlier = [small.tuning, small.first_attempt, small.search, small.race, small.confirmation]
    assert not set(fresh.seed) & set(pd.concat(earlier).seed)
    median = fresh.groupby("task").steps_to_99.median()
    assert median.max() <= 200
    says("09", f"a median of {median['add']:.0f} steps on $a + b$ and {median['mul']:.0f} on")
    says("README.md", f"a median of {median['add']:.0f} steps on a + b")


def test_the_plain_loop_is_the_recipe(small):
    config = tiny(**small.recipe, batch_size="full", max_steps=90, fixed_budget=True)
    trainer, model = Trainer(config, torch.device("cpu")), tiny().build_model().double()
    trainer.model.double().load_state_dict(model.state_dict())
    trainer.model.scale_embeddings(small.recipe["init_std"])
    trainer.run()
    small.train_by_recipe(model, [trainer.task.splits["train"]] * 90)
    torch.testing.assert_close(model.state_dict(), trainer.model.state_dict(), rtol=0, atol=1e-5)
    for step in range(500):
        assert small.share_of_rate(step) == rate_factor(step, config.settings)


def test_what_the_notebook_says_of_the_constant_rate(small):
    falling, constant = small.every_step.run
    assert falling.history[:81].equals(constant.history[:81])
    assert since_99(falling).test_acc.min() >= 0.99
    after = since_99(constant)
    worst, below = after.loc[after.test_acc.idxmin()], after.test_acc < 0.99
    collapse, *shallow = after[below].groupby((~below).cumsum()).size()
    says(
        "09",
        f"99% at step {constant.steps_to_grok} and is down to {worst.test_acc:.0%}",
        f"at step {worst.step:.0f}. Its training accuracy",
        f"drops to {worst.train_acc:.0%} with it",
        f"The collapse lasts {collapse} steps",
        "last {} steps and {},".format(*shallow),
    )
    assert len(shallow) == 2


def test_what_the_notebook_says_of_lihr_in_the_recipe(small):
    add, mul = published("recipe_lihr").itertuples()
    says("09", f"it takes {-mul.saving:.0%} more steps", f"it takes {-add.saving:.0%} more, with")
    assert (mul.task, mul.later, mul.seeds) == ("mul", 5, 5)
    assert mul.high < 0
    assert add.low < 0 < add.high
    runs = small.with_lihr
    assert set(runs.sigma) == {small.chosen["Muon + LIHR"]["sigma"]}
    assert (set(runs.partners), set(runs.alpha)) == ({"train"}, {0.2})
    assert set(runs.steps - runs.steps_to_99) == {50}
    (slipped,) = runs[runs.held.eq(False)].itertuples()
    assert slipped.task == "add"
    assert slipped.run.history.query(f"step > {slipped.steps_to_99}").test_acc.min() > 0.985


def test_what_the_notebook_says_of_the_quadratic(small):
    runs = small.quadratic
    assert list(runs.steps) == [400] * 3
    assert 0.37 < runs.best_test_acc.max() < 0.38
    assert runs.train_acc.between(0.64, 0.69).all()
    says("09", f"They end at {runs.test_acc.min():.0%} to {runs.test_acc.max():.0%}")


def test_what_the_notebook_says_of_the_tuning(small):
    tuning, (steady, slipped) = small.tuning, small.first_attempt.run
    assert set(tuning.validation_fraction) == {0.1}
    assert list(tuning.held[tuning.arm == "1"]) == [1] * 8
    assert tuning.run.iloc[-1].settings.items() >= small.recipe.items()
    assert list(small.first_attempt.held) == [1, 0]
    says(
        "09",
        f"at step {steady.steps_to_grok} and stayed until step {steady.history.step.max()}",
        f"at step {slipped.steps_to_grok}, and then",
        f"slipped to {since_99(slipped).test_acc.min():.1%}",
    )


def test_the_search_is_equal_and_no_trial_meets_a_held_out_input(small):
    search = small.search
    assert list(search.groupby("arm").id.nunique()) == [12] * 12
    assert set(search.max_steps) == {1000}
    assert set(search.partners.dropna()) == {"train"}
    held_out = small.study.profile.config("add", "weight_decay", 0).build_task().is_held_out
    for task in {run.config.build_task() for run in search.run}:
        assert not held_out(torch.cat([task.train_inputs, task.test_inputs])).any()

    for label in list(small.entries)[::2]:
        alone = small.candidates(small.entries[label], 12)
        finer = small.candidates(small.entries[f"{label} + LIHR"], 24)
        assert all(0.002 <= each.pop("sigma") <= 0.04 for each in finer)
        assert finer[:12] == alone
        assert len({each["lr"] for each in alone}) == 12


def test_a_seed_that_misses_ranks_below_any_that_got_there(small):
    steps = {
        "c": (10, None),
        "e": (None, None),
        "b": (900, 900),
        "d": (None, None),
        "a": (100, 300),
    }
    runs = pd.DataFrame(
        {"arm": arm, "steps_to_99": each, "best_test_acc": 0.5 if arm == "e" else 0.8}
        for arm, own in steps.items()
        for each in own
    )
    assert list(small.ranked(runs.assign(held=0, seconds_to_99=1.0)).index) == list("abcde")


def test_each_stage_waits_for_the_whole_of_the_one_before(tmp_path):
    waiting = contest("smoke", tmp_path, **SMALLER)
    assert (len(waiting.search), len(waiting.race), len(waiting.confirmation)) == (6, 0, 0)

    done = contest("smoke", tmp_path, train=True, **SMALLER)
    for label, trials in done.search.groupby("arm"):
        best = max(trials.run, key=lambda run: run.history["test_acc"].max()).settings
        _, raced = (run.settings for run in done.race.run[done.race.arm == label])
        assert raced["split_seed"] == best["split_seed"] != raced["seed"]
        assert "validation_fraction" not in raced
        assert all(raced.get(name) == best.get(name) for name in ("lr", "weight_decay", "sigma"))
    assert set(done.confirmation.method) == {"weight_decay", "lihr_rand"}
    assert set(done.confirmation.seed) == {2, 3}

    finer = contest("smoke", tmp_path, **SMALLER | {"search_trials": 4})
    assert (list(finer.search.status).count("not run"), len(finer.race)) == (2, 0)


def test_what_the_notebook_says_of_the_search_and_the_race(small):
    search, race = small.search, small.race
    steady = search[(search.optimizer == "muon") & (search.held == 1)]
    assert steady.lr.max() < 0.007
    says("09", f"those took {steady.steps_to_99.min():.0f} steps or more")
    assert (search.held == 1).sum() < search.steps_to_99.count() / 5
    assert search.steps_to_99[search.optimizer == "ortho_grad"].isna().all()
    highest = search.groupby("arm").lr.max()
    at_the_edge = {label for label, own in small.chosen.items() if own["lr"] == highest[label]}
    assert at_the_edge == {"Muon", "Muon + LIHR", "Norm clipping + LIHR"}

    board, muon = published("leaderboard").set_index("arm"), race.steps_to_99[race.arm == "Muon"]
    says("09", f"{board.index[0]} is first, at {muon.mean():.0f} ± {muon.std():.0f} steps")
    assert (race.held != 1).all()
    assert board.later["Muon + LIHR"] == 3
    assert board.sooner["Grokfast + LIHR"] == board.sooner["Norm clipping + LIHR"] == 3
    assert board.missed["Tuned AdamW"] == 1


def test_what_the_notebook_says_of_the_confirmation(small):
    table = published("confirmation")
    mul = table[table.task == "mul"]
    muon, clipped = mul[mul.arm == "Muon"], mul[mul.arm.str.startswith("Norm clipping")]
    assert (list(muon.held), list(clipped.held)) == ([0, 0, 0], [1, 1, 1])
    watched = small.confirmation.steps - small.confirmation.steps_to_99
    says(
        "09",
        f"after a median of {muon.steps_to_99.median():.0f} steps",
        f"the worst to {muon.lowest_after_99.min():.0%}",
        f"takes {clipped.steps_to_99.median():.0f} steps",
        f"for the {watched.min():.0f} steps that we watched",
        f"a median of {clipped.steps_to_95.median():.0f} steps to 95% in our code",
    )
    crashes = []
    for run in small.confirmation.run[small.confirmation.arm == "Muon"]:
        after = run.history[run.history["step"] >= run.steps_to_grok]
        crashes += list(after.nsmallest(1, "test_acc").query("test_acc < 0.5").train_acc)
    assert len(crashes) == 3
    assert max(crashes) < 0.6
    by_arm = table.groupby("arm")[["lowest_after_99", "steps_to_99"]].min()
    assert (by_arm.loc["Muon + LIHR"] > by_arm.loc["Muon"]).all()


def test_what_the_notebook_says_of_lihrs_gain(small):
    gain = published("lihr_gain").set_index(["setting", "value"])
    usual, fast = gain.loc["lr", 0.001], gain.loc["lr", 0.01]
    starts = published("small_init")["mean"]
    says(
        "09",
        f"{usual.saving:.0%} of them at the usual settings",
        f"{gain.saving['train_fraction', 0.4]:.0%} with the least data",
        f"only {fast.weight_decay:.0f} steps at a rate of 0.01",
        f"LIHR's {usual.lihr_rand:,.0f} at the usual 0.001",
        f"from {starts[0]:,.0f} to {starts[1]:,.0f}",
    )
    assert gain.saving["init_std", 0.02] <= 0 < gain.saving["lr", 0.003]
    by_rate = small.swept[small.swept.setting == "lr"].groupby(["value", "method"])
    held = by_rate.held.sum()
    assert held[0.01, "weight_decay"] == 0
    assert held[0.003, "lihr_rand"] > held[0.003, "weight_decay"]
    assert by_rate.steps_to_99.count()[0.01, "lihr_rand"] == 1
    quad = small.started.query("task == 'quad'").pivot(index="seed", columns="arm", values="steps")
    assert (sum(quad.Small < quad.Usual), sum(quad.Small > quad.Usual)) == (1, 1)
