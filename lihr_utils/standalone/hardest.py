"""LIHR-MAX in a user's loop: choosing each example's hardest partner."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lihr_utils.mixing import mixed_batch
from lihr_utils.transforms import IGNORED, Columns, columns_of, input_name, loss_tokens

Losses = Callable[[Any, Any], Tensor]
_OR_LOSSES = "For another loss, pass losses(model, batch), which returns one for each example."


@torch.no_grad()
def hardest_partners(
    model: nn.Module, batch: Any, drawn: list[Columns], alpha: float, losses: Losses
) -> Columns:
    """Score in eval mode, so that dropout picks no partner and batch statistics do not move."""
    given = columns_of(batch, input_name(model))
    rows, scores = len(given[input_name(model)]), []
    with ExitStack() as stack:
        # Under the caller's autocast, these passes would leave it casts that carry no gradient.
        stack.callback(torch.clear_autocast_cache)
        for module in model.modules():
            stack.callback(vars(module).update, training=module.training)
            module.training = False
        for partners in drawn:
            with mixed_batch(model, batch, partners, alpha):
                score = losses(model, batch)
            if not isinstance(score, Tensor) or score.shape != (rows,):
                what = f"shape {tuple(score.shape)}" if isinstance(score, Tensor) else type(score)
                raise ValueError(f"losses returned {what}: must be {rows}, one for each example.")
            scores.append(score)
    hardest = torch.stack(scores).argmax(dim=0).cpu(), torch.arange(rows)
    keys = {key for partners in drawn for key in partners}
    return {key: torch.stack([(given | each)[key] for each in drawn])[hardest] for key in keys}


def cross_entropies(model: nn.Module, batch: Any) -> Tensor:
    """Return each example's cross-entropy, summed over its tokens if each has a label."""
    device, name = next(model.parameters()).device, input_name(model)
    named = isinstance(batch, Mapping)
    labels = batch.get("labels") if named else None
    if isinstance(batch, tuple | list) and len(batch) > 1:
        labels = batch[1]
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise ValueError(
            "To choose among candidates, the batch needs class labels: give it as (inputs, labels) "
            f"or as a mapping with 'labels'. {_OR_LOSSES}"
        )
    if named:
        output = model(
            **{k: x.to(device) if isinstance(x, Tensor) else x for k, x in batch.items()}
        )
    else:
        output = model(batch[0].to(device))
    logits = output.get("logits") if isinstance(output, Mapping) else output
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape or logits.shape[-1] < 2:
        raise ValueError(f"The model returned no row of logits for each label. {_OR_LOSSES}")
    in_two = isinstance(output, Mapping) and "encoder_last_hidden_state" in output
    if not in_two and loss_tokens(columns_of(batch, name), name) is not None:
        logits, labels = logits[:, :-1], labels[:, 1:]  # each position predicts the next token
    labels = labels.to(logits.device, torch.int64)
    scored, each = labels != IGNORED, torch.zeros(labels.shape, device=logits.device)
    each[scored] = F.cross_entropy(logits[scored].float(), labels[scored], reduction="none")
    own = output.get("loss") if isinstance(output, Mapping) else None
    if own is not None and (own - each[scored].mean()).abs().max() > 0.05 * (1 + own.abs().max()):
        warnings.warn(
            f"Candidates are chosen by cross-entropy, which is not this model's loss. {_OR_LOSSES}",
            stacklevel=6,
        )
    return each.reshape(len(each), -1).sum(dim=1)
