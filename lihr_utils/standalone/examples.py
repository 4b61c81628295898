"""A user's batches, taken apart into examples, and checked partners for them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
"""Hugging Face's label for a token that carries no loss."""
DRAWS = 100

Transform = Callable[[Tensor, torch.Generator], Any]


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
            raise ValueError(f"There is no {name!r} among {list(item)}, so nothing to transform.")
        return item[name]
    in_parts = isinstance(item, tuple | list) and item and isinstance(item[0], Tensor)
    return item[0] if in_parts else item


def read_example(item: Any, name: str) -> Example:
    row = torch.as_tensor(input_of(item, name)).cpu()
    parts = item if isinstance(item, Mapping) else {}
    kept: Tensor | slice = slice(None)
    if (mask := parts.get("attention_mask")) is not None and row.ndim == 1:
        kept = torch.as_tensor(mask).bool().cpu()
    if (given := parts.get("labels", parts.get("label"))) is None:
        return Example(row[kept], kept)
    labels = torch.as_tensor(given).cpu()
    if labels.shape == row.shape and ((labels == row) | (labels == IGNORED)).all():
        targets = labels[kept] != IGNORED
        return Example(row[kept], kept, targets, row[kept][targets].tolist())
    return Example(row[kept], kept, None, labels.tolist())


def split_batch(batch: Any, name: str) -> tuple[Tensor, list[Example]]:
    inputs = input_of(batch, name)
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        what = f"shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else type(inputs)
        raise ValueError(f"The batch's input has {what}: must be a tensor with a row an example.")
    parts = {name: inputs.detach().cpu()}
    if isinstance(batch, Mapping):
        known = ("attention_mask", "labels")
        parts |= {key: batch[key].cpu() for key in known if isinstance(batch.get(key), Tensor)}
    rows = (dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True))
    return inputs, [read_example(row, name) for row in rows]


class Partners:
    """Draws gx for one example at a time, and refuses a transform that does harm."""

    def __init__(
        self,
        transform: Transform,
        label: Callable[[Tensor], Any] | None,
        held_out: Iterable[Tensor],
    ) -> None:
        self.transform, self.label = transform, label
        self.held_out = set(map(_key, held_out))

    def draw(self, example: Example, generator: torch.Generator) -> Tensor:
        """Return a partner that is not held out; x itself if there seems to be none."""
        for _ in range(DRAWS):
            partner = self._transformed(example, generator)
            if not self.held_out or _key(partner) not in self.held_out:
                return partner
        return example.inputs

    def audit(self, examples: list[Example], others: list[Example], generator: Any) -> None:
        """Transform each example, and compare labels wherever that gives a known one."""
        known: dict[bytes, list[Any]] = {}
        for each in (*examples, *others):
            known.setdefault(_question(each, each.inputs), []).append(each.label)
        for each in examples:
            partner = self._transformed(each, generator)
            labels = known.get(_question(each, partner), [each.label])
            if each.label not in labels and None not in (each.label, *labels):
                raise _label_changed(each.inputs, each.label, partner, labels[0])

    def _transformed(self, example: Example, generator: torch.Generator) -> Tensor:
        inputs = example.inputs
        result = self.transform(inputs.clone(), generator)
        try:
            partner = torch.as_tensor(result)
        except (TypeError, ValueError, RuntimeError):
            kind = type(result).__name__
            raise ValueError(f"transform returned a {kind}: it must return a tensor.") from None
        if partner.shape != inputs.shape:
            raise ValueError(
                f"transform changes a length: it turned shape {tuple(inputs.shape)} into "
                f"{tuple(partner.shape)}. x and gx must align token by token, so write what "
                "changes at a fixed width."
            )
        if partner.is_floating_point() and not inputs.is_floating_point():
            raise ValueError(f"transform returned {partner.dtype}: it must return token ids.")
        partner = partner.to(inputs)
        if example.targets is not None and (partner != inputs)[example.targets].any():
            raise ValueError(
                f"transform changes a label: it turned {_shown(inputs)} into {_shown(partner)}, "
                "and altered a token that carries the loss. Leave the answer as it is, and give "
                f"the prompt's tokens the label {IGNORED}."
            )
        if self.label is not None:
            before, after = (_plain(self.label(row.clone())) for row in (inputs, partner))
            if before != after:
                raise _label_changed(inputs, before, partner, after)
        return partner


def _key(row: Tensor) -> bytes:
    return (row.float() if row.is_floating_point() else row.long()).numpy().tobytes()


def _question(example: Example, row: Tensor) -> bytes:
    return _key(row if example.targets is None else row[~example.targets])


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _shown(row: Tensor) -> str:
    return str(row.tolist()) if row.numel() <= 64 else f"an example of shape {tuple(row.shape)}"


def _label_changed(inputs: Tensor, label: Any, partner: Tensor, other: Any) -> ValueError:
    return ValueError(
        f"transform changes a label: {_shown(inputs)} has label {label}, but it became "
        f"{_shown(partner)}, which has label {other}."
    )
