"""Checked partners for a user's examples."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lihr_utils.standalone.examples import IGNORED, Example

DRAWS = 100

Transform = Callable[[Tensor, torch.Generator], Any]


class Partners:
    """Draws gx for one example at a time, and refuses a transform that does harm."""

    def __init__(
        self,
        transform: Transform,
        label: Callable[[Tensor], Any] | None,
        held_out: Iterable[Example],
    ) -> None:
        self.transform, self.label = transform, label
        self._held_out: set[bytes] = set()
        self._shapes: set[torch.Size] = set()
        self._labels: dict[bytes, list[Any]] = {}
        self._checked = False
        for each in held_out:
            self._held_out.add(row_key(each.inputs))
            self._shapes.add(each.inputs.shape)
            self._learn_label(each)

    def _learn_label(self, example: Example) -> None:
        key = row_key(_question(example, example.inputs))
        self._labels.setdefault(key, []).append(example.label)

    def _is_held_out(self, example: Example, row: Tensor) -> bool:
        """A held-out prompt counts with its answer or without."""
        forms = (row, _question(example, row)) if self._held_out else ()
        return any(row_key(form) in self._held_out for form in forms)

    def check_held_out(self, batch: Sequence[Example]) -> None:
        """On the first batch, speak up if the held-out examples could keep nothing out, or all."""
        if self._checked or not self._held_out:
            return
        shape = batch[0].inputs.shape
        if odd := [tuple(other) for other in self._shapes if len(other) != len(shape)]:
            raise ValueError(
                f"held_out has an item of shape {odd[0]}, and an example has shape {tuple(shape)}. "
                "Pass the inputs alone, a data set or a DataLoader."
            )
        self._checked = True
        whole = {each.inputs.shape for each in batch}
        prompts = {_question(each, each.inputs).shape for each in batch}
        if not self._shapes & (whole | prompts) or len(self._shapes) == 1 < len(whole):
            warnings.warn(
                "The held-out examples' lengths are unlike this batch's, so they may be drawn as "
                "partners. If either are padded, give both with an attention_mask.",
                stacklevel=5,
            )
        if 2 * sum(self._is_held_out(each, each.inputs) for each in batch) > len(batch):
            warnings.warn(
                "Most of this batch is itself held out, so few partners will be allowed. Keep "
                "the training examples out of held_out.",
                stacklevel=5,
            )

    def draw(self, example: Example, generator: torch.Generator) -> Tensor:
        """Return a partner that is not held out; x itself if there seems to be none."""
        for _ in range(DRAWS):
            partner = self._transformed(example, generator)
            if not self._is_held_out(example, partner):
                return partner
        return example.inputs

    def audit(self, examples: Callable[[], Iterable[Example]], generator: torch.Generator) -> None:
        """Transform each example, and compare labels wherever that gives a known one."""
        for each in examples():
            self._learn_label(each)
        for each in examples():
            partner = self._transformed(each, generator)
            labels = self._labels.get(row_key(_question(each, partner)), [each.label])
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
                f"the prompt's tokens the label {IGNORED}. DataCollatorForLanguageModeling "
                "overwrites such labels; DataCollatorForSeq2Seq keeps them."
            )
        if self.label is not None:
            before, after = (self.label(row.clone()) for row in (inputs, partner))
            if not _agree(before, after):
                raise _label_changed(inputs, _plain(before), partner, _plain(after))
        return partner


def row_key(row: Tensor) -> bytes:
    content = (row.detach().float() if row.is_floating_point() else row.long()).numpy().tobytes()
    return hashlib.sha256(content).digest()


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


def _shown(row: Tensor) -> str:
    return str(row.tolist()) if row.numel() <= 64 else f"an example of shape {tuple(row.shape)}"


def _label_changed(inputs: Tensor, label: Any, partner: Tensor, other: Any) -> ValueError:
    return ValueError(
        f"transform changes a label: {_shown(inputs)} has label {label}, but it became "
        f"{_shown(partner)}, which has label {other}."
    )
