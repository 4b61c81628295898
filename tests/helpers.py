import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

import lihr_utils as lihr
from lihr_utils.tasks.graphs import QUESTIONS

PROJECT = Path(__file__).resolve().parents[1]
TINY = {"p": 7, "width": 16, "batch_size": 16, "lr": 3e-3, "max_steps": 20, "eval_every": 5}


def tiny(**changes):
    if changes.get("method") == "grok_transfer":
        changes.setdefault("transfer_steps", 20)
    if isinstance(changes.get("task"), lihr.Task):
        changes["p"] = None
    elif changes.get("task") in QUESTIONS:
        changes = {"p": None, "train_graphs": 6, "test_graphs": 4} | changes
    return lihr.RunConfig(**(TINY | changes))


def train(config, store=None, device="cpu"):
    return lihr.train(config, store, device=device, progress=False)


def sweep(configs, store=None, workers=1):
    return lihr.sweep(configs, store, workers, device="cpu", progress=False)


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_identical(one, other):
    pd.testing.assert_frame_equal(one.history, other.history, check_exact=True)
    assert_same_weights(one.model(), other.model())


def task_with(transform, name="custom", **changes):
    """Addition modulo 7 as a user would define it, with another transform."""
    add = lihr.modular_task("add", p=7)
    fields = ("train_inputs", "train_labels", "test_inputs", "test_labels")
    data = {field: getattr(add, field) for field in fields}
    return lihr.Task(name=name, transform=transform, **(data | changes))


def swap(inputs, generator):
    flip = torch.rand(len(inputs), 1, generator=generator) < 0.5
    return torch.where(flip, inputs[:, [2, 1, 0, 3]], inputs)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(*arguments, cwd=None):
    """Run Python in a process group of its own, as a shell would, and clean up after it."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(PROJECT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
        process.wait()
        process.stdout.close()


def mean_square(model, batch):
    return model(batch[0]).square().mean()


def weights_model(**values):
    """A module that is nothing but named float64 parameters."""
    model = torch.nn.Module()
    for name, value in values.items():
        setattr(
            model, name, torch.nn.Parameter(torch.as_tensor(value, dtype=torch.float64).clone())
        )
    return model


def approx(expected, **tolerances):
    """pytest.approx, which cannot take a 0-dimensional tensor by itself."""
    return pytest.approx(expected.tolist() if torch.is_tensor(expected) else expected, **tolerances)
