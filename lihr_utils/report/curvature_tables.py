"""Tables of stored measurements, as frames of text."""

import math
from collections.abc import Mapping

import pandas as pd

from lihr_utils.report.summaries import NOT_RUN
from lihr_utils.runs.curve import GROKKED
from lihr_utils.study.correlation import Correlation, kendall
from lihr_utils.study.gathering import why_empty

_SHARES = ("test_acc", "error")


def number(value: float) -> str:
    """Three significant digits, and no exponent for a large value."""
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}").replace("-", "−")


def over_seeds(frame: pd.DataFrame, column: str) -> str:
    if frame.empty:
        return why_empty(frame)
    values = [frame[column].mean(), frame[column].std()][: len(frame)]
    if column in _SHARES:
        return " ± ".join(f"{value:.1%}" for value in values)
    # Three digits of the larger, and as many decimals of the other.
    largest = max(map(abs, values))
    decimals = max(0, 2 - math.floor(math.log10(largest))) if 0 < largest < math.inf else 0
    return " ± ".join(f"{value:z,.{decimals}f}" for value in values).replace("-", "−")


def by_model(rows: Mapping[str, pd.DataFrame], columns: Mapping[str, str]) -> pd.DataFrame:
    return pd.DataFrame(
        {"Model": name} | {label: over_seeds(frame, column) for column, label in columns.items()}
        for name, frame in rows.items()
    )


def ratio(top: pd.Series, bottom: pd.Series, quantity: str) -> str:
    """Give a ratio ± its standard error, unless the divisor cannot be told from zero."""
    a, b, error_a, error_b = (
        row[name] for name in (quantity, f"{quantity}_stderr") for row in (top, bottom)
    )
    if b <= 2 * error_b:
        return "undefined"
    return f"{a / b:.2f} ± {math.hypot(error_a, a / b * error_b) / b:.2f}".replace("-", "−")


def direction_ratios(frame: pd.DataFrame) -> pd.DataFrame:
    """Different-label over invariant: at the start, once the training set is fitted, and last."""
    rows = []
    for seed, own in frame.groupby("seed"):
        cells = dict(own.set_index(["step", "direction", "normalised"]).iterrows())
        fitted = own.loc[own["train_acc"] >= GROKKED, "step"]
        for step in sorted({own["step"].min(), *fitted.nsmallest(1), own["step"].max()}):
            accuracy = own.loc[own["step"] == step, "test_acc"].iloc[0]
            for invariant in ("orbit", "train"):
                row = {"Seed": str(seed), "Step": f"{step:,}", "Invariant partners": invariant}
                row["Held-out accuracy"] = "—" if math.isnan(accuracy) else f"{accuracy:.0%}"
                for normalised, suffix in ((False, ""), (True, ", normalised")):
                    top, bottom = (
                        cells.get((step, d, normalised)) for d in ("different", invariant)
                    )
                    for name in ("trace", "loss"):
                        missing = top is None or bottom is None
                        row[name.capitalize() + suffix] = (
                            NOT_RUN if missing else ratio(top, bottom, name)
                        )
                rows.append(row)
    return pd.DataFrame(rows or [{"Ratio": why_empty(frame)}])


def last_ratios(frame: pd.DataFrame) -> list[str]:
    """Say, for each seed, where Definition 2.5's ratio ends."""
    if frame.empty:
        return [f"There is no ratio: {why_empty(frame)}."]
    table = direction_ratios(frame)
    last = table[table["Invariant partners"] == "orbit"].groupby("Seed", sort=False).tail(1)
    return [
        f"Seed {row['Seed']}, step {row['Step']}: over the whole orbit, the ratio is "
        f"{row['Trace']} for the trace and {row['Loss']} for the loss. With normalised logits "
        f"it is {row['Trace, normalised']} and {row['Loss, normalised']}."
        for row in last.to_dict("records")
    ]


def correlations(
    frame: pd.DataFrame, measures: Mapping[str, str], against: str
) -> dict[str, Correlation]:
    return {
        label: Correlation(missing=why_empty(frame))
        if frame.empty
        else kendall(frame[column], frame[against])
        for column, label in measures.items()
    }


def correlation_table(columns: Mapping[str, Mapping[str, Correlation]]) -> pd.DataFrame:
    cells = {
        title: {name: str(tau) for name, tau in each.items()} for title, each in columns.items()
    }
    return pd.DataFrame(cells).reset_index(names="Measure")
