"""A classification task on tokens or real numbers, with an optional label-preserving transform."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lihr_utils.checks import is_finite_number, whole_number
from lihr_utils.randomness import keyed_generator
from lihr_utils.transforms import IF_IMAGES, Transform, shown, transformed

MAX_LENGTH = 256
MAX_VOCABULARY = 100_000
UNKNOWN = -1
_ROWS_AT_ONCE = 8192

Split = tuple[Tensor, Tensor]


class RowIndex:
    """Finds inputs in a fixed table, by a 64-bit hash of each."""

    def __init__(self, rows: Tensor) -> None:
        generator = keyed_generator(0, "row hash")
        self._multipliers = torch.randint(2**62, rows.shape[1:], generator=generator) * 2 + 1
        self._hashes, self._order = self._hash(rows).sort()

    def _hash(self, rows: Tensor) -> Tensor:
        within = tuple(range(-self._multipliers.ndim, 0))
        parts = rows.split(_ROWS_AT_ONCE)
        return torch.cat([(_as_whole(part) * self._multipliers).sum(within) for part in parts])

    def find(self, rows: Tensor) -> Tensor:
        """Return each row's position in the table, or -1 where it is absent."""
        hashes = self._hash(rows)
        nearest = torch.searchsorted(self._hashes, hashes).clamp(max=len(self._hashes) - 1)
        return torch.where(self._hashes[nearest] == hashes, self._order[nearest], -1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Task:
    """Training and held-out examples, and the group that keeps their labels.

    Inputs are token ids of shape (examples, length), or real numbers of shape (examples, ...), such
    as images, which need a model of your own. Labels are class ids of shape (examples,).

    `transform(inputs, generator)` applies a uniformly random group element to each row, and takes
    all its randomness from `generator`. Methods without partners do not need it.
    `label(inputs)` gives the true label of any rows. It lets `check_invariance` judge transformed
    inputs that are in neither split.
    `vocab_size` and `num_classes` default to one more than the largest id in the data.
    `padding` is the id that fills rows up to one length, on either side.
    `words` gives the text of each id, for a pretrained model to read: a prompt is its words with
    spaces between them, and the answer is `words[label]`.
    """

    name: str
    train_inputs: Tensor
    train_labels: Tensor
    test_inputs: Tensor
    test_labels: Tensor
    transform: Transform | None = None
    label: Callable[[Tensor], Tensor] | None = None
    vocab_size: int = 0
    num_classes: int = 0
    padding: int | None = None
    words: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"name={self.name!r}: must be some text.")
        for split in ("train", "test"):
            inputs = self._adopt(f"{split}_inputs", dimensions=2)
            labels = self._adopt(f"{split}_labels", dimensions=1)
            if len(inputs) != len(labels):
                raise ValueError(
                    f"{split}_inputs has {len(inputs)} rows but {split}_labels has {len(labels)}."
                )
        if (kind := _kind(self.train_inputs)) != _kind(self.test_inputs):
            raise ValueError(
                f"Rows of train_inputs have {kind} and rows of test_inputs "
                f"{_kind(self.test_inputs)}: they must be equally long, and of one kind."
            )
        self._settle_size("num_classes", self.train_labels, self.test_labels)
        self._settle_words()
        if not self.train_inputs.is_floating_point():
            whole_number("the length of an input", self.length, 1, MAX_LENGTH)
            self._settle_size("vocab_size", self.train_inputs, self.test_inputs)
            self._check_padding()
        elif self.padding is not None:
            raise ValueError(f"padding={self.padding!r}: real-valued inputs have none.")
        if (shared := self.is_held_out(self.train_inputs)).any():
            raise ValueError(
                f"{int(shared.sum())} training inputs are also in test_inputs, such as "
                f"{shown(self.train_inputs[shared][0])}. The splits must not overlap."
            )

    @classmethod
    def from_table(
        cls,
        path_or_frame: Any,
        label: str = "label",
        train_fraction: float = 0.5,
        seed: int = 0,
        transform: Transform | None = None,
        *,
        name: str | None = None,
        real_valued: bool | None = None,
    ) -> Self:
        """Split the distinct rows of a DataFrame or CSV file. Every column but `label` is input.

        Cells are symbols, whose ids `words` lists; or real numbers, if any input has decimals.
        `real_valued` overrules that. `name` defaults to the file's.
        """
        from lihr_utils.tasks.table import read_examples  # pandas, which workers never need

        inputs, labels, words = read_examples(path_or_frame, label, real_valued)
        size = len(inputs)
        cut = round(train_fraction * size) if is_finite_number(train_fraction) else 0
        if not 0 < cut < size:
            raise ValueError(
                f"train_fraction={train_fraction!r}: must leave at least one of the {size:,} "
                "distinct inputs on either side."
            )
        generator = keyed_generator(whole_number("seed", seed, 0), "split")
        train, test = torch.randperm(size, generator=generator).tensor_split([cut])
        is_file = isinstance(path_or_frame, str | os.PathLike)
        return cls(
            name=name or (Path(path_or_frame).stem if is_file else "table"),
            train_inputs=inputs[train],
            train_labels=labels[train],
            test_inputs=inputs[test],
            test_labels=labels[test],
            transform=transform,
            words=words,
        )

    @torch.inference_mode(False)  # tasks are cached, and a later caller may need gradients
    def _adopt(self, name: str, dimensions: int) -> Tensor:
        """Keep a private copy, so that the task cannot change behind its fingerprint."""
        try:
            ids = torch.as_tensor(getattr(self, name))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} must be a rectangular array of ids: {error}") from None
        if ids.numel() == 0:
            raise ValueError(f"{name} is empty: each split needs at least one example.")
        real = ids.is_floating_point() and ids.ndim >= dimensions > 1
        if not real and (ids.ndim != dimensions or ids.is_floating_point() or ids.min() < 0):
            raise ValueError(
                f"{name} must be a {dimensions}-dimensional array of whole numbers from 0 up, not "
                f"{ids.dtype} of shape {tuple(ids.shape)} with minimum {ids.min().item()}."
                + f" {IF_IMAGES}"
                * (ids.ndim > dimensions > 1)
            )
        ids = ids.detach().to("cpu", torch.float32 if real else torch.int64, copy=True).contiguous()
        if real and not ids.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity: every value must be finite.")
        object.__setattr__(self, name, ids)
        return ids

    def _settle_size(self, name: str, *ids: Tensor) -> None:
        needed = max(int(part.max()) for part in ids) + 1
        size = whole_number(name, getattr(self, name) or needed, needed, MAX_VOCABULARY)
        object.__setattr__(self, name, size)

    def _settle_words(self) -> None:
        if (words := self.words) is None:
            return
        if not isinstance(words, list | tuple) or not all(isinstance(w, str) for w in words):
            raise ValueError(f"words={words!r:.60}: must be a list with a text for each id.")
        tokens = [x for x in (self.train_inputs, self.test_inputs) if not x.is_floating_point()]
        largest = max((int(x.max()) for x in tokens), default=0)
        if len(words) < (needed := max(largest + 1, self.num_classes, self.vocab_size)):
            raise ValueError(f"words has {len(words)} entries: the ids and labels need {needed}.")
        object.__setattr__(self, "words", tuple(words))
        object.__setattr__(self, "vocab_size", len(words))

    def _check_padding(self) -> None:
        if self.padding is None:
            return
        padding = whole_number("padding", self.padding, 0, self.vocab_size - 1)
        object.__setattr__(self, "padding", padding)
        if any((x == padding).all(dim=1).any() for x in (self.train_inputs, self.test_inputs)):
            raise ValueError(f"padding={padding}: an input holds nothing else.")

    @property
    def splits(self) -> dict[str, Split]:
        return {
            "train": (self.train_inputs, self.train_labels),
            "test": (self.test_inputs, self.test_labels),
        }

    def by_length(self, inputs: Tensor) -> Tensor:
        """Return the order that puts rows from short to long, and keeps equal ones as they are."""
        return self._lengths(inputs).argsort(stable=True)

    def _lengths(self, inputs: Tensor) -> Tensor:
        if self.padding is None:
            return torch.full((len(inputs),), self.length)
        return (inputs != self.padding).sum(dim=1)

    def text(self, row: Tensor) -> str:
        """Write a row in its words, or as a list of ids if the task has none."""
        if row.is_floating_point():
            return shown(row)
        ids = [token for token in row.tolist() if token != self.padding]
        return str(ids) if self.words is None else " ".join(self.words[token] for token in ids)

    @property
    def length(self) -> int:
        return self.train_inputs.shape[1]

    @cached_property
    def _held_out(self) -> RowIndex:
        return RowIndex(self.test_inputs)

    def held_out_position(self, inputs: Tensor) -> Tensor:
        """Return each row's position in `test_inputs`, or -1 where it is not held out."""
        return self._held_out.find(inputs)

    def is_held_out(self, inputs: Tensor) -> Tensor:
        return self.held_out_position(inputs) >= 0

    @cached_property
    def _examples(self) -> RowIndex:
        return RowIndex(torch.cat([self.train_inputs, self.test_inputs]))

    def _known_labels(self, inputs: Tensor) -> Tensor:
        """Look each row's label up among the examples; -1 where it is none of them."""
        positions = self._examples.find(inputs)
        labels = torch.cat([self.train_labels, self.test_labels])
        return torch.where(positions >= 0, labels[positions], UNKNOWN)

    def transformed(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Apply `transform` to a copy of the rows, and refuse what a model could not read."""
        if self.transform is None:
            raise ValueError(
                f"Task {self.name!r} has no transform. Give it one, or use partners='same_label' "
                "or a method without partners."
            )
        result = transformed(self.transform, inputs, "input_ids", generator)["input_ids"]
        if inputs.is_floating_point():
            return result.to(inputs)
        low, high = map(int, result.aminmax())
        if low < 0 or high >= self.vocab_size:
            raise ValueError(
                f"transform returned token {low if low < 0 else high}: "
                f"tokens run from 0 to vocab_size - 1 = {self.vocab_size - 1}."
            )
        if self.padding is not None:
            moved = ((result == self.padding) != (inputs == self.padding)).any(dim=1)
            if moved.any():
                raise ValueError(
                    f"transform changes a length: it turned {inputs[moved][0].tolist()} into "
                    f"{result[moved][0].tolist()}. x and gx must align token by token, so the "
                    f"padding, {self.padding}, must stay where it is."
                )
        return result.long()

    @cached_property
    def data_fingerprint(self) -> str:
        sizes = torch.tensor([self.vocab_size, self.num_classes])
        parts = [sizes, self.train_inputs, self.train_labels, self.test_inputs, self.test_labels]
        if self.padding is not None or self.words is not None:
            parts.append(torch.tensor(list(json.dumps([self.padding, self.words]).encode())))
        return _digest(*parts)

    @cached_property
    def transform_fingerprint(self) -> str:
        """Identify the transformation by what it does, since its source may be a lost cell."""
        inputs = torch.cat([self.train_inputs] * max(1, 4096 // len(self.train_inputs)))
        first, second = (self.transformed(inputs, keyed_generator(0, "sample")) for _ in range(2))
        if not torch.equal(first, second):
            raise ValueError(
                "transform gave two results for one generator. Take all its randomness from its "
                "second argument, as in torch.randint(..., generator=generator)."
            )
        return _digest(first)

    def forget_transform_fingerprint(self) -> None:
        """A transform may read variables that its author has changed since the last sweep."""
        self.__dict__.pop("transform_fingerprint", None)

    def __repr__(self) -> str:
        return (
            f"Task({self.name!r}: {len(self.train_inputs):,} training and "
            f"{len(self.test_inputs):,} held-out inputs of {_kind(self.train_inputs)})"
        )


def _kind(inputs: Tensor) -> str:
    unit = "real numbers" if inputs.is_floating_point() else "tokens"
    return f"{' × '.join(map(str, inputs.shape[1:]))} {unit}"


def _as_whole(values: Tensor) -> Tensor:
    """Read real numbers by their bits. Adding zero turns −0 into 0."""
    return (values.float() + 0.0).view(torch.int32) if values.is_floating_point() else values


def _digest(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(_as_whole(tensor).numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:16]
