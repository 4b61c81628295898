"""What a notebook asks of a profile's store, found by running its cells tagged "plan"."""

import ast
import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lihr_utils.cli.sources import NotebookError, code_cells
from lihr_utils.study.demand import Demand, planning

_ASKING = ("study.runs", "study.measure")


def demand_of(source: Path, parameters: Mapping[str, Any]) -> Demand:
    """Raise rather than overlook: every cell that asks must be tagged, and must find a `Study`."""
    cells = list(code_cells(source))
    for line in (line for tags, code in cells if "plan" not in tags for line in _asks(code)):
        raise NotebookError(f'{source.name}, line {line}: this cell needs the tag "plan".')
    planned = [code for tags, code in cells if "plan" in tags]
    # As in a kernel, what a cell defines belongs to __main__, and so reaches workers by value.
    names = {"__name__": "__main__", **parameters}
    with planning() as demand, redirect_stdout(io.StringIO()):
        for code in planned:
            exec(compile(code, str(source), "exec"), names)
    if planned and not demand.studies:
        raise NotebookError(f'{source.name}: no cell with the tag "plan" makes a Study.')
    return demand


def _asks(code: str) -> list[int]:
    """List the lines that may train or measure."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in _ASKING
        and "stored_only" not in {keyword.arg for keyword in node.keywords}
    ]
