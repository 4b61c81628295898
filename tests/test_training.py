import json
import os
import warnings
from pathlib import Path

import pytest
import reference
import torch
from helpers import assert_identical, assert_same_weights, sweep, tiny, train

import lihr_utils as lihr
from lihr_utils.methods import METHODS
from lihr_utils.methods.optimizers import OPTIMIZERS
from lihr_utils.runs import curve
from lihr_utils.runs.config import NUMERICS_VERSION
from lihr_utils.runs.trainer import Trainer

GOLDEN = Path(__file__).parent / "data" / f"golden-numerics-{NUMERICS_VERSION}.json"
CPU = torch.device("cpu")


def golden_values():
    configs = {method: tiny(method=method) for method in METHODS}
    configs |= {rule: tiny(method="lihr_rand", partners=rule) for rule in ("orbit", "random")}
    configs |= {task: tiny(task=task, method="data_aug") for task in ("mul", "quad", "quad_asym")}
    configs |= {name: tiny(optimizer=name) for name in OPTIMIZERS}
    configs |= {
        "tuning": tiny(method="lihr_rand", init_std=0.1, validation_fraction=0.2),
        "llama": tiny(task="text_add", model="llama", method="lihr_rand", group="lifted"),
        "llama transfer": tiny(task="text_mul", model="llama", method="grok_transfer"),
        "qwen3 lora": tiny(task="shortest_distance", model="qwen3", method="lihr_max", lora_rank=2),
    }
    columns = ["train_loss", "test_loss", "weight_norm"]
    return {
        name: {
            "id": config.run_id,
            "settings": config.settings,
            "end": train(config).history[columns].iloc[-1].tolist(),
        }
        for name, config in configs.items()
    }


def test_golden_runs_have_not_moved():
    """If they must move, raise NUMERICS_VERSION and run this test with NEW_GOLDEN=1."""
    now = golden_values()
    if os.environ.get("NEW_GOLDEN"):  # adds what is missing, and changes nothing
        known = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
        GOLDEN.write_text(json.dumps(now | known, indent=1) + "\n")
    assert json.loads(GOLDEN.read_text()).keys() == now.keys()
    for name, golden in json.loads(GOLDEN.read_text()).items():
        # Muon rounds to 16 bits and Lion takes signs, which magnify the differences between CPUs.
        tolerance = 2e-3 if name in ("muon", "norm_clip") else 2e-5
        assert now[name]["id"] == golden["id"]
        assert now[name]["settings"].items() >= golden["settings"].items()
        assert now[name]["end"] == pytest.approx(golden["end"], rel=tolerance), name


def test_the_default_config_keeps_its_meaning():
    """Defaults are left out of ids, so a changed one would mislabel stored runs."""
    paper = {"p": 97, "width": 128, "batch_size": 512, "lr": 1e-4, "eval_every": 100}
    assert lihr.RunConfig().settings.items() >= paper.items()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_repeats_itself(method, device):
    one, again = (train(tiny(method=method, max_steps=10), device=device) for _ in range(2))
    assert one.history["train_loss"].iloc[-1] < one.history["train_loss"].iloc[0]
    assert one.record["machine"]["device"] == device.type
    assert_identical(one, again)


@pytest.mark.parametrize("method", ["lihr_rand", "lihr_max"])
def test_lihr_without_mixing_or_noise_is_weight_decay(method, device):
    lihr_run = train(tiny(method=method, alpha=0, sigma=0), device=device)
    assert_identical(lihr_run, train(tiny(), device=device))


def test_the_loop_is_adamw_on_the_clean_weights_written_out_by_hand():
    config = tiny(method="lihr_rand", sigma=0.05, weight_decay=0.7)
    trainer, probe = Trainer(config, CPU), Trainer(config, CPU)
    trainer.model.double()
    probe.model.double()
    w = torch.nn.utils.parameters_to_vector(probe.parameters).detach()
    mean, square = torch.zeros_like(w), torch.zeros_like(w)
    for t in range(1, 6):
        probe.step = t - 1
        torch.nn.utils.vector_to_parameters(w.clone(), probe.parameters)
        probe.model.zero_grad()
        probe.rule(probe.next_step())
        g = torch.cat([weight.grad.flatten() for weight in probe.parameters])
        mean, square = 0.9 * mean + 0.1 * g, 0.98 * square + 0.02 * g**2
        update = mean / (1 - 0.9**t) / ((square / (1 - 0.98**t)).sqrt() + 1e-8)
        w = w * (1 - config.lr * 0.7) - config.lr * update
        trainer.take_step()
    torch.testing.assert_close(torch.nn.utils.parameters_to_vector(trainer.parameters), w)


def test_the_history_scores_clean_weights_on_clean_inputs(monkeypatch):
    monkeypatch.setattr("lihr_utils.runs.trainer.EVALUATION_TOKENS", 28)  # uneven chunks
    config = tiny(method="lihr_rand", sigma=0.3, dropout=0.5)
    run, task = train(config), config.build_task()
    last = run.history.iloc[-1]
    for split in ("train", "test"):
        inputs, labels = getattr(task, f"{split}_inputs"), getattr(task, f"{split}_labels")
        logits = reference.logits(run.model().state_dict(), inputs)
        loss = reference.cross_entropy(logits, labels).mean()
        assert last[f"{split}_loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert last[f"{split}_acc"] == (logits.argmax(dim=1) == labels).double().mean()


def test_methods_share_a_start_and_batches_which_differ_by_step_and_seed():
    plain, noisy = Trainer(tiny(), CPU), Trainer(tiny(method="lihr_max"), CPU)
    assert_same_weights(plain.model, noisy.model)
    batches = []
    for _ in range(3):
        batches.append(plain.next_step().inputs.tolist())
        assert noisy.next_step().inputs.tolist() == batches[-1]
        plain.take_step()
        noisy.take_step()
    other_seed = Trainer(tiny(seed=1, split_seed=0), CPU)
    assert batches[0] not in (*batches[1:], other_seed.next_step().inputs.tolist())
    assert not torch.equal(other_seed.model.head.weight, Trainer(tiny(), CPU).model.head.weight)


def test_a_run_neither_feels_nor_changes_the_callers_global_state():
    config = tiny(method="dropout")
    expected = train(config)
    torch.set_default_dtype(torch.float64)
    try:
        state = torch.manual_seed(5).get_state()
        with torch.no_grad():
            run = train(config)
        assert torch.equal(torch.get_rng_state(), state)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(run, expected)


def test_a_real_run_groks(real_device):
    config = lihr.RunConfig(p=47, width=64, batch_size=256, lr=3e-3, max_steps=3000, eval_every=25)
    run = train(config, device=real_device)
    history, fitted = run.history.set_index("step"), run.steps_to(0.99, "train")
    assert run.status == "grokked"
    assert history.loc[fitted, "test_acc"] < 0.5
    assert run.steps_to_grok == history.index[history["test_acc"] >= 0.99][0] > 2 * fitted
    assert history.index[-1] == run.steps_to_grok + 10 * 25
    assert run.cost_to_grok["gradient_passes"] == run.steps_to_grok


@pytest.mark.parametrize(
    ("accuracies", "fixed_budget", "expected", "stop"),
    [
        ([0.1, 0.96, 0.98], False, ("censored", 10, None, None, None), 500),
        ([0.1, 0.99, 1.0], False, ("grokked", 10, 10, 20, True), 110),
        ([0.1, 0.99, 0.5, 1.0], True, ("grokked", 10, 10, 30, False), 500),
    ],
)
def test_outcomes_and_stopping(accuracies, fixed_budget, expected, stop):
    rows = [
        {"step": 10 * index, "test_acc": accuracy, "train_loss": 1.0, "test_loss": 1.0}
        for index, accuracy in enumerate(accuracies)
    ]
    keys = ("status", "steps_to_95", "steps_to_99", "steps_to_100", "held")
    assert tuple(map(curve.outcome(rows).get, keys)) == expected
    settings = {"eval_every": 10, "max_steps": 500, "fixed_budget": fixed_budget}
    assert curve.last_step(rows, settings) == stop


def test_a_diverged_run_is_recorded_and_the_sweep_goes_on(tmp_path):
    diverged, sound = sweep([tiny(lr=1e30), tiny()], tmp_path)
    assert (diverged.status, diverged.steps_to_grok, sound.status) == ("diverged", None, "censored")
    assert diverged.history["step"].tolist() == [0, 5]
    assert diverged.history["test_acc"].isna().tolist() == [False, True]
    assert {run.status for run in lihr.load_runs(tmp_path)} == {"diverged", "censored"}


def test_checkpoints_are_loaded_and_missing_ones_retrained_once():
    run = train(tiny(method="lihr_rand", checkpoint_every=10))
    with warnings.catch_warnings(action="error"):
        assert_same_weights(run.model(10), train(tiny(method="lihr_rand", max_steps=10)).model())
    with pytest.warns(UserWarning, match="no checkpoint at step 7: retraining takes about"):
        retrained = run.model(7)
    assert_same_weights(retrained, train(tiny(method="lihr_rand", max_steps=7)).model())
    with warnings.catch_warnings(action="error"):
        assert not run.model(7).training
    with pytest.raises(ValueError, match="step=21: must be a whole number from 0 to 20"):
        run.model(21)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_run_ignores_the_callers_autocast_and_inference_mode(context):
    with context():
        inside = train(tiny(method="lihr_rand", p=5))
    assert_identical(inside, train(tiny(method="lihr_rand", p=5)))
