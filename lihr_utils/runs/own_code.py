"""A user's own model, method, optimiser and metrics, in the terms of the one training loop."""

import inspect
import re
from collections.abc import Callable, Container, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lihr_utils.methods.step import SoloStep
from lihr_utils.models.answers import answer_logits, answer_losses, answer_tokens
from lihr_utils.models.transformer import Transformer
from lihr_utils.runs.curve import COLUMNS, Row
from lihr_utils.tasks.task import Task

Function = Callable[..., Any]
Metrics = Mapping[str, Function]
State = dict[str, Any]

ARGUMENTS = {
    "model": ["task"],
    "method": ["model", "inputs", "labels", "step"],
    "optimizer": ["parameters", "lr", "weight_decay"],
    "metrics": ["model", "task"],
    "on_eval": ["config", "row"],
}
_TAKEN = [*COLUMNS, "row", "split", "loss", "accuracy", "id", "status", "task", "arm", "seed"]
"""The columns of `history` and of `curves`, and those that tell runs apart there."""


def name_of(function: Any, taken: Container[str] = ()) -> str:
    """Name a function for tables and folders. One called `sam` must not pass for the built-in."""
    if isinstance(function, partial):
        simple = (f"{k}={v}" for k, v in function.keywords.items() if isinstance(v, Real | str))
        return name_of(function.func, taken) + f"({', '.join(simple)})".removesuffix("()")
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"own_{name}" if name.lower() in taken else name


def checked(field: str, function: Any) -> Function:
    """Refuse a function that cannot take the arguments which this field's function gets."""
    wanted = f"must be a function of ({', '.join(ARGUMENTS[field])})"
    if isinstance(function, nn.Module) and field == "model":
        raise ValueError(f"model is a built network: {wanted}, so that each run builds its own.")
    if not callable(function):
        raise ValueError(f"{field}={function!r:.60}: {wanted}.")
    try:
        bound = _bound(function, {name: name for name in ARGUMENTS[field]})
    except TypeError as error:
        raise ValueError(f"{field}={name_of(function)}: {wanted}, but {error}.") from None
    except ValueError:  # written in C, with no signature to read
        return function
    if any(bound.arguments.get(name, name) != name for name in ARGUMENTS[field]):
        raise ValueError(f"{field}={name_of(function)}: {wanted}, in that order.")
    return function


def _bound(function: Function, arguments: dict[str, Any]) -> inspect.BoundArguments:
    """The decay goes by name if it can: torch.optim.SGD would take it for its momentum."""
    signature = inspect.signature(function)
    if "weight_decay" in signature.parameters and "weight_decay" in arguments:
        *others, decay = arguments.values()
        return signature.bind(*others, weight_decay=decay)
    return signature.bind(*arguments.values())


def checked_metrics(metrics: Any) -> dict[str, Function] | None:
    if not isinstance(metrics, Mapping | None):
        raise ValueError(f"metrics={metrics!r:.60}: must map names to functions of (model, task).")
    for name in metrics or {}:
        if not isinstance(name, str) or not re.fullmatch(r"\w[^\r\n]*", name) or name in _TAKEN:
            raise ValueError(f"metrics has {name!r}: must be a name, not {', '.join(_TAKEN)}.")
    return {name: checked("metrics", each) for name, each in (metrics or {}).items()} or None


def own_model(factory: Function, task: Task) -> nn.Module:
    """Build the model, and try it on a few inputs, which also gives lazy layers their weights."""
    model, field = factory(task), f"model={name_of(factory)}"
    if not isinstance(model, nn.Module):
        raise ValueError(f"{field} returned a {type(model).__name__}: must be a torch.nn.Module.")
    if isinstance(model, Transformer):
        model.as_built = False
    inputs = task.train_inputs[:3]
    given = f"{inputs.dtype} inputs of shape {tuple(inputs.shape)}"
    try:
        with torch.no_grad():
            logits = model.cpu().eval()(inputs.clone())
    except Exception as error:
        raise ValueError(f"{field} fails on the task's {given}: {error}") from error
    found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if found != (wanted := (len(inputs), task.num_classes)):
        raise ValueError(
            f"{field} turns {given} into {found}: it must return logits of shape "
            f"(rows, task.num_classes), here {wanted}."
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError(f"{field} has no trainable parameter.")
    return model.train()


def own_optimizer(factory: Function, weights: list[Tensor], lr: float, decay: float) -> Optimizer:
    bound = _bound(factory, {"parameters": list(weights), "lr": lr, "weight_decay": decay})
    if not isinstance(optimizer := factory(*bound.args, **bound.kwargs), Optimizer):
        raise ValueError(
            f"optimizer={name_of(factory)} returned a {type(optimizer).__name__}: must be a "
            "torch.optim.Optimizer."
        )
    return optimizer


class OwnStep:
    """What a user's method is handed, besides the model and the batch.

    `number` counts steps from 0. `state` is a dict of tensors and numbers that lasts from step to
    step, and is saved with the run. `draw_partners()` draws a partner for each input.
    """

    def __init__(self, model: nn.Module, step: SoloStep, number: int, state: State) -> None:
        self.number, self.state, self.draw_partners = number, state, step.draw_partners
        self._model, self._step, self._inside = model, step, False

    def logits(self, partners: Tensor | None = None, alpha: float = 0.0) -> Tensor:
        """Return the logits at x + α(partner − x); an answer of several tokens has a row each."""
        return self._pass(partners, alpha).squeeze(1)

    def loss(self, partners: Tensor | None = None, alpha: float = 0.0) -> Tensor:
        """Return the mean cross-entropy there, under the labels of x."""
        tokens = answer_tokens(self._model, self._step.labels)
        return answer_losses(self._pass(partners, alpha), tokens).mean()

    def _pass(self, partners: Tensor | None, alpha: float) -> Tensor:
        self._count()
        self._inside = True
        try:
            return answer_logits(self._model, self._step.inputs, self._step.labels, partners, alpha)
        finally:
            self._inside = False

    def _count(self, *_: object) -> None:
        if not self._inside:
            self._step.count_pass()

    def _take(self, method: Function) -> None:
        with self._model.register_forward_pre_hook(self._count):
            method(self._model, self._step.inputs, self._step.labels, self)
        if self.number == 0 and all(weight.grad is None for weight in self._step.parameters):
            raise ValueError(
                f"method={name_of(method)} left no gradient: it must add to each parameter's "
                ".grad, as loss.backward() does."
            )


def own_metrics(metrics: Metrics, model: nn.Module, task: Task) -> Row:
    row = {}
    for name, metric in metrics.items():
        with torch.enable_grad():  # for a gradient's norm, or a Hessian
            value = metric(model.eval(), task)
        try:
            row[name] = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"metric {name!r} gave {value!r:.60}: must be one number.") from None
    model.train()
    return row
