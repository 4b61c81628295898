"""A user's batches and data sets, taken apart into examples."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

IGNORED = -100
"""Hugging Face's label for a token that carries no loss."""
_COLUMNS = ("attention_mask", "labels")


@dataclass(frozen=True)
class Example:
    """One input without its padding, on the CPU."""

    inputs: Tensor
    kept: Tensor | slice
    """Where it lies in its padded row."""
    targets: Tensor | None = None
    """Which of its tokens carry the loss, if it is for a causal language model."""
    label: Any = None


def input_of(item: Any, name: str) -> Any:
    """Find the model's input in a batch or an example: by its name, or as the first part."""
    if isinstance(item, Mapping):
        if name not in item:
            raise ValueError(
                f"There is no {name!r} among {list(item)}, so nothing to transform. If the input "
                "has another name, set model.main_input_name to it."
            )
        return item[name]
    in_parts = isinstance(item, tuple | list) and item and isinstance(item[0], Tensor)
    return item[0] if in_parts else item


def read_example(item: Any, name: str) -> Example:
    if isinstance(item, Example):
        return item
    row = torch.as_tensor(input_of(item, name)).cpu()
    parts = item if isinstance(item, Mapping) else {}
    kept: Tensor | slice = slice(None)
    if (mask := parts.get("attention_mask")) is not None and row.ndim == 1:
        kept = torch.as_tensor(mask).bool().cpu()
    if (given := parts.get("labels", parts.get("label"))) is None:
        return Example(row[kept], kept)
    try:
        labels = torch.as_tensor(given).cpu()
    except (TypeError, ValueError, RuntimeError):  # a column that the model never sees
        return Example(row[kept], kept)
    if labels.shape == row.shape and ((labels == row) | (labels == IGNORED)).all():
        targets = labels[kept] != IGNORED
        targets[:1] = False  # nothing predicts the first token
        return Example(row[kept], kept, targets, row[kept][targets].tolist())
    return Example(row[kept], kept, None, labels.tolist())


def split_batch(batch: Any, name: str) -> tuple[Tensor, list[Example]]:
    inputs = input_of(batch, name)
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        what = f"shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else type(inputs)
        raise ValueError(f"The batch's input has {what}: must be a tensor with a row an example.")
    parts = {name: inputs.detach().cpu()}
    if isinstance(batch, Mapping):
        positions = batch.get("position_ids")
        padded = batch.get("attention_mask") is not None
        if not padded and isinstance(positions, Tensor) and (positions[..., 1:] == 0).any():
            raise ValueError("The batch packs several examples into a row. Pad them instead.")
        parts |= {key: batch[key].cpu() for key in _COLUMNS if isinstance(batch.get(key), Tensor)}
    return inputs, list(read_examples(parts, name))


def read_examples(data: Any, name: str) -> Iterator[Example]:
    """Go through a data set, a `DataLoader`, a mapping of columns or any iterable of examples."""
    if isinstance(data, DataLoader):
        return (example for batch in data for example in split_batch(batch, name)[1])
    if isinstance(data, Mapping):
        columns = {key: data[key] for key in _COLUMNS if key in data}
        columns[name] = input_of(data, name)
        data = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    elif is_indexed(data):  # such a data set need not end its iteration at its length
        data = map(data.__getitem__, range(len(data)))
    return (read_example(item, name) for item in data)


def is_indexed(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__")
