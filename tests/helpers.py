import os
import re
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
from lihr_utils.runs.curve import COLUMNS, outcome
from lihr_utils.runs.formats import Record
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


def made_up(fate, **changes):
    """A run with a budget of 5,000 that groks at step `fate`, or ends as `fate` says."""
    config = tiny(max_steps=5000, **changes)
    if fate == "not run":
        return lihr.Run(config, None, None)
    start = dict.fromkeys(COLUMNS, 0) | {"train_loss": 2.0, "test_loss": 3.0}
    end = start | {"step": 5000, "train_acc": 1.0, "test_acc": 0.5, "gradient_passes": 7}
    end |= {"cpu_seconds": 2.0, "wall_seconds": 3.0}
    if fate == "diverged":
        end |= {"step": 300, "train_loss": float("nan")}
    elif fate != "censored":
        end |= {"step": fate, "test_acc": 0.995}
    fields = {"id": config.run_id, "outcome": outcome([start, end])}
    fields |= {"machine": {"hardware": "an abacus", "device": "cpu"}, "earlier_machines": []}
    return lihr.Run(config, None, Record(Path(), fields, [start, end]))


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


def python_path(first):
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))


@contextmanager
def started(*arguments, cwd=None):
    """Run Python in a process group of its own, as a shell would, and clean up after it."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": python_path(PROJECT / "tests")},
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


def published(name, profile="small"):
    """The numbers of a committed table."""
    return pd.read_csv(PROJECT / "results" / profile / "tables" / f"{name}.csv")


def says(page, *phrases):
    """Assert that a page's prose holds each phrase. A page is a path, or a notebook's number."""
    if page.isdecimal():
        (source,) = (PROJECT / "notebooks").glob(f"{page}_*.py")
        cells = source.read_text(encoding="utf-8").split("# %%")
        prose = "".join(cell for cell in cells if cell.startswith(" [markdown]"))
        text = re.sub(r"(?m)^#", "", prose)
    else:
        text = (PROJECT / page).read_text(encoding="utf-8")

    def plain(text):
        return " ".join(text.replace("*", "").replace("−", "-").split())

    for phrase in phrases:
        # "6,700" must not pass for "16,700", nor "4" for "4.8".
        whole = rf"(?<!\d)(?<!\d[.,]){re.escape(plain(phrase))}(?![.,]?\d)"
        assert re.search(whole, plain(text)), f"{page} does not say {phrase!r}"
