"""The one kind of transform: `transform(inputs, generator)`, which keeps shapes and labels.

It returns the new inputs, or a mapping with them and the other columns that change with them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100
"""Hugging Face's label for a token that carries no loss."""
IF_IMAGES = "If they are images, turn them into floats first, as in x.float() / 255."
_MARKS_OF_PACKING = ("cu_seq", "seq_idx", "seq_lengths")

Transform = Callable[[Tensor, torch.Generator], Any]
Columns = dict[str, Tensor]
"""A batch's input, and whatever else has a value for each of its tokens."""


def input_name(model: nn.Module) -> str:
    return getattr(model, "main_input_name", "input_ids")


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


def columns_of(batch: Any, name: str) -> Columns:
    """Return the batch's columns on the CPU, where transforms run."""
    inputs = input_of(batch, name)
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        what = f"shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else type(inputs)
        raise ValueError(f"The batch's input has {what}: must be a tensor with a row an example.")
    parts = batch if isinstance(batch, Mapping) else {name: inputs}
    if inputs.ndim == 2 and _is_packed(parts):
        raise packed_rows()
    tensors = {key: part for key, part in parts.items() if isinstance(part, Tensor)}
    return {key: x.detach().cpu() for key, x in tensors.items() if x.shape == inputs.shape}


def _is_packed(batch: Mapping[str, Any]) -> bool:
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if isinstance(mask, Tensor) and (mask.ndim > 2 or mask.max() > 1):
        return True
    if isinstance(positions, Tensor) and positions.ndim == 2:
        restarts = positions.diff() <= 0
        if isinstance(mask, Tensor):
            restarts = restarts & mask[:, 1:].bool() & mask[:, :-1].bool()
        if restarts.any():
            return True
    return any(str(key).startswith(_MARKS_OF_PACKING) for key in batch)


def packed_rows() -> ValueError:
    return ValueError(
        "The batch packs several examples into a row. Give each its own, and mark the padding by "
        "an attention_mask of ones and zeros with the inputs' shape."
    )


def transformed(
    transform: Transform, inputs: Tensor, name: str, generator: torch.Generator
) -> Columns:
    """Apply the transform to a copy, and refuse what could not be mixed with `inputs`."""
    result, partners = transform(inputs.clone(), generator), {}
    for key, part in (result if isinstance(result, Mapping) else {name: result}).items():
        try:
            partners[key] = torch.as_tensor(part)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"transform returned a {type(part).__name__} as {key}: it must return a tensor, "
                "or a mapping of tensors."
            ) from None
        if partners[key].shape != inputs.shape:
            raise ValueError(
                f"transform changes a length: it turned shape {tuple(inputs.shape)} into "
                f"{tuple(partners[key].shape)}. x and gx must align token by token, so write what "
                "changes at a fixed width."
            )
    if name not in partners:
        raise ValueError(f"transform returned {list(partners)}: {name!r} must be among them.")
    if partners[name].is_floating_point() and not inputs.is_floating_point():
        raise ValueError(
            f"transform returned {partners[name].dtype} for inputs of {inputs.dtype}: it must "
            f"return a tensor of token ids. {IF_IMAGES}"
        )
    return partners


def unpadded(given: Columns, name: str) -> Tensor:
    """Mark the tokens that are not padding."""
    if "attention_mask" in given and given[name].ndim == 2:
        return given["attention_mask"].bool()
    return torch.ones(given[name].shape[:2], dtype=torch.bool)


def loss_tokens(given: Columns, name: str) -> Tensor | None:
    """Mark the tokens that carry the loss, if the labels are a causal language model's."""
    inputs, labels = given[name], given.get("labels")
    if labels is None or inputs.ndim > 2 or ((labels != inputs) & (labels != IGNORED)).any():
        return None
    # Nothing predicts the first token.
    return (labels != IGNORED) & (unpadded(given, name).cumsum(dim=1) > 1)


def check_alignment(given: Columns, drawn: Columns, name: str) -> None:
    """Refuse partners that the batch's other columns no longer describe."""
    inputs, partners = given[name], drawn[name]
    if inputs.ndim > 2:
        return
    moved = inputs != partners

    def refuse(wrong: Tensor, what: str, advice: str) -> None:
        if wrong.any():
            row = wrong.any(dim=1).nonzero()[0, 0]
            turned = f"it turned {shown(inputs[row])} into {shown(partners[row])}"
            raise ValueError(f"transform changes {what}: {turned}, and {advice}")

    kept = unpadded(given, name)
    padding = (moved & ~kept) | (unpadded(given | drawn, name) != kept)
    refuse(padding, "a length", "the padding must stay where it is.")
    if (targets := loss_tokens(given, name)) is not None:
        refuse(
            moved & targets,
            "a label",
            "altered a token that carries the loss. Leave the answer as it is, and give the "
            f"prompt's tokens the label {IGNORED}. DataCollatorForLanguageModeling overwrites such "
            "labels; DataCollatorForSeq2Seq keeps them.",
        )
    if "token_type_ids" in given and "token_type_ids" not in drawn:
        refuse(
            moved[:, :-1] & (given["token_type_ids"].diff() != 0),
            "where a sentence ends",
            "the token_type_ids would stay as they were. Give the batch as a mapping, and return "
            f'{{"{name}": ..., "token_type_ids": ...}}.',
        )


def shown(row: Tensor) -> str:
    return str(row.tolist()) if row.numel() <= 64 else f"an example of shape {tuple(row.shape)}"
