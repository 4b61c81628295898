"""Checked partners for a user's examples."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lihr_utils.standalone.examples import Example, split_batch
from lihr_utils.transforms import (
    IGNORED,
    Columns,
    Transform,
    check_alignment,
    loss_tokens,
    shown,
    transformed,
    unpadded,
)

DRAWS = 100
_COARSE = (torch.bfloat16, torch.float16)


class Partners:
    """Draws gx for each example of a batch, and refuses a transform that does harm."""

    def __init__(
        self,
        transform: Transform,
        batched: bool,
        label: Callable[[Tensor], Any] | None,
        held_out: Iterable[Example],
        name: str,
    ) -> None:
        self.transform, self.batched, self.label, self.name = transform, batched, label, name
        self._held_out: set[bytes] = set()
        # A batch in 16 bits can equal only the held-out examples that are rounded as it is.
        self._rounded: dict[torch.dtype, set[bytes]] = {dtype: set() for dtype in _COARSE}
        self._shapes: set[torch.Size] = set()
        self._labels: dict[bytes, list[Any]] = {}
        self._checked = False
        for each in held_out:
            self._held_out.add(row_key(each.inputs))
            for dtype, keys in self._rounded.items():
                keys.add(row_key(each.inputs.to(dtype)))
            self._shapes.add(each.inputs.shape)
            self._learn_label(each)

    def _learn_label(self, example: Example) -> None:
        key = row_key(_question(example, example.inputs))
        self._labels.setdefault(key, []).append(example.label)

    def _held_out_among(self, inputs: Tensor, rows: list[int], forms: list[Any]) -> list[int]:
        """A held-out prompt counts with its answer or without: `forms` has the masks of both."""
        if not self._held_out or not forms:
            return []
        keys = self._rounded.get(inputs.dtype, self._held_out)
        values = _comparable(inputs if len(rows) == len(inputs) else inputs[rows])
        pairs = zip(rows, values, strict=True)
        return sorted({row for row, x in pairs for masks in forms if _key(x[masks[row]]) in keys})

    def check_held_out(self, batch: Any) -> None:
        """On the first batch, speak up if the held-out examples could keep nothing out, or all."""
        if self._checked or not self._held_out:
            return
        examples = split_batch(batch, self.name)
        shape = examples[0].inputs.shape
        if odd := [tuple(other) for other in self._shapes if len(other) != len(shape)]:
            raise ValueError(
                f"held_out has an item of shape {odd[0]}, and an example has shape {tuple(shape)}. "
                "Pass the inputs alone, a data set or a DataLoader."
            )
        self._checked = True
        whole = {each.inputs.shape for each in examples}
        prompts = {_question(each, each.inputs).shape for each in examples}
        if not self._shapes & (whole | prompts) or len(self._shapes) == 1 < len(whole):
            warnings.warn(
                "The held-out examples' lengths are unlike this batch's, so they may be drawn as "
                "partners. If either are padded, give both with an attention_mask.",
                stacklevel=5,
            )
        forms = [(each.inputs, _question(each, each.inputs)) for each in examples]
        if 2 * sum(not self._held_out.isdisjoint(map(row_key, two)) for two in forms) > len(forms):
            warnings.warn(
                "Most of this batch is itself held out, so few partners will be allowed. Keep "
                "the training examples out of held_out.",
                stacklevel=5,
            )

    def draw(self, given: Columns, generator: torch.Generator, leak: bool = False) -> Columns:
        """Return partners that are not held out; x itself where there seems to be none."""
        inputs, real = given[self.name], unpadded(given, self.name)
        kept: Any = [...] * len(inputs) if real.all() else real.numpy()
        targets = loss_tokens(given, self.name)
        forms = [] if leak else [kept] if targets is None else [kept, (real & ~targets).numpy()]
        drawn: Columns = {}
        rows = list(range(len(inputs)))
        for waiting in [rows] if self.batched else [[row] for row in rows]:
            for _ in range(DRAWS):
                where: Any = waiting if self.batched else (waiting[0], kept[waiting[0]])
                where = ... if where is rows else where  # a list of all rows is slow to index by
                result = self._transformed(inputs[where], generator)
                for key in result.keys() & given.keys():
                    if key not in drawn:
                        drawn[key] = given[key].clone()
                    drawn[key][where] = result[key].to(given[key])
                if not (waiting := self._held_out_among(drawn[self.name], waiting, forms)):
                    break
            else:
                for key, column in drawn.items():
                    column[waiting] = given[key][waiting]
        check_alignment(given, drawn, self.name)
        self._check_labels(inputs, drawn[self.name], kept)
        return drawn

    def _transformed(self, inputs: Tensor, generator: torch.Generator) -> Columns:
        try:
            return transformed(self.transform, inputs, self.name, generator)
        except IndexError as error:
            if not self.batched:
                error.add_note("If the transform takes a batch, as a Task's does: batched=True.")
            raise

    def _check_labels(self, inputs: Tensor, partners: Tensor, kept: Sequence[Any]) -> None:
        if (label := self.label) is None:
            return
        before, after = (
            label(x.clone())
            if self.batched
            else [label(row[mask].clone()) for row, mask in zip(x, kept, strict=True)]
            for x in (inputs, partners)
        )
        if not isinstance(_plain(before), Sized) or len(before) != len(inputs):
            raise ValueError("With batched=True, label(inputs) must return a label for each row.")
        for row, (one, other) in enumerate(zip(_plain(before), _plain(after), strict=True)):
            if not _agree(one, other):
                raise _label_changed(inputs[row][kept[row]], one, partners[row][kept[row]], other)

    def audit(self, examples: Callable[[], Iterable[Example]], generator: torch.Generator) -> None:
        """Transform each example, and compare labels wherever that gives a known one."""
        for each in examples():
            self._learn_label(each)
        for each in examples():
            given = {self.name: each.inputs[None]}
            if each.targets is not None:
                given["labels"] = each.inputs.where(each.targets, IGNORED)[None]
            partner = self.draw(given, generator, leak=True)[self.name][0]
            labels = self._labels.get(row_key(_question(each, partner)), [each.label])
            if each.label not in labels and None not in (each.label, *labels):
                raise _label_changed(each.inputs, each.label, partner, labels[0])


def row_key(row: Tensor) -> bytes:
    return _key(_comparable(row))


def _comparable(inputs: Tensor) -> np.ndarray:
    """Give equal numbers equal bytes, whatever their type. Adding 0 turns −0 into 0."""
    return (inputs.detach().float() + 0.0).numpy()


def _key(values: np.ndarray) -> bytes:
    return hashlib.sha256(values.tobytes()).digest()


def _question(example: Example, row: Tensor) -> Tensor:
    return row if example.targets is None else row[~example.targets]


def _agree(one: Any, other: Any) -> bool:
    """Real-valued labels may differ by rounding."""
    if _plain(one) == _plain(other):
        return True
    try:
        a, b = torch.as_tensor(one), torch.as_tensor(other)
    except (TypeError, ValueError, RuntimeError):
        return False
    return a.is_floating_point() and a.shape == b.shape and torch.allclose(a, b.to(a), 1e-4, 1e-5)


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _label_changed(inputs: Tensor, label: Any, partner: Tensor, other: Any) -> ValueError:
    return ValueError(
        f"transform changes a label: {shown(inputs)} has label {_plain(label)}, but it became "
        f"{shown(partner)}, which has label {_plain(other)}."
    )
