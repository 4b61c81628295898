"""The values that the paper prints, to be shown beside ours.

paper_tables.csv holds Tables 1, 2 and 4 to 7 of Zhang, Zhang, Liu and Ré (2025).
docs/deviations.md says how the rows of Table 1 and the method of Table 7 were identified.
"""

import csv
from pathlib import Path

import pandas as pd

TABLES = (1, 2, 4, 5, 6, 7)


def _as_printed(row: dict[str, str]) -> str:
    if not row["mean"]:
        return "did not grok"
    if row["mean"].startswith("≤"):
        return row["mean"]
    digits = 0 if row["table"] in ("4", "7") else 1
    return f"{float(row['mean']):,.{digits}f} ± {float(row['std']):,.{digits}f}"


def paper_table(number: int) -> pd.DataFrame:
    """Return the paper's Table 1, 2, 4, 5, 6 or 7, ready to be merged with a summary of ours.

    The columns are `task`, `method`, `alpha` in Table 7, the mean `paper`, `paper_std`, and
    `paper_text` as it is printed. Accuracies are in percent. Table 6's "≤ 1.0" counts as 1.

    >>> paper_table(4).set_index(["task", "method"]).loc[("add", "lihr_max"), "paper_text"]
    '5,300 ± 500'
    """
    if number not in TABLES:
        raise ValueError(f"number={number!r}: must be one of {', '.join(map(str, TABLES))}.")
    with Path(__file__).with_name("paper_tables.csv").open(encoding="utf-8") as file:
        frame = pd.DataFrame(
            {
                "task": row["task"],
                "method": row["method"],
                "alpha": float(row["alpha"] or "nan"),
                "paper": float(row["mean"].lstrip("≤ ") or "nan"),
                "paper_std": float(row["std"] or "nan"),
                "paper_text": _as_printed(row),
            }
            for row in csv.DictReader(file)
            if int(row["table"]) == number
        )
    return frame.dropna(axis="columns", how="all")
