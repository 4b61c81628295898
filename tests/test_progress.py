import io

import pytest
import torch
from helpers import sweep, tiny, train

import lihr_utils as lihr
from lihr_utils.backends import open_backend
from lihr_utils.methods import METHODS, Method
from lihr_utils.runs import preflight as planning
from lihr_utils.runs.progress import Progress
from lihr_utils.runs.sweep import Plan
from lihr_utils.screen import StreamScreen

ROW = {"step": 0, "train_acc": 1.0, "test_acc": 0.25}


def test_a_sweep_first_says_what_is_stored_what_remains_and_how_long(tmp_path, capsys):
    train(tiny(), tmp_path)
    lihr.sweep([tiny(), tiny(seed=1)], tmp_path, workers=1, device="cpu")
    first, second, last = capsys.readouterr().err.splitlines()
    assert first.startswith("Runs: 1 stored, 1 remaining. About ")
    assert second.startswith("[1/1] add weight_decay, seed 1: censored at step 20")
    assert last.startswith("Finished in")


def test_the_time_left_counts_budgets_known_ends_and_finished_runs():
    configs = [tiny(seed=seed, max_steps=100) for seed in range(4)]
    progress = Progress(StreamScreen(io.StringIO(), 0), [(c, 2.0) for c in configs], workers=2)
    assert progress.seconds_left() == 4 * 100 * 2.0 / 2
    progress.report(configs[0].run_id, 30, 40, ROW)
    assert progress.seconds_left() == (10 + 3 * 100) * 2.0 / 2
    progress.finish(configs[0], train(tiny(max_steps=20)))
    assert progress.seconds_left() == pytest.approx(3 * 20 * 2.0 / 2)


@pytest.mark.parametrize(("columns", "live"), [(120, True), (0, False)])
def test_a_terminal_gets_a_live_bar_and_a_log_no_flood(columns, live):
    stream = io.StringIO()
    progress = Progress(StreamScreen(stream, columns), [(tiny(), 1.0)], workers=1)
    for step in range(1, 10):
        progress.report(tiny().run_id, step, 20, ROW)
    assert ("weight_decay @9: train 100%, held-out 25%" in stream.getvalue()) == live
    assert "\n" not in stream.getvalue()


def test_a_narrow_terminal_still_shows_each_workers_held_out_accuracy():
    stream, configs = io.StringIO(), [tiny(), tiny(method="grok_transfer")]
    progress = Progress(StreamScreen(stream, 79), [(c, 20.0) for c in configs], workers=2)
    for config in configs:
        progress.report(config.run_id, 1, 20, ROW)
    assert "held-out: weight_decay 25%, grok_transfer 25%" in stream.getvalue()


def test_the_estimate_counts_evaluation_and_pretraining(monkeypatch):
    monkeypatch.setattr(planning, "_trials", {})
    monkeypatch.setattr(planning, "_trial", lambda *_: (1.0, 10.0 / 7**2, 0.5))
    cpu = torch.device("cpu")
    assert planning.seconds_per_step(tiny(eval_every=5), cpu) == pytest.approx(3)
    assert planning.seconds_per_step(
        tiny(method="grok_transfer", transfer_steps=80), cpu
    ) == pytest.approx(5)


def test_a_run_that_fails_in_its_trial_steps_does_not_stop_the_sweep(monkeypatch):
    def broken(step):
        raise RuntimeError("out of order")

    monkeypatch.setattr(planning, "_trials", {})
    monkeypatch.setitem(METHODS, "mixup", Method(broken, {"dropout": 0.0}))
    runs = sweep([tiny(method="mixup"), tiny()])
    assert [run.status for run in runs] == ["failed", "censored"]


def test_only_looking_at_runs_that_are_too_large_is_no_error():
    huge = tiny(p=997, width=2048, layers=24, batch_size=65_536)
    plan = Plan([huge], None, open_backend(device="cpu"), only_looking=True)
    assert "could not be trained here" in plan.summary()
