"""Notebook 10: it runs with its task replaced, and what it says of its example is true."""

import ast
import os
import re
import subprocess
import sys

import jupytext
import pandas as pd
from helpers import PROJECT, published, says

import lihr_utils as lihr
from lihr_utils.profiles import load_profile


def test_the_notebook_runs_with_the_task_that_it_suggests_and_the_settings_that_it_shows(tmp_path):
    notebook = jupytext.read(PROJECT / "notebooks" / "10_your_own_task.py")
    cells = notebook.cells
    (place,) = (i for i, cell in enumerate(cells) if "# Your task goes here." in cell.source)
    cells[place].source = re.search(r"```python\n(.*?)```", cells[place - 1].source, re.S)[1]
    (parameters,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += (
        f"\nprofile, device, workers, results = 'smoke', 'cpu', 1, {str(tmp_path)!r}"
    )
    jupytext.write(notebook, tmp_path / "mine.py", fmt="py:percent")

    # Offline, the pretrained model's section is skipped; it does not read the task.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "MPLBACKEND": "agg"}
    command = [sys.executable, tmp_path / "mine.py"]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "10 steps, at a mean loss of" in done.stdout
    assert "This section is skipped" in done.stdout

    shown = ast.literal_eval(re.search(r"Every method: (.*)", done.stdout)[1])
    profile = load_profile("smoke")
    assert shown["layers"] == 1 != profile.config("add", "weight_decay", 0).layers
    runs = lihr.to_frame(lihr.load_runs(tmp_path / "smoke" / "runs"))
    assert set(runs.task) == {"digit_sums"}
    assert runs.model.value_counts().to_dict() == {"transformer": 8, "mlp": 6}
    as_shown = runs[list(shown)] == pd.Series(shown)
    assert as_shown[runs.model == "transformer"].all(axis=None)
    assert as_shown.drop(columns=["layers", "width"]).all(axis=None)
    assert "Consistency &" in (tmp_path / "smoke" / "tables" / "own_method.tex").read_text()
    assert (pd.read_csv(tmp_path / "smoke" / "tables" / "own_curvature.csv").stderr > 0).all()


def test_what_the_notebook_says_of_its_example():
    steps = published("own_steps").set_index("arm")
    trace = published("own_curvature").groupby("arm").trace.mean()
    orbit = published("own_leakage").set_index("partners").loc["orbit"]
    last = published("own_lora").iloc[-1]
    says(
        "10",
        f"It takes {steps.text['LIHR-RAND']} steps",
        f"weight decay takes {steps.text['Weight decay']}",
        f"{orbit.held_out:.0%} of its partners",
        f"is {trace['Weight decay']:,.0f} under weight decay, {trace['LIHR-RAND']:.0f} under LIHR",
        f"{trace['Noise only']:.0f} under noise alone",
        f"only {last.test_acc:.0%} of the held-out pairs",
    )
    ours = published("own_method").set_index("arm").loc["Consistency"]
    says("10", f"saves {ours.saving:.0%} of its steps", f"from {ours.low:.0%} to {ours.high:.0%}")
    race = published("runs_10").query("model == 'mlp'")
    race = race.assign(passes=race.passes_to_99 / race.steps_to_99).pivot(
        columns="arm", index="seed"
    )
    assert (race.steps_to_99["Consistency"] < race.steps_to_99["LIHR-RAND"]).sum() == 3
    assert list(race.passes[["Consistency", "LIHR-RAND"]].mean()) == [2, 1]
    assert orbit.held_out_reached == last.train_acc == 1
    assert all(steps.low[arm] < 0 < steps.high[arm] for arm in ("Weight decay", "Noise only"))
    assert steps.text["Random partners"].count(">") == 2
