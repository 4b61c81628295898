"""The Slurm back end, against a real one-node cluster on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import submitit
from helpers import PROJECT, assert_identical, task_with, tiny, train, wait_for

import lihr_utils as lihr
from lihr_utils.backends import queue, slurm
from lihr_utils.backends.whereabouts import States
from lihr_utils.runs import recording as training
from lihr_utils.runs.formats import DamagedError, read_tensors
from lihr_utils.runs.recording import TrainingJob
from lihr_utils.runs.store import open_store

PROGRAMS = ["slurmctld", "slurmd", "munged", *queue.COMMANDS]
SEARCHED = os.environ.get("PATH", "") + os.pathsep + "/usr/sbin"
MISSING = [name for name in PROGRAMS if not shutil.which(name, path=SEARCHED)]
pytestmark = [
    pytest.mark.skipif(bool(MISSING), reason=f"Slurm is not installed: no {', '.join(MISSING)}"),
    pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="Slurm's daemons need root"),
]


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    monkeypatch.setattr(slurm, "FIRST_POLL_SECONDS", 0.1)
    monkeypatch.setattr(slurm, "LONGEST_POLL_SECONDS", 0.5)
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        call(PROJECT / "scripts" / "slurm.sh", "start", folder)
        try:
            yield
        finally:
            call(PROJECT / "scripts" / "slurm.sh", "stop", folder)


def on_slurm(configs, store, **site):
    backend = {"name": "slurm", **site}
    return lihr.sweep(configs, store, device="cpu", backend=backend, progress=False)


def jobs(fields):
    return call(
        "squeue", "--states=all", "--array", "--noheader", f"--format={fields}"
    ).splitlines()


def test_a_sweep_from_inside_an_allocation_gives_the_local_results(tmp_path, monkeypatch):
    def broken(inputs, generator):
        if os.environ.get("FROM_SETUP") == "yes":
            raise KeyError("broken")
        return inputs[:, [2, 1, 0, 3]]

    leaks = {"SLURM_JOB_ID": "999", "SLURM_NTASKS": "64", "SLURM_MEM_PER_CPU": "999999"}
    leaks |= {"SBATCH_JOB_NAME": "mine", "SBATCH_TIMELIMIT": "7", "SBATCH_PARTITION": "nowhere"}
    for name, value in (leaks | {"SQUEUE_PARTITION": "urgent"}).items():
        monkeypatch.setenv(name, value)
    configs = [tiny(method="nso"), tiny(task=task_with(broken), method="lihr_rand")]
    configs += [tiny(seed=0), tiny(seed=1)]
    site = {"comment": "it's $(mine)", "time": "1:30:00", "setup": ["export FROM_SETUP=yes"]}
    store = tmp_path / "my runs"
    alone, failed, *stacked = on_slurm(configs, store, stack=2, partition="main", **site)

    assert os.environ["SLURM_JOB_ID"] == "999"
    monkeypatch.delenv("SQUEUE_PARTITION")
    # The cluster takes arrays of two at most.
    assert sorted(job.partition("_")[2] for job in jobs("%i")) == ["", "0", "1"]
    assert set(jobs("%k %l")) == {"it's $(mine) 1:30:00"}
    assert_identical(alone, train(configs[0]))
    assert "KeyError: 'broken'" in failed.error
    assert [run.record["machine"]["stacked"] for run in stacked] == [True, True]
    assert on_slurm(configs[:1], store)[0].record == alone.record
    assert len(jobs("%i")) == 3


def test_a_refused_submission_names_the_cause_and_leaves_nothing_queued(tmp_path):
    refusals = [({"partition": "nowhere"}, "invalid partition"), ({"partiton": "a"}, "partiton")]
    for site, cause in refusals:
        with pytest.raises(OSError, match=f"(?s)Slurm refused the submission.*{cause}"):
            on_slurm([tiny(), tiny(seed=1)], tmp_path, **site)
    assert jobs("%i") == []
    assert States(store := open_store(tmp_path)).of(TrainingJob(store, tiny())) == "remaining"


def test_ctrl_c_while_submitting_does_not_submit_twice(tmp_path, monkeypatch):
    submit = submitit.SlurmExecutor.submit_array

    def interrupted(*arguments):
        submitted = submit(*arguments)
        call(sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGINT)")
        os.kill(os.getpid(), signal.SIGINT)
        return submitted

    monkeypatch.setattr(submitit.SlurmExecutor, "submit_array", interrupted)
    with pytest.raises(KeyboardInterrupt):
        on_slurm([tiny()], tmp_path, hold=True)
    assert States(store := open_store(tmp_path)).of(TrainingJob(store, tiny())) == "queued"


def test_requeued_timed_out_preempted_and_cancelled_a_run_ends_as_a_local_one(tmp_path):
    hold, store = tmp_path / "hold", open_store(tmp_path / "store")
    hold.touch()

    class SlowOnANode:
        """Keeps a job in mid-run: while `hold` is there, each start gets three steps further."""

        def __init__(self):
            self.calls = 0

        def __setstate__(self, state):
            training.SAVE_EVERY_SECONDS, self.calls = 0, 0

        def __call__(self, inputs, generator):
            if "SLURM_JOB_ID" in os.environ and len(inputs) == 16:
                self.calls += 1
                while self.calls > 3 and hold.exists():
                    time.sleep(0.05)
            return inputs[:, [2, 1, 0, 3]].where(inputs[:, :1] % 2 == 0, inputs)

    config = tiny(task=task_with(SlowOnANode()), method="lihr_max", candidates=1, partners="orbit")
    state = store.folder(config) / "state.safetensors"

    def wait_for_step(step):
        def reached():
            # A requeued job is held back for a while, which only costs this test time.
            subprocess.run(["scontrol", "update", "job=1", "StartTime=now"], capture_output=True)
            time.sleep(0.3)
            with suppress(DamagedError):  # without the run's lock, it can be replaced in mid-read
                return state.exists() and read_tensors(state)[1]["step"] == step

        wait_for(reached)

    def state_now():
        return States(store).of(TrainingJob(store, config))

    with ThreadPoolExecutor(2) as pool:
        try:
            sweeps = [pool.submit(on_slurm, [config], store) for _ in range(2)]
            wait_for_step(3)
            started = read_tensors(state)[1]["started"]
            assert (jobs("%i"), state_now()) == (["1"], "running")
            call("scontrol", "requeue", "1")
            wait_for_step(6)
            call("scancel", "--signal=USR2", "1")  # Slurm's warning of the time limit
            wait_for_step(9)
            call("sbatch", "-p", "urgent", "-c", "2", "-o", os.devnull, "--wrap", "sleep 600")
            wait_for(lambda: state_now() == "queued")
            call("scancel", "2")
            wait_for_step(12)
        finally:
            call("scancel", "--me")
        for sweep in sweeps:
            assert "Slurm job 1 ended as CANCELLED" in sweep.result(timeout=120)[0].error
    assert state_now() == "failed"

    hold.unlink()
    (run,) = on_slurm([config], store)
    assert read_tensors(state)[1]["started"] == started, "it began again"
    assert_identical(run, train(config))
    assert state_now() == "done"
