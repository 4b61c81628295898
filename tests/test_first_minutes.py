"""`lihr first-minutes`, its queue, and stopping at a time limit."""

import json
import signal
import threading
import zipfile

import pytest
from helpers import assert_identical, swap, task_with, tiny, train

import lihr_utils as lihr
from lihr_utils.cli import first_minutes, main
from lihr_utils.profiles import load_profile
from lihr_utils.profiles.paper_queue import language_queue, transformer_queue
from lihr_utils.runs import recording
from lihr_utils.runs.formats import read_tensors
from lihr_utils.runs.interrupts import OutOfTimeError, time_limit


def ids_in(*queues):
    return {c.run_id for queue in queues for part in queue.values() for c in part}


def test_failing_stages_are_reported_a_second_call_goes_on_and_the_archive_merges(
    tmp_path, monkeypatch, capsys
):
    counter = tmp_path / "calls"
    checks = {
        "tests": ["-c", "raise SystemExit('planted')"],
        "benchmark": ["-c", f"open({str(counter)!r}, 'a').write('x')"],
    }
    monkeypatch.setattr(first_minutes, "checks", lambda *_: checks)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    archive, smoke = tmp_path / "out" / "runs.zip", load_profile("smoke")
    command = ["first-minutes", "--profile", "smoke", "--device", "cpu", "--archive", str(archive)]
    command += ["--results", str(tmp_path)]

    with monkeypatch.context() as short_of_time:
        short_of_time.setattr(first_minutes, "SHARE_KEPT_FOR_PACKING", 1)
        assert main(command) == 1
    assert "Table 4: out of time" in capsys.readouterr().out
    assert main(command) == 1
    assert "These failed: tests." in capsys.readouterr().err
    assert counter.read_text() == "x"

    with zipfile.ZipFile(archive) as packed:
        stages = json.loads(packed.read(first_minutes.REPORT))["stages"]
        assert not any(name.endswith("safetensors") for name in packed.namelist())
    assert stages.pop("tests")["output"] == "planted\n"
    assert [stage["outcome"] for stage in stages.values()] == ["passed"] * 3
    assert main(["merge", str(archive), "--into", str(tmp_path / "home")]) == 0
    merged = {run.id for run in lihr.load_runs(tmp_path / "home")}
    assert merged == ids_in(transformer_queue(smoke), language_queue(smoke))

    archive.write_bytes(archive.read_bytes()[:-100])
    assert main(["merge", str(archive), "--into", str(tmp_path / "home")]) == 2
    assert "no whole .zip" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failing", "hold"), [("", True), ("test_llama.py", True), ("test_stacking.py", False)]
)
def test_only_a_failure_of_their_own_tests_rules_stacks_out(tmp_path, monkeypatch, failing, hold):
    for name in ("test_llama.py", "test_stacking.py"):
        (tmp_path / name).write_text(f"def test_it():\n    assert {name != failing}\n")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # as under a Jupyter kernel
    monkeypatch.setattr(first_minutes, "checkout", lambda: tmp_path)
    tests = first_minutes.run_check(["-m", "pytest", "-q", "--tb=short"], 600)
    assert (tests["outcome"] == "passed") == (not failing)
    assert first_minutes.stacks_hold(tests) == hold


@pytest.mark.parametrize("arguments", [["-m", "no_such_pytest"], ["-c", "exit(2)"]])
def test_so_do_tests_that_never_ran(arguments):
    assert not first_minutes.stacks_hold(first_minutes.run_check(arguments, 600))


def test_a_check_that_hangs_is_ended():
    hanging = ["-c", "import time; time.sleep(600)"]
    assert first_minutes.run_check(hanging, 0.2)["outcome"].startswith("failed to end")


def test_the_queue_starts_with_one_seed_of_each_deciding_method_under_fixed_budgets():
    first, *later = transformer_queue(load_profile("paper")).values()
    assert [(c.task, c.method, c.seed) for c in first] == [
        ("quad", method, seed)
        for seed in range(3)
        for method in ("weight_decay", "lihr_rand", "nso", "lihr_max")
    ]
    on_quad = [c for part in (first, *later) for c in part if c.task == "quad"]
    assert {(c.method == "sam", c.max_steps) for c in on_quad} == {(False, 80000), (True, 120000)}


@pytest.mark.parametrize("changes", [{"max_steps": 7}, {"per_task": {"quad": {"max_steps": 7}}}])
def test_another_budget_replaces_sams_own(changes):
    assert load_profile("paper", changes).config("quad", "sam", 0).max_steps == 7


@pytest.mark.parametrize("backend", ["local", "stack"])
def test_an_interrupt_within_a_step_saves_every_run_between_two(backend, tmp_path, monkeypatch):
    def after_step(self, real=recording.StoredTraining.after_step):
        if self.trainer.step == 10 and self.config.seed == 0:
            signal.raise_signal(signal.SIGINT)
        real(self)

    configs = [tiny(task=task_with(swap), method="lihr_rand", seed=seed) for seed in (0, 1)]
    options = {"workers": 1, "device": "cpu", "backend": backend, "progress": False}
    with monkeypatch.context() as pressing, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        pressing.setattr(recording.StoredTraining, "after_step", after_step)
        lihr.sweep(configs, tmp_path / "cut", **options)
    saved = [read_tensors(path)[1]["step"] for path in tmp_path.glob("cut/*/*/state.*")]
    assert saved == [10] * (2 if backend == "stack" else 1)
    whole = lihr.sweep(configs, tmp_path / "whole", **options)
    for pair in zip(lihr.sweep(configs, tmp_path / "cut", **options), whole, strict=True):
        assert_identical(*pair)


def test_a_time_limit_ends_training_and_leaves_ctrl_c_as_it_was(tmp_path):
    callers = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with pytest.raises(OutOfTimeError), time_limit(0.5):
            train(tiny(max_steps=10**7, fixed_budget=True), tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, callers)
    with pytest.raises(KeyboardInterrupt), time_limit(threading.TIMEOUT_MAX * 2):
        signal.raise_signal(signal.SIGINT)


def test_lihr_train_stops_at_its_time_limit(tmp_path, capsys):
    command = ["train", "--profile", "smoke", "--only", "01", "--workers", "1", "--device", "cpu"]
    command += ["--results", str(tmp_path), "-p", "max_steps", "9999999", "--time-limit"]
    assert main([*command, "0.02"]) == 0
    assert "The time is up" in capsys.readouterr().out
    assert main([*command, "0"]) == 2
    assert "--time-limit=0.0: must be" in capsys.readouterr().err
