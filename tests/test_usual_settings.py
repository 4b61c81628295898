"""Betas, SGD, schedules, clipping, a full batch and the accuracy at which to stop."""

import pytest
import torch
from helpers import assert_identical, sweep, tiny, train
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LinearLR, SequentialLR

import lihr_utils as lihr
from lihr_utils.backends import open_backend
from lihr_utils.methods.optimizers import OPTIMIZERS, rate_factor
from lihr_utils.runs.sweep import Plan
from lihr_utils.runs.trainer import Trainer

CPU = torch.device("cpu")
CHANGES = [{"betas": (0.8, 0.9)}, {"grad_clip": 0.1}, {"warmup_steps": 5}, {"schedule": "cosine"}]
DECAYS = {
    "constant": lambda optimizer: LinearLR(optimizer, 1, 1),
    "linear": lambda optimizer: LinearLR(optimizer, 1, 0, total_iters=8),
    "cosine": lambda optimizer: CosineAnnealingLR(optimizer, 8),
    "halving": lambda optimizer: ExponentialLR(optimizer, 0.5 ** (1 / 50)),
}


@pytest.mark.parametrize("schedule", DECAYS)
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_a_run_equals_a_plain_loop_with_pytorchs_own_parts(name, schedule):
    own = {"betas": (0.5, 0.7)} if name == "adamw" else {}
    config = tiny(optimizer=name, schedule=schedule, warmup_steps=4, max_steps=12, **own)
    config = config.replace(grad_clip=0.2, batch_size="full")
    task, model, trainer = config.build_task(), config.build_model().double(), Trainer(config, CPU)
    trainer.model.double()
    trainer.run()

    kind = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
    optimizer = kind(model.parameters(), config.lr, weight_decay=config.weight_decay, **own)
    parts = [LinearLR(optimizer, 1 / 4, total_iters=3), DECAYS[schedule](optimizer)]
    rates, norms = SequentialLR(optimizer, parts, [4]), []
    for _ in range(12):
        optimizer.zero_grad()
        F.cross_entropy(model(task.train_inputs), task.train_labels).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2))
        optimizer.step()
        rates.step()
    assert max(norms) > 0.2
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=1e-9)


def test_halving_waits_for_its_step_and_ends_at_a_fiftieth():
    settings = tiny(schedule="halving", halve_from=120, halve_every=20).settings
    factors = [rate_factor(step, settings) for step in (0, 120, 130, 140, 220, 240, 10**7)]
    assert factors == pytest.approx([1, 1, 0.5**0.5, 1 / 2, 1 / 32, 1 / 50, 1 / 50])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_warm_up_reaches_every_optimiser(optimizer):
    warming = train(tiny(optimizer=optimizer, lr=0.5, warmup_steps=4, max_steps=1))
    slow = train(tiny(optimizer=optimizer, lr=0.125, max_steps=1))
    assert_identical(warming, slow)


def test_defaults_change_no_id_and_anything_else_does():
    usual = {"betas": [0.9, 0.98], "grad_clip": None, "warmup_steps": 0, "schedule": "Constant"}
    assert tiny(**usual, target_accuracy=0.99, metrics={}).run_id == tiny().run_id
    others = [{}, *CHANGES, {"schedule": "linear"}, {"target_accuracy": 1}, {"optimizer": "sgd"}]
    others += [
        {"schedule": "halving", **own} for own in ({}, {"halve_from": 9}, {"halve_every": 9})
    ]
    assert len({tiny(**changes).run_id for changes in others}) == len(others)


def test_a_run_is_continued_under_another_budget_unless_its_rate_ends_at_zero(tmp_path):
    halving = {"schedule": "halving", "halve_from": 4, "halve_every": 3, "optimizer": "muon"}
    cases = [({"schedule": "cosine"}, False), ({"warmup_steps": 15}, True), (halving, True)]
    for changes, continues in cases:
        config = tiny(**changes)
        short = train(config.replace(max_steps=10), tmp_path)
        longer = train(config, tmp_path)
        assert_identical(longer, train(config))
        assert (short.config.trajectory_id == config.trajectory_id) == continues
        assert longer.history[:3].equals(short.history) == continues


def test_a_run_stops_ten_evaluations_after_its_target_and_reopens(tmp_path):
    config = tiny(max_steps=200, eval_every=1, target_accuracy=0.01, betas=(0.8, 0.9))
    run = train(config, tmp_path)
    assert run.history.step.iloc[-1] == run.steps_to(0.01) + 10 < 200
    assert (run.status, run.steps_to_grok) == ("censored", None)
    (loaded,) = lihr.load_runs(tmp_path)
    assert (loaded.config.run_id, loaded.settings) == (run.id, run.settings)


def test_a_stack_takes_only_runs_that_it_trains_exactly():
    stacked = [tiny(batch_size=24), tiny(batch_size="full", target_accuracy=0.01, seed=1)]
    alone = [tiny(**changes, seed=seed) for changes in CHANGES for seed in (0, 1)]
    plan = Plan(stacked + alone, None, open_backend("stack", "cpu"))
    assert plan.stacks == [stacked, *([config] for config in alone)]
    together = lihr.sweep(stacked, None, 1, device="cpu", backend="stack", progress=False)
    for one, other in zip(together, sweep(stacked), strict=True):
        assert one.record["machine"]["stacked"]
        assert list(one.history.train_loss) == pytest.approx(list(other.history.train_loss), 1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"betas": (0.9, 1)}, r"betas=\(0.9, 1\): must be two numbers in \[0, 1\)"),
        ({"betas": 0.9}, "betas=0.9: must be two numbers"),
        ({"grad_clip": 0}, "grad_clip=0: must be a finite number above 0"),
        ({"schedule": "cos"}, "Did you mean 'cosine'"),
        ({"schedule": "linear", "warmup_steps": 20}, "must be below max_steps=20"),
        ({"halve_every": 0}, "halve_every=0: must be a whole number from 1"),
        ({"target_accuracy": 99}, r"target_accuracy=99: must be a number in \(0, 1\]"),
        ({"batch_size": "all"}, "batch_size='all': must be .* or 'full'"),
    ],
)
def test_bad_values_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny(**settings)


def test_a_setting_without_effect_is_named_and_changes_no_id():
    with pytest.warns(UserWarning, match="optimizer='sgd' ignores betas"):
        assert tiny(optimizer="sgd", betas=(0, 0)).run_id == tiny(optimizer="sgd").run_id
    with pytest.warns(UserWarning, match="schedule='constant' ignores halve_from=120"):
        assert tiny(halve_from=120).run_id == tiny().run_id
    with pytest.warns(UserWarning, match="fixed_budget=True ignores target_accuracy"):
        assert tiny(fixed_budget=True, target_accuracy=1).run_id == tiny(fixed_budget=True).run_id
