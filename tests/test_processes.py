"""Real processes, killed, interrupted, racing and short of disk."""

import os
import signal

import loky
import psutil
import pytest
import torch
from helpers import (
    assert_identical,
    is_alive,
    started,
    swap,
    sweep,
    task_with,
    tiny,
    train,
    wait_for,
)

import lihr_utils as lihr
from lihr_utils.backends import open_backend
from lihr_utils.runs.formats import read_tensors
from lihr_utils.runs.sweep import Plan

needs_two_cpus = pytest.mark.skipif(loky.cpu_count() < 2, reason="workers need two CPUs")
PRELUDE = "import sys; from helpers import *; from lihr_utils.runs import recording as training\n"


def test_a_run_killed_with_sigkill_resumes_to_the_identical_result(
    tmp_path, real_device, monkeypatch
):
    settings = {"method": "lihr_max", "dropout": 0.1, "max_steps": 150}
    script = (
        f"training.SAVE_EVERY_SECONDS = 0.1; "
        f"train(tiny(**{settings}), sys.argv[1], '{real_device}')"
    )
    with started("-c", PRELUDE + script, tmp_path) as process:
        (state,) = wait_for(lambda: list(tmp_path.rglob("state.safetensors")))
        process.kill()
    assert not list(tmp_path.rglob("record.json"))
    saved = read_tensors(state)[1]
    assert saved["step"] < 150

    resumed = train(tiny(**settings), tmp_path, real_device)
    assert read_tensors(state)[1]["started"] == saved["started"], "it began again"
    assert_identical(resumed, train(tiny(**settings), device=real_device))


def test_two_sweeps_on_one_store_neither_clash_nor_repeat_work(tmp_path):
    script = """
from lihr_utils.runs.trainer import Trainer
meeting, real = Path(sys.argv[2]), Trainer.run
def run(trainer, *arguments):
    (meeting / f"{os.getpid()}-{trainer.seed}").touch()
    # Hold this run's lock until the other sweep is training too.
    wait_for(lambda: len({path.name.split("-")[0] for path in meeting.iterdir()}) == 2)
    real(trainer, *arguments)
Trainer.run = run
for run in sweep([tiny(seed=seed) for seed in range(6)], sys.argv[1]):
    print(run.id, run.record["finished"], run.history["test_loss"].tolist())
"""
    store, meeting = tmp_path / "store", tmp_path / "meeting"
    meeting.mkdir()
    command = ("-c", PRELUDE + script, store, meeting)
    with started(*command) as one, started(*command) as other:
        outputs = [process.communicate(timeout=240)[0] for process in (one, other)]
    assert (one.returncode, other.returncode) == (0, 0), outputs
    assert outputs[0] == outputs[1]
    assert sorted(path.name.split("-")[1] for path in meeting.iterdir()) == list("012345")
    assert len(lihr.load_runs(store)) == 6


@needs_two_cpus
@pytest.mark.parametrize("how", ["ctrl-c", "sigkill"])
def test_a_stopped_sweep_keeps_finished_runs_and_leaves_no_worker(how, tmp_path):
    script = """
endless = [tiny(seed=seed, max_steps=10**7, fixed_budget=True) for seed in (1, 2)]
sweep([tiny(), *endless], sys.argv[1], workers=2)
"""
    with started("-c", PRELUDE + script, tmp_path) as process:
        wait_for(lambda: len(list(tmp_path.glob("*/.lock"))) == 3 or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 2
        wait_for(lambda: list(tmp_path.rglob("record.json")))
        if how == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
        assert process.wait(timeout=60) != 0
        wait_for(lambda: not any(map(is_alive, children)), seconds=60)
    assert [run.id for run in lihr.load_runs(tmp_path)] == [tiny().run_id]


@needs_two_cpus
def test_a_disk_that_refuses_writes_stops_the_sweep_and_loses_nothing(tmp_path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # too small for any checkpoint
endless = tiny(seed=2, max_steps=10**7, fixed_budget=True)
try:
    sweep([tiny(), tiny(seed=1), endless], sys.argv[1], workers=2)
except OSError as error:
    print(error)
print("workers:", sum("LokyProcess" in str(c.cmdline()) for c in psutil.Process().children()))
"""
    stored = train(tiny(), tmp_path)
    with started("-c", PRELUDE + script, tmp_path) as process:
        output = process.communicate(timeout=240)[0]
    assert "Cannot write the file: File too large" in output
    assert "workers: 0" in output
    assert not list(tmp_path.rglob("*.partial"))
    assert_identical(train(tiny(), tmp_path), stored)
    assert tiny(seed=1).run_id in {run.id for run in lihr.load_runs(tmp_path)}


@needs_two_cpus
def test_workers_train_local_tasks_and_survive_runs_that_raise_or_die(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    parent, log = os.getpid(), tmp_path / "log"

    def make_config(fate):
        def transform(inputs, generator):
            if os.getpid() != parent:
                with log.open("a") as file:
                    print(fate, torch.get_num_threads(), file=file)
                if fate == "raises":
                    raise KeyError("broken")
                if fate == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
            return swap(inputs, generator)

        return tiny(task=task_with(transform, name=fate), method="lihr_rand")

    configs = [make_config(fate) for fate in ("dies", "raises", "works")]
    dies, raises, works = sweep(configs, tmp_path / "store", workers=2)
    assert (dies.status, raises.status, works.status) == ("failed", "failed", "censored")
    assert "worker died; is memory short? (tried 2 times)" in dies.error
    assert "KeyError: 'broken'" in raises.error
    assert raises.history.empty
    assert {line.split()[1] for line in log.read_text().splitlines()} == {"1"}
    assert_identical(works, train(configs[2]))


def test_there_are_never_more_workers_than_available_cpus(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 3)
    configs = [tiny(seed=seed) for seed in range(8)]
    backends = [open_backend("local", "cpu", asked) for asked in (None, 2, 64)]
    assert [Plan(configs, None, each).workers for each in backends] == [3, 2, 3]
    with pytest.raises(ValueError, match="workers=0"):
        sweep(configs, workers=0)
