"""A notebook that trains both kinds of model and measures them, from top to bottom on CUDA."""

import pytest
from helpers import PROJECT

import lihr_utils as lihr
from lihr_utils.cli.sources import code_cells


@pytest.mark.gpu
def test_notebook_03_runs_on_the_device(tmp_path):
    names = {"__name__": "__main__"}
    for tags, code in code_cells(PROJECT / "notebooks" / "03_hessian_directions.py"):
        exec(code, names)
        if "parameters" in tags:
            names |= {"profile": "smoke", "train": True, "device": "cuda", "results": tmp_path}
            names["overrides"] = {"seeds": [0], "max_steps": 2, "measure_alphas": [0.4]}
    runs = lihr.load_runs(tmp_path / "smoke" / "runs")
    assert {run.record["machine"]["device"] for run in runs} == {"cuda"}
    assert {run.settings["model"] for run in runs} == {"transformer", "llama"}
    assert list(tmp_path.glob("smoke/runs/*/*/measurements/*.json"))
    assert (tmp_path / "smoke" / "figures" / "figure_3.png").exists()
