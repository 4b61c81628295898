"""The values that the paper prints, to be shown beside ours.

paper_tables.csv holds Tables 1, 2 and 4 to 7 of Zhang, Zhang, Liu and Ré (2025).
docs/deviations.md says how the rows of Table 1 and the method of Table 7 were identified.
"""

import csv
from functools import cache
from pathlib import Path

NO_VALUE = "—"


@cache
def _rows() -> dict[tuple[int, str, str, float | None], dict[str, str]]:
    with Path(__file__).with_name("paper_tables.csv").open(encoding="utf-8") as file:
        return {
            (int(r["table"]), r["task"], r["method"], float(r["alpha"]) if r["alpha"] else None): r
            for r in csv.DictReader(file)
        }


def paper_mean(table: int, task: str, method: str, alpha: float | None = None) -> float | None:
    row = _rows().get((table, task, method, alpha))
    return None if row is None else float(row["mean"])


def paper_tasks(table: int) -> list[str]:
    return list(dict.fromkeys(task for number, task, *_ in _rows() if number == table))


def tabled_tasks(method: str, *besides: str) -> list[str]:
    """List the tasks on which Table 4 has a method, and any others that are given."""
    return [*besides, *(task for task in paper_tasks(4) if paper_mean(4, task, method))]


def paper_cell(table: int, task: str, method: str, alpha: float | None = None) -> str:
    row = _rows().get((table, task, method, alpha))
    if row is None:
        return NO_VALUE
    if not row["mean"]:
        return "did not grok"
    if row["mean"].startswith("≤"):
        return row["mean"]
    digits = 0 if table in (4, 7) else 1
    return f"{float(row['mean']):,.{digits}f} ± {float(row['std']):,.{digits}f}"
