"""Choosing a back end, and the queue that feeds several GPUs."""

import os
import re
import signal
import time
from dataclasses import dataclass

import pytest
import torch
from helpers import assert_identical, started, tiny, train, wait_for

import lihr_utils as lihr
from lihr_utils.backends import local, open_backend
from lihr_utils.backends.workers import ATTEMPTS, LOSSES_TO_WARN
from lihr_utils.runs.store import open_store


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("slrum", "Did you mean 'slurm'?"),
        ({"partition": "gpu"}, "must have a name"),
        ({"name": "gpus", "partition": "gpu"}, "unknown setting of backend 'gpus' 'partition'"),
        ({"name": "stack", "stack": True}, "stack=True"),
        ("cluster.yaml", "there is no such file"),
        (["slurm"], "must be a name, a mapping or a YAML file"),
        ("gpus", "sees no GPU"),
        ({"name": "slurm", "time": "soon"}, "time='soon'"),
        ({"name": "slurm", "time": 0}, "time=0"),
        ({"name": "slurm", "job-name": "mine"}, "the Slurm back end decides this"),
        ({"name": "slurm", "no-requeue": True}, "the Slurm back end decides this"),
        ({"name": "slurm", "comment": "one\ntwo"}, "must be one line"),
        ({"name": "slurm", "--mem": "1G"}, "without dashes"),
        ({"name": "slurm", "mem-per-cpu": 1, "mem_per_cpu": 2}, "two spellings"),
        ({"name": "slurm", "setup": [1]}, "list of shell commands"),
    ],
    ids=str,
)
def test_a_bad_back_end_is_refused(backend, message, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=re.escape(message)):
        lihr.sweep([tiny()], tmp_path, backend=backend)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("1:30", 2), ("2:00:00", 120), ("1-12", 2160), ("1-0:30", 1470), ("0-1:1:1", 62)],
)
def test_a_file_gives_the_time_limit_that_sbatch_would_read(time, minutes, tmp_path):
    text = f"\ufeffName: Slurm\r\ntime: {time}\r\nmem-per-cpu: 2G\r\nexclusive: false\r\n"
    (path := tmp_path / "cluster.yaml").write_text(text, encoding="utf-8", newline="")
    site = open_backend(path, "cuda").site  # the login node need not have a GPU
    assert (site.minutes, site.options) == (minutes, {"mem_per_cpu": "2G"})


def test_slurm_needs_its_commands_and_a_lasting_store(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"sbatch, .* not found on PATH"):
        lihr.sweep([tiny()], tmp_path, backend="slurm", progress=False)
    with pytest.raises(ValueError, match="a folder that its nodes can reach"):
        lihr.sweep([tiny()], backend="slurm")


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(local, "memory_bytes", lambda device: 10 + device.index)


def test_each_gpu_gets_a_worker_or_as_many_as_fit(three_gpus, monkeypatch):
    monkeypatch.setattr(local.loky, "cpu_count", lambda: 2)
    assert [open_backend("gpus").workers(jobs, 4) for jobs in (2, 50)] == [2, 3]
    monkeypatch.setattr(local.loky, "cpu_count", lambda: 64)
    assert open_backend("gpus", workers=20).workers(50, bytes_each=4) == 6
    assert open_backend({"name": "gpus", "stack": 8}).largest_stack(bytes_each=3) == 3
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        open_backend("gpus", "cuda:1")


def test_gpu_workers_share_one_queue_and_retry_after_a_death(three_gpus, tmp_path, monkeypatch):
    @dataclass
    class Job:
        name: str
        store = open_store(tmp_path)

        def do(self, device, report):
            with (tmp_path / self.name).open("a") as file:
                print(device, os.environ["CUDA_VISIBLE_DEVICES"], file=file)
            tries = len((tmp_path / self.name).read_text().splitlines())
            if self.name == "always dies" or (self.name == "dies once" and tries == 1):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.name == "slow":  # so the other workers must take all the rest
                wait_for((tmp_path / "last").exists)
            return True

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    jobs = [Job(name) for name in ("slow", "always dies", "dies once", "other", "last")]
    errors = {job.name: error for job, error in open_backend("gpus").run(jobs, 1, None, None)}
    assert "its worker died" in errors.pop("always dies")
    assert errors == dict.fromkeys(["slow", "dies once", "other", "last"])
    seen = {job.name: (tmp_path / job.name).read_text().splitlines() for job in jobs}
    assert [len(lines) for lines in seen.values()] == [1, ATTEMPTS, 2, 1, 1]
    assert seen.pop("slow") == ["cuda:0 4,5,7"]
    assert {seen[name][0] for name in ("always dies", "dies once")} == {
        "cuda:1 4,5,7",
        "cuda:2 4,5,7",
    }
    assert all(len(set(lines)) == len(lines) for lines in seen.values()), "a retry stayed put"


def test_broken_gpus_cost_no_job(three_gpus, tmp_path, monkeypatch):
    faults = tmp_path / "faults"
    faults.touch()

    class Job:
        store, broken = open_store(tmp_path), 2

        def do(self, device, report):
            if device.index < self.broken:
                with faults.open("a") as file:
                    print(os.getpid(), file=file)
                raise RuntimeError(["CUDA error: ECC", "CUDA out of memory"][device.index])
            wait_for(lambda: len(faults.read_text().split()) >= 2 * LOSSES_TO_WARN - 1)
            return True

    with pytest.warns(UserWarning, match="cuda:[01] has lost 3 jobs in a row.*CUDA"):
        endings = list(open_backend("gpus").run([Job() for _ in range(6)], 1, None, None))
    assert [error for _, error in endings] == [None] * 6
    assert len(set(faults.read_text().split())) == 5, "a spoilt process was used again"
    lone = Job()
    lone.broken = 1
    assert [error for _, error in open_backend("gpus").run([lone], 1, None, None)] == [None]


def test_a_single_gpus_worker_may_die_between_jobs(three_gpus, tmp_path, monkeypatch):
    class Job:
        store = open_store(tmp_path)

        def do(self, device, report):
            (tmp_path / "pid").write_text(str(os.getpid()))
            return True

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    endings = open_backend("gpus").run([Job(), Job()], 1, None, None)
    assert next(endings)[1] is None
    pid = int((tmp_path / "pid").read_text())
    assert pid != os.getpid()
    os.kill(pid, signal.SIGKILL)
    time.sleep(0.5)
    assert [error for _, error in endings] == [None]


@pytest.mark.gpu(real=True)
def test_real_gpus_give_the_result_of_one_and_hidden_ones_are_not_used(tmp_path, monkeypatch):
    configs = [tiny(method="lihr_rand", seed=seed) for seed in range(4)]
    runs = lihr.sweep(configs, tmp_path, 2 * torch.cuda.device_count(), backend="gpus")
    assert_identical(runs[-1], train(configs[-1], device="cuda:0"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with started("-c", "from helpers import *; lihr.sweep([tiny()], backend='gpus')") as process:
        assert "sees no GPU" in process.communicate(timeout=120)[0]
