"""A table as CSV, Markdown or LaTeX. Whatever is in a cell or a caption stays text."""

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from lihr_utils.checks import unknown_name

NO_VALUE = "—"
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"[": "{[}", "]": "{]}", "—": "---", "−": "$-$", "×": r"$\times$", "±": r"$\pm$"}
    | {"²": "$^2$", "α": r"$\alpha$", "σ": r"$\sigma$", "ρ": r"$\rho$", "λ": r"$\lambda$"}
    | {"τ": r"$\tau$", "β": r"$\beta$", "∞": r"$\infty$", "√": r"$\surd$", "·": r"$\cdot$"}
    | {"‖": r"$\|$", "½": r"$\frac12$", "ᵀ": r"$^\top$", "₊": "$_+$", "₀": "$_0$", "₁": "$_1$"}
    | {"₂": "$_2$", "“": "``", "”": "''", "†": r"$\dagger$"}
    | {"≈": r"$\approx$", "→": r"$\to$", "–": "--", "’": "'", "η": r"$\eta$"}
    | {"₃": "$_3$", "≤": r"$\le$", "≥": r"$\ge$", "§": r"\S{}", "÷": r"$\div$"}
)


def number_text(value: Any, pattern: str | None = None) -> str:
    """By default, three digits and no exponent for a large value. Zero has no sign."""
    if pattern is None:
        pattern = "{:,.0f}" if abs(value) >= 100 or float(value).is_integer() else "{:.3g}"
    text = pattern.format(value)
    return re.sub(r"^-(?=[^1-9]*$)(?=0)", "", text).replace("-", "−")


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """Make a named index into columns, and give each column one name."""
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"A table must be a DataFrame, and this is a {type(frame).__name__}.")
    frame = frame.reset_index() if any(frame.index.names) else frame
    parts = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    names = [", ".join(filter(None, map(str, own))) for own in parts]
    return frame.set_axis(names, axis="columns").drop(columns="run", errors="ignore")


def as_text(frame: pd.DataFrame, formats: Mapping[str, str]) -> pd.DataFrame:
    for name in formats.keys() - set(frame.columns):
        raise unknown_name("column in formats", name, frame.columns)

    def cell(value: object, pattern: str | None) -> str:
        if pd.isna(value) is True:
            return NO_VALUE
        if isinstance(value, bool | np.bool_):
            return "yes" if value else "no"
        return number_text(value, pattern) if isinstance(value, Real) else str(value)

    patterns = [formats.get(name) for name in frame.columns]
    rows = [list(map(cell, row, patterns)) for row in frame.to_numpy(dtype=object)]
    return pd.DataFrame(rows, columns=frame.columns)


def _one_line(value: object) -> str:
    return " ".join(str(value).split())


def markdown_text(value: object) -> str:
    text = re.sub(r"([\\`*_\[\]|~])", r"\\\1", _one_line(value))
    # Jupyter finds maths before it reads backslashes, so a dollar needs an element of its own.
    return text.replace("&", "&amp;").replace("<", "&lt;").replace("$", "<span>$</span>")


def latex_text(value: object) -> str:
    return _one_line(value).translate(_LATEX)


def to_markdown(frame: pd.DataFrame, caption: str) -> str:
    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    rows = [line(frame.columns), line(["---"] * frame.shape[1]), *map(line, frame.to_numpy())]
    return "\n".join([markdown_text(caption), "", *rows, ""])


def to_latex(frame: pd.DataFrame, caption: str) -> str:
    """Write a float that needs the booktabs and adjustbox packages."""

    def line(cells: Iterable[object]) -> str:
        return " & ".join(map(latex_text, cells)) + r" \\"

    lines = [
        r"% \usepackage{booktabs,adjustbox}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.8\textheight}",
        rf"\begin{{tabular}}{{{'l' * frame.shape[1]}}}",
        r"\toprule",
        line(frame.columns),
        r"\midrule",
        *map(line, frame.to_numpy()),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def to_csv(frame: pd.DataFrame) -> str:
    def defuse(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            return int(value)  # a count is a float wherever its column has a NaN
        if isinstance(value, float):
            return float(f"{value:.10g}")  # the last digits differ from one CPU to another
        is_formula = isinstance(value, str) and re.match(r"\s*([=+@]|-[^\d.])", value)
        return f"'{value}" if is_formula else value

    frame = frame.drop(columns="run", errors="ignore")
    cells = [[defuse(value) for value in row] for row in frame.to_numpy(dtype=object)]
    safe = pd.DataFrame(cells, columns=frame.columns, dtype=object)
    return str(safe.to_csv(index=False, lineterminator="\n"))
