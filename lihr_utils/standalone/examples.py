"""A user's batches and data sets, taken apart into examples."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lihr_utils.transforms import IGNORED, columns_of, input_of

_COLUMNS = ("attention_mask", "labels")


@dataclass(frozen=True)
class Example:
    """One input without its padding, on the CPU."""

    inputs: Tensor
    targets: Tensor | None = None
    """Which of its tokens carry the loss, if it is for a causal language model."""
    label: Any = None


def read_example(item: Any, name: str) -> Example:
    if isinstance(item, Example):
        return item
    row = torch.as_tensor(input_of(item, name)).cpu()
    parts = item if isinstance(item, Mapping) else {}
    kept: Tensor | slice = slice(None)
    if (mask := parts.get("attention_mask")) is not None and row.ndim == 1:
        kept = torch.as_tensor(mask).bool().cpu()
    if (given := parts.get("labels", parts.get("label"))) is None:
        return Example(row[kept])
    try:
        labels = torch.as_tensor(given).cpu()
    except (TypeError, ValueError, RuntimeError):  # a column that the model never sees
        return Example(row[kept])
    if labels.shape == row.shape and ((labels == row) | (labels == IGNORED)).all():
        targets = labels[kept] != IGNORED
        targets[:1] = False  # nothing predicts the first token
        return Example(row[kept], targets, row[kept][targets].tolist())
    return Example(row[kept], None, labels.tolist())


def split_batch(batch: Any, name: str) -> list[Example]:
    parts = columns_of(batch, name)
    if isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor):
        parts["labels"] = batch["labels"]
    return list(read_examples(parts, name))


def read_examples(data: Any, name: str) -> Iterator[Example]:
    """Go through a data set, a `DataLoader`, a mapping of columns or any iterable of examples."""
    if isinstance(data, DataLoader):
        return (example for batch in data for example in split_batch(batch, name))
    if isinstance(data, Mapping):
        columns = {key: data[key] for key in _COLUMNS if key in data}
        columns[name] = input_of(data, name)
        data = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    elif is_indexed(data):  # such a data set need not end its iteration at its length
        data = map(data.__getitem__, range(len(data)))
    return (read_example(item, name) for item in data)


def is_indexed(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__")
