"""One step for many runs: a mapped forward pass, the method's own rule, and one backward pass."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lihr_utils.backends.stacking.draws import Draws
from lihr_utils.backends.stacking.helpers import Helpers
from lihr_utils.backends.stacking.weights import StackedWeights
from lihr_utils.methods.step import Number, Step
from lihr_utils.models.answers import answer_losses
from lihr_utils.runs.curve import METRICS, Row
from lihr_utils.runs.trainer import EVALUATION_TOKENS, Trainer, kind_of_pass

OWN_SETTINGS = ("alpha", "sigma")
"""The settings of a gradient rule in which the members may differ."""


@dataclass(frozen=True)
class StackedStep(Step):
    """Its one parameter has a row of weights for each member."""

    draws: Draws

    def noise(self, sigma: Number) -> list[Tensor]:
        unit = self.draws.by_seed("noise", self.parameters[0].shape[1:])
        return [unit.mul_(sigma[:, None] if isinstance(sigma, Tensor) else sigma)]

    def uniform(self) -> Tensor:
        return self.draws.take("uniform")

    def shuffled(self) -> tuple[Tensor, Tensor]:
        both = self.draws.take("shuffled")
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
    """`update` and `score` read and write the same tensors at each call, as a replay needs."""

    def __init__(self, members: Sequence[Trainer], helpers: Helpers) -> None:
        first = members[0]
        self.members, self.device, self.settings = members, first.device, first.settings
        self.weights, self.draws = StackedWeights(members), Draws(members, helpers)
        self.template = cast(Any, copy.deepcopy(first.model).to("meta"))
        self.dropout = _GivenMasks()
        for block in self.template.blocks:
            block.dropout = self.dropout
        own = {name: self._of_each(name) for name in OWN_SETTINGS if name in first.rule.keywords}
        self.rule = partial(first.rule, **own)
        self._lay_out_splits()
        # A rehearsal, which finds what the rule draws and how many passes it makes.
        self.passes: Counter[str] = Counter()
        self._take_gradient(lambda: self.passes.update([kind_of_pass()]))

    def _of_each(self, name: str) -> Number:
        values = [member.settings[name] for member in self.members]
        return self.weights.flat.new_tensor(values) if any(values) else 0.0

    def _lay_out_splits(self) -> None:
        """Give each member its training examples, then its held-out ones, then filler."""
        tasks = [member.task for member in self.members]
        inputs = [torch.cat([task.train_inputs, task.test_inputs]) for task in tasks]
        labels = [torch.cat([task.train_labels, task.test_labels]) for task in tasks]
        self.inputs = pad_sequence(inputs, batch_first=True).to(self.device)
        self.labels = pad_sequence(labels, batch_first=True).to(self.device)
        sizes = torch.tensor([[len(t.train_labels), len(t.test_labels)] for t in tasks])[..., None]
        ends, position = sizes.cumsum(dim=1), torch.arange(self.labels.shape[1])
        self.in_split = ((ends - sizes <= position) & (position < ends)).to(self.device)
        self.split_sizes = sizes.double().to(self.device)
        self.scores = torch.zeros(len(tasks), len(METRICS), dtype=torch.float64, device=self.device)

    def update(self) -> None:
        self._take_gradient(lambda: None)
        self.weights.step()

    def _take_gradient(self, count_pass: Callable[[], None]) -> None:
        self.weights.flat.grad = None
        self.draws.rewind()
        inputs, labels = self.draws.take("inputs"), self.draws.take("labels")
        step = StackedStep(
            parameters=[self.weights.flat],
            inputs=inputs,
            labels=labels,
            forward=self._losses,
            draw_partners=partial(self.draws.take, "partners"),
            rows_at_once=self.settings.get("micro_batch_size", labels.shape[1]),
            count_pass=count_pass,
            draws=self.draws,
        )
        self.rule(step)

    def _logits(self, weights: dict[str, Tensor], masks: list[Tensor], inputs: Any) -> Tensor:
        self.dropout.masks = list(masks)
        return torch.func.functional_call(self.template, weights, inputs)

    def _losses(self, x: Tensor, labels: Tensor, partners: Tensor | None, alpha: Number) -> Tensor:
        shapes = self.template.dropout_shapes(x.shape[1]) if self.settings["dropout"] else []
        masks = [self.draws.by_seed("mask", shape) for shape in shapes]
        inputs = (x,) if partners is None else (x, partners, alpha)
        logits = torch.vmap(self._logits)(self.weights.named(), masks, inputs)
        return torch.stack([_losses_of(logits, each) for each in labels])

    @torch.no_grad()
    def score(self) -> None:
        """Put each member's metrics into `scores`, as `Trainer` takes them at an evaluation."""
        weights, rows = self.weights.named(), EVALUATION_TOKENS // self.inputs.shape[2]
        parts = []
        for x, y in zip(self.inputs.split(rows, 1), self.labels.split(rows, 1), strict=True):
            logits = torch.vmap(self._logits)(weights, [], (x,))
            parts.append(torch.stack([_losses_of(logits, y), logits.argmax(dim=-1) == y], dim=1))
        # Of shape (members, splits, loss and accuracy, examples).
        values = torch.where(self.in_split[:, :, None], torch.cat(parts, dim=2)[:, None], 0.0)
        means = values.sum(dim=3, dtype=torch.float64) / self.split_sizes
        self.scores[:, :-1] = means.flatten(1)
        self.scores[:, -1] = torch.linalg.vector_norm(self.weights.flat, dim=1)

    def read_scores(self) -> list[Row]:
        return [dict(zip(METRICS, row, strict=True)) for row in self.scores.tolist()]


def _losses_of(logits: Tensor, labels: Tensor) -> Tensor:
    return answer_losses(logits.flatten(0, 1)[:, None], labels.reshape(-1, 1)).view(labels.shape)
