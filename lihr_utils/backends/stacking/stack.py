"""One step for many runs: a mapped forward pass, the method's own rule, and one backward pass."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lihr_utils.backends.stacking.draws import Draws
from lihr_utils.backends.stacking.replay import replayable
from lihr_utils.methods.step import Number, SoloStep, Step
from lihr_utils.models.answers import answer_losses
from lihr_utils.runs.trainer import Trainer, kind_of_pass, timed

OWN_SETTINGS = ("alpha", "sigma")
"""The settings of a gradient rule in which the members may differ."""


@dataclass(frozen=True)
class StackedStep(Step):
    draws: Draws

    def noise(self, sigma: Number) -> Iterator[Tensor]:
        def draw(step: SoloStep) -> Tensor:
            return torch.cat([part.flatten() for part in step.noise(1.0)])

        sizes = [math.prod(weight.shape[1:]) for weight in self.parameters]
        unit = self.draws.take(draw, [sum(sizes)], self.parameters[0].dtype, by_seed=True)
        parts = (unit * (sigma[:, None] if isinstance(sigma, Tensor) else sigma)).split(sizes, 1)
        return (part.view(w.shape) for part, w in zip(parts, self.parameters, strict=True))

    def uniform(self) -> Tensor:
        dtype = self.parameters[0].dtype
        return self.draws.take(lambda step: torch.tensor(step.uniform(), dtype=dtype), [], dtype)

    def shuffled(self) -> tuple[Tensor, Tensor]:
        rows, length = self.inputs.shape[1:]
        both = self.draws.take(
            lambda step: torch.column_stack(step.shuffled()), [rows, length + 1], torch.int64
        )
        return both[..., :-1], both[..., -1]

    def mapped(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.vmap(function)


class _GivenMasks(nn.Module):
    """Dropout by masks that were drawn beforehand, used in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.masks: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        return x * self.masks.pop(0) if self.masks else x


class Stack:
    """Each member's weights become views of the stacked ones. So it keeps its own optimiser, and
    evaluates and saves itself as it would alone.
    """

    def __init__(self, members: Sequence[Trainer]) -> None:
        first = members[0]
        self.members, self.device, self.settings = members, first.device, first.settings
        self.template = cast(Any, copy.deepcopy(first.model).to("meta"))
        self.dropout = _GivenMasks()
        for block in self.template.blocks:
            block.dropout = self.dropout
        self.weights = {
            name: self._joined([member.parameters[index] for member in members])
            for index, (name, _) in enumerate(first.model.named_parameters())
        }
        self.dtype, self.draws = first.parameters[0].dtype, Draws(members)
        own = {name: self._of_each(name) for name in OWN_SETTINGS if name in first.rule.keywords}
        self.rule = partial(first.rule, **own)
        self.batch_shape = first.next_step().inputs.shape
        # A rehearsal, which finds what the rule draws and how many passes it makes.
        self.passes: Counter[str] = Counter()
        self._take_gradient(lambda: self.passes.update([kind_of_pass()]))

    @staticmethod
    def _joined(weights: list[Tensor]) -> Tensor:
        joined = torch.stack([weight.detach() for weight in weights])
        for weight, row in zip(weights, joined, strict=True):
            weight.data = row
        return joined.detach().requires_grad_()

    def _of_each(self, name: str) -> Number:
        values = [member.settings[name] for member in self.members]
        return torch.tensor(values, dtype=self.dtype, device=self.device) if any(values) else 0.0

    def stepper(self) -> Callable[[int], None]:
        """Return a function that takes so many steps, and waits for the device only after them.

        The stack does not hold it: that cycle would keep a GPU's memory from the next stack.
        """
        update = replayable(self._update, self.device)

        def take_steps(count: int) -> None:
            with timed(self.members):
                for _ in range(count):
                    self.draws.refill()
                    update()
                    for member in self.members:
                        member.step += 1
                        for kind, passes in self.passes.items():
                            member.cost[kind] += passes
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)

        return take_steps

    def _update(self) -> None:
        self._take_gradient(lambda: None)
        gradients = [
            w.grad if w.grad is None else w.grad.contiguous() for w in self.weights.values()
        ]
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for index, member in enumerate(self.members):
            for weight, gradient in zip(member.parameters, gradients, strict=True):
                weight.grad = None if gradient is None else gradient[index]
            for stage in member.stages.values():
                # AdamW insists on being told, though its fused kernel is the same either way.
                stage.param_groups[0]["capturable"] = capturing
                stage.step()

    def _take_gradient(self, count_pass: Callable[[], None]) -> None:
        for weight in self.weights.values():
            weight.grad = None
        take, shape = partial(self.draws.take, dtype=torch.int64), self.batch_shape
        self.draws.rewind()
        step = StackedStep(
            parameters=list(self.weights.values()),
            inputs=take(lambda step: step.inputs, shape),
            labels=take(lambda step: step.labels, shape[:1]),
            forward=self._losses,
            draw_partners=lambda: take(lambda step: step.draw_partners(), shape),
            rows_at_once=self.settings.get("micro_batch_size", shape[0]),
            count_pass=count_pass,
            draws=self.draws,
        )
        self.rule(step)

    def _losses(self, x: Tensor, labels: Tensor, partners: Tensor | None, alpha: Number) -> Tensor:
        def of_one(weights: Any, masks: list[Tensor], labels: Tensor, inputs: Any) -> Tensor:
            self.dropout.masks = list(masks)
            logits = torch.func.functional_call(self.template, weights, inputs)
            return torch.stack([answer_losses(logits[:, None], y[:, None]) for y in labels])

        inputs = (x,) if partners is None else (x, partners, alpha)
        of_all = torch.vmap(of_one, in_dims=(0, 0, 1, 0), out_dims=1)
        return of_all(self.weights, self._masks(x.shape[1]), labels, inputs)

    def _masks(self, rows: int) -> list[Tensor]:
        rate, dtype, device = self.settings["dropout"], self.dtype, self.device

        def draw(shape: tuple[int, ...], _: SoloStep) -> Tensor:
            return F.dropout(torch.ones(shape, dtype=dtype, device=device), rate)

        shapes = self.template.dropout_shapes(rows) if rate else []
        return [self.draws.take(partial(draw, s), s, self.dtype, by_seed=True) for s in shapes]


def train_together(
    members: Sequence[Trainer], after_steps: Callable[[Trainer], None]
) -> Iterator[Trainer]:
    """Yield each member as it ends. The others then go on in a smaller stack."""
    for member in members:
        member.begin(partial(after_steps, member))
    while True:
        yield from (member for member in members if member.step >= member.end)
        if not (members := [member for member in members if member.step < member.end]):
            return
        take_steps = Stack(members).stepper()
        while all(member.step < member.end for member in members):
            take_steps(min(map(_steps_to_pause, members)))
            for member in members:
                member.evaluate_if_due()
                after_steps(member)
        del take_steps


def _steps_to_pause(member: Trainer) -> int:
    periods = filter(None, map(member.settings.get, ("eval_every", "checkpoint_every")))
    return min(member.end - member.step, *(every - member.step % every for every in periods))
