"""A user's model, loss and data, checked and evaluated without leaving a trace on the model."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from lihr_utils.checks import is_finite_number
from lihr_utils.curvature.guards import (
    PlainWeightNorm,
    check_devices,
    evaluating,
    has_weight_norm,
    refuse_cut_graph,
    uses_in_graph,
)
from lihr_utils.curvature.kernels import quick_second_derivatives
from lihr_utils.curvature.progress import showing

LossFn = Callable[[Any, Any], Tensor]
Weight = Callable[[Any], float | Tensor]
Selection = Iterable[str | Tensor] | str | None


class Objective:
    """L = Σ wᵢ·loss_fn(model, batchᵢ) / Σ wᵢ, as a function of the selected parameters."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        batches: Iterable[Any],
        weight: Weight | None = None,
        parameters: Selection = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is a {type(model).__name__}: must be a torch.nn.Module.")
        check_devices(model)
        self.model, self.loss_fn, self.weight = model, loss_fn, weight
        self.named_parameters = _select(model, parameters)
        self.parameters = list(self.named_parameters.values())
        if names := [name for name, w in self.named_parameters.items() if w.is_complex()]:
            raise ValueError(
                f"{names[0]} is complex: weights must be real. Hold its two parts in a real "
                "parameter, and join them with torch.view_as_complex in forward()."
            )
        self._kernels = PlainWeightNorm if has_weight_norm(model) else nullcontext
        self.batches, self._graph_checked = _reiterable(batches), False
        if isinstance(self.batches, list | tuple):
            next(self.weighted_batches())  # empty data is refused now, where that costs nothing

    def weighted_batches(self) -> Iterator[tuple[float, Any]]:
        """Yield each batch that has any weight, with that weight."""
        found = False
        for batch in self.batches:
            weight = _size(batch) if self.weight is None else self.weight(batch)
            weight = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
            if not is_finite_number(weight) or weight < 0:
                raise ValueError(f"weight(batch)={weight!r}: must be a number of at least 0.")
            if weight > 0:
                found = True
                yield float(weight), batch
        if not found:
            raise ValueError("batches is empty, or every batch has no example or no weight.")

    def loss(self, batch: Any, finite: bool = True) -> Tensor:
        with self._kernels():
            loss: Any = self.loss_fn(self.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn returned {what}: it must return the mean, a scalar tensor.")
        if loss.isnan() or (finite and loss.isinf()):
            raise ValueError(f"loss_fn returned {loss.item()}: the loss must be finite.")
        return loss.reshape(())

    def gradient(
        self, loss: Tensor, create_graph: bool = False, inputs: Sequence[Tensor] = ()
    ) -> tuple[Tensor | None, ...]:
        """Differentiate, leaving `.grad` alone. An unused parameter gets None."""
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on a trainable parameter. Does loss_fn detach it, or "
                "run under torch.no_grad()?"
            )
        with quick_second_derivatives(uses_in_graph([loss]) if create_graph else ()):
            gradient = torch.autograd.grad(
                loss, inputs or self.parameters, create_graph=create_graph, allow_unused=True
            )
        if not self._graph_checked:
            refuse_cut_graph(loss, gradient)
            self._graph_checked = True
        return tuple(None if part is None else part.to_dense() for part in gradient)

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.model)

    def showing(self, name: str, passes: int, visible: bool) -> AbstractContextManager[None]:
        """Show progress through so many passes over each batch."""
        return showing(name, passes * length_hint(self.batches), visible)

    def warn_if_coarse(self) -> None:
        if coarse := [weight.dtype for weight in self.parameters if weight.element_size() < 4]:
            warnings.warn(
                f"{coarse[0]} weights keep two or three digits, so small changes are rounded away, "
                "and no standard error accounts for that. Use model.float() if it fits.",
                stacklevel=3,
            )


def _select(model: nn.Module, selection: Selection) -> dict[str, Tensor]:
    trainable: dict[str, Tensor] = {n: w for n, w in model.named_parameters() if w.requires_grad}
    if not trainable:
        raise ValueError("The model has no trainable parameter.")
    if selection is None:
        return trainable
    aliases = list(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for item in [selection] if isinstance(selection, str | Tensor) else selection:
        if isinstance(item, str):
            matches = {id(w) for n, w in aliases if w.requires_grad and fnmatchcase(n, item)}
        else:
            matches = {id(w) for w in trainable.values() if w is item}
        if not matches:
            what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(
                f"parameters holds {what}, which matches no trainable parameter of the model. "
                f"Their names are like {', '.join(list(trainable)[:4])}."
            )
        chosen |= matches
    if not chosen:
        raise ValueError("parameters is empty: it must select a trainable parameter.")
    return {name: weight for name, weight in trainable.items() if id(weight) in chosen}


def _reiterable(batches: Iterable[Any]) -> Iterable[Any]:
    one_batch = isinstance(batches, Tensor | Mapping)
    if isinstance(batches, list | tuple) and all(isinstance(part, Tensor) for part in batches):
        # Batches of bare token ids may differ in length; inputs and targets differ in more.
        kinds = {(x.dtype, x.shape[1:] if x.is_floating_point() else x.ndim) for x in batches}
        one_batch = len(kinds) > 1
    if one_batch or not isinstance(batches, Iterable):
        raise ValueError(
            "batches must be a list of batches or a loader; write [batch] for one. If these "
            "tensors are each a batch, wrap each in a tuple."
        )
    return list(batches) if isinstance(batches, Iterator) else batches


def _size(batch: Any) -> int:
    parts = batch.values() if isinstance(batch, Mapping) else batch
    parts = parts if isinstance(batch, Mapping | tuple | list) else [batch]
    for part in parts:
        if isinstance(part, Tensor) and part.ndim > 0:
            return len(part)
    raise ValueError(
        f"A batch ({type(batch).__name__}) holds no tensor to take its size from. Pass weight=."
    )
