"""What holds for every notebook: one import, a complete plan, and tables that read as numbers."""

import ast
import re

import pandas as pd
import pytest
from helpers import PROJECT, published

import lihr_utils as lihr
from lihr_utils.cli.planning import demand_of
from lihr_utils.cli.sources import code_cells, notebook_sources
from lihr_utils.study.folders import result_folders

each_notebook = pytest.mark.parametrize("source", notebook_sources(), ids=lambda path: path.stem)
TABLES = sorted(PROJECT.glob("results/*/tables/*.md"))
COMMITTED_TABLES = [path for path in TABLES if path.parts[-3] in ("small", "paper")]


@each_notebook
def test_a_notebook_uses_one_import_and_public_names_alone(source):
    nodes = list(ast.walk(ast.parse(source.read_text(encoding="utf-8"))))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "lihr" in line] == ["import lihr_utils as lihr"]
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        assert not re.match("_[^_]", node.attr), ast.unparse(node)
        if ast.unparse(node.value) == "lihr":
            assert node.attr in lihr.__all__


@each_notebook
def test_planning_finds_all_that_a_notebook_was_drawn_from(source, tmp_path):
    """The lists come from executing the whole notebook, and the plan from its tagged cells."""
    parameters = {"profile": "small", "overrides": {}, "train": False, "device": "cpu"}
    parameters |= {"workers": 1, "results": tmp_path, "fresh_since": 0.0, "backend": "local"}
    demand, folders = demand_of(source, parameters), result_folders("small", tmp_path)

    def listed(kind, column):
        name = f"{kind}_{source.stem[:2]}"
        exists = (folders.tracked / "tables" / f"{name}.csv").exists()
        return set(published(name)[column]) if exists else set()

    # A stored run with another budget may serve, so the budget is left out.
    drawn = {run_id.rpartition("-")[0] for run_id in listed("runs", "id")}
    assert {config.trajectory_id for config in demand.runs.values()} == drawn
    planned = [code for tags, code in code_cells(source) if "plan" in tags]
    assert bool(drawn) == any(".runs(" in code for code in planned)
    assert {path.as_posix() for path in demand.measurements} == listed("measurements", "file")
    assert all(each.find(folders.store()) for each in demand.measurements.values())


@pytest.mark.parametrize("path", COMMITTED_TABLES, ids=lambda p: f"{p.parts[-3]}/{p.stem}")
def test_a_downloaded_table_reads_as_numbers(path):
    table = pd.read_csv(path.with_suffix(".csv"))
    numeric = table.select_dtypes("number").dropna(axis="columns", how="all").columns
    assert len(numeric) > 0
    if re.match(r"table_\d", path.stem):
        assert {"paper" in name.lower() for name in numeric} == {True, False}
