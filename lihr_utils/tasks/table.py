"""A table's rows as examples. Every cell is read as text, so that a frame and its CSV agree."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lihr_utils.checks import brief

OWN_IDS_BELOW = 1000
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WHOLE = r"[-+]?[0-9]+"
_HEADER_FIRST = "It must be UTF-8 text, with the names of the columns in its first line."


def read_examples(
    table: Any, label: str, real_valued: bool | None
) -> tuple[Tensor, Tensor, list[str]]:
    """Return each distinct input, in sorted order, with its label; and the text of each id."""
    cells = _cells(table)
    named = [name for name in cells if name.casefold() == str(label).strip().casefold()]
    if len(named) != 1 or len(cells.columns) < 2:
        raise ValueError(
            f"label={label!r}: must name one of the columns {brief(list(cells))}, and leave "
            f"another for the inputs. {_HEADER_FIRST}"
        )
    _refuse(cells, cells == "", "is empty. Fill it in, or remove the row")
    answers, given = cells[named[0]], cells.drop(columns=named)
    numbers = _matching(given, _NUMBER)
    if real_valued is None:
        advice = "has a comma. Read the file with pandas.read_csv(path, sep=';', decimal=',')"
        _refuse(cells, _matching(given, r"[-+]?[\d.]+,\d+"), f"{advice}, or set real_valued=False")
        real_valued = (numbers & ~_matching(given, _WHOLE)).any(axis=None)
        _warn_of_text_among_numbers(cells[named] if real_valued else cells)
    words = _vocabulary(answers, [] if real_valued else given.to_numpy().flat)
    ids = {word: index for index, word in enumerate(words)}
    if real_valued:
        _refuse(cells, ~numbers, "is no number. To read all as symbols, set real_valued=False")
        values = torch.tensor(given.astype(float).to_numpy(), dtype=torch.float32)
    else:
        values = torch.tensor(given.map(ids.get).to_numpy())
    inputs, place = values.unique(dim=0, return_inverse=True)
    if real_valued and len(inputs) < len(given.astype(float).drop_duplicates()):
        raise ValueError(
            "Some rows differ only beyond the seven digits of float32, as timestamps do. Subtract "
            "each column's mean first."
        )
    clash = answers != answers.groupby(place.numpy()).transform("first")
    _refuse(cells, clash.to_frame(), "differs from an earlier row's. One input has only one label")
    labels = torch.empty(len(inputs), dtype=torch.int64)
    labels[place] = torch.tensor(answers.map(ids).to_numpy())
    return inputs, labels, words


def _cells(table: Any) -> pd.DataFrame:
    """Return the cells under their columns' names, less empty rows and columns."""
    if isinstance(table, pd.DataFrame):
        text = table.astype(str).where(table.notna(), "")
        table = pd.DataFrame([list(map(str, table.columns)), *text.to_numpy()])
    elif isinstance(table, str | os.PathLike):
        options: dict[str, Any] = {"header": None, "dtype": str, "keep_default_na": False}
        try:
            path = Path(table).expanduser()
            table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", **options)
        except Exception as error:
            raise ValueError(f"{table} cannot be read ({error}). {_HEADER_FIRST}") from None
    else:
        raise ValueError(f"table={brief(table)}: must be a DataFrame, or the path of a CSV file.")
    cells = table.fillna("").map(_spelling)
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]
    if len(cells) < 3:
        raise ValueError("The table needs a header and at least two rows.")
    names = cells.iloc[0]
    if names.str.fullmatch(r"|Unnamed: \d+").any() or names.duplicated().any():
        raise ValueError(
            f"Each of the columns {brief(list(names))} needs a name of its own. If one only "
            f"numbers the rows, remove it. {_HEADER_FIRST}"
        )
    return cells[(cells != names).any(axis=1)].set_axis(list(names), axis=1)


def _spelling(cell: str) -> str:
    """Give one symbol one spelling: pandas writes 3 as 3.0 in a column that has a gap."""
    if "." in cell and re.fullmatch(_NUMBER, cell.strip()) and float(cell).is_integer():
        return str(int(float(cell)))
    return unicodedata.normalize("NFC", cell.strip())


def _warn_of_text_among_numbers(cells: pd.DataFrame) -> None:
    for name, is_number in _matching(cells, _NUMBER).items():
        if 0.5 < is_number.mean() < 1:
            warnings.warn(
                f"Column {name!r} has {cells[name][~is_number].iloc[0]!r} among its numbers, which "
                "is read as one more symbol. If that is meant, set real_valued=False.",
                stacklevel=4,
            )


def _matching(cells: pd.DataFrame, pattern: str) -> pd.DataFrame:
    return cells.apply(lambda column: column.str.fullmatch(pattern))


def _refuse(cells: pd.DataFrame, wrong: pd.DataFrame, problem: str) -> None:
    for row, column in zip(*wrong.to_numpy().nonzero(), strict=True):
        name, found = wrong.columns[column], cells.iloc[row]
        raise ValueError(f"In the row {brief(list(found))}, {name}={found[name]!r} {problem}.")


def _vocabulary(labels: Iterable[str], symbols: Iterable[str]) -> list[str]:
    """Small whole numbers are their own ids. Otherwise labels come first, as they are classes."""
    classes, others = set(labels), set(symbols)
    counted = [str(number) for number in range(OWN_IDS_BELOW)]
    if (used := classes | others) <= set(counted):
        return counted[: max(map(int, used)) + 1]

    def by_value(word: str) -> tuple[float, str]:
        return float(word) if re.fullmatch(_NUMBER, word) else float("inf"), word

    return [*sorted(classes, key=by_value), *sorted(others - classes, key=by_value)]
