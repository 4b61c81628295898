"""Seeds into a mean and a table's cell. A censored run is never dropped or taken at its budget."""

import math
from collections.abc import Sequence

import pandas as pd

from lihr_utils.checks import unknown_name
from lihr_utils.study.frames import FINISHED, NOT_RUN, Runs, to_frame
from lihr_utils.study.markup import NO_VALUE, number_text

_REASONS = (NOT_RUN, "diverged", "failed", "never reached")


def summarize(
    frame: Runs,
    column: str = "steps_to_99",
    by: str | Sequence[str] = ("task", "arm"),
    format: str = "{:,.0f}",
) -> pd.DataFrame:
    """Return a row for each group: `mean`, `std`, `seeds`, `missing` and `text`.

    The mean is NaN unless every seed has a value. The text is then each seed's own, as in
    "1,000; > 5,000; diverged", where the bound on a column `steps_to_*` is the frame's `steps`.
    """
    frame = frame if isinstance(frame, pd.DataFrame) else to_frame(frame)
    by = [by] if isinstance(by, str) else list(by)
    for name in {column, *by} - set(frame.columns):
        raise unknown_name("column", name, map(str, frame.columns))
    rows = []
    needed = frame.columns.intersection([column, *by, "status", "steps"])  # for speed
    for keys, group in frame[needed].groupby(by, sort=False, dropna=False):
        values = group[column].astype(float)
        mean, std = values.mean(skipna=False), values.std(skipna=False)
        if math.isnan(mean):
            text = _each_seed(group, column, format)
        else:
            text = " ± ".join(number_text(value, format) for value in (mean, std)[: len(values)])
            if "status" in group and (diverged := (group["status"] == "diverged").sum()):
                text += f" ({diverged} then diverged)"
        rows.append((*keys, mean, std, len(values), int(values.isna().sum()), text))
    summary = pd.DataFrame(rows, columns=[*by, "mean", "std", "seeds", "missing", "text"])
    return summary.astype({"mean": float, "std": float})


def _each_seed(group: pd.DataFrame, column: str, format: str) -> str:
    cells = []
    for row in group.to_dict("records"):
        status, last_step = row.get("status"), row.get("steps")
        if pd.notna(row[column]):
            cells.append(number_text(row[column], format))
        elif status in _REASONS:
            cells.append(status)
        elif column.startswith("steps_to") and status in FINISHED and pd.notna(last_step):
            cells.append(f"> {number_text(last_step, format)}")
        else:
            cells.append(NO_VALUE)
    if len(cells) > 1 and len(set(cells)) == 1:
        return cells[0] if cells[0] in (NOT_RUN, NO_VALUE) else f"{cells[0]} (all)"
    return "; ".join(cells)
