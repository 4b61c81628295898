"""The six modular tasks as text, with their out-of-domain pairs and the lifted group.

A prompt is four words, such as `07`, `+`, `12` and `mod 47 =`. The numbers below 2p are their own
ids, and are written at one width, so that any two take equally many tokens.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lihr_utils.tasks.modular import OPERATIONS, modular_task
from lihr_utils.tasks.task import RowIndex, Split, Task

PREFIX = "text_"
TEXT_OPERATIONS = {PREFIX + name: name for name in OPERATIONS}
GROUPS = ["literal", "lifted"]
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_FORMULAS = {"quad": "a^2 + ab + b^2", "quad_asym": "a^2 + ab + b^2 + a"}
_OPERANDS = slice(0, 3, 2)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TextArithmetic(Task):
    """A pair is held out together with its lifts, or the lifted group would leak it."""

    def reduced(self, inputs: Tensor) -> Tensor:
        inputs = inputs.clone()
        inputs[..., _OPERANDS] %= self.num_classes
        return inputs

    def held_out_position(self, inputs: Tensor) -> Tensor:
        return super().held_out_position(self.reduced(inputs))

    @property
    def splits(self) -> dict[str, Split]:
        """The split "ood" has every pair with an operand in [p, 2p): three lifts of each."""
        inputs = torch.cat([self.train_inputs, self.test_inputs])
        labels = torch.cat([self.train_labels, self.test_labels])
        lifts = self.num_classes * torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [1, 0, 1, 0]])
        ood = (inputs + lifts[:, None]).flatten(0, 1), labels.repeat(len(lifts))
        return super().splits | {"ood": ood}

    @property
    def commutes(self) -> bool:
        return TEXT_OPERATIONS[self.name] in ("add", "mul", "quad")

    @property
    def without_twin(self) -> Tensor:
        """Mark the held-out pairs whose label no training pair (b, a) gives away."""
        mirror = RowIndex(self.train_inputs).find(self.test_inputs[:, [2, 1, 0, 3]])
        return (mirror < 0) | (not self.commutes)


def text_task(name: str, p: int, train_fraction: float, seed: int, group: str) -> TextArithmetic:
    """Write a modular task as text. Its split is that of `modular_task` under the same seed."""
    operation = TEXT_OPERATIONS[name]
    plain = modular_task(operation, p, train_fraction, seed)
    assert plain.label is not None
    width = len(str(2 * p - 1))
    ending = f"are a and b, so {_FORMULAS[operation]} " if operation in _FORMULAS else ""
    words = [f"{number:0{width}}" for number in range(2 * p)]
    words += [_SIGNS.get(operation, "and"), f"{ending}mod {p} ="]
    shift = torch.tensor([0, p, 0, p])
    return TextArithmetic(
        name=name,
        train_inputs=plain.train_inputs + shift,
        train_labels=plain.train_labels,
        test_inputs=plain.test_inputs + shift,
        test_labels=plain.test_labels,
        transform=partial(_transform, plain, group == "lifted"),
        label=partial(_label, plain),
        num_classes=p,
        words=words,
    )


def _label(plain: Task, inputs: Tensor) -> Tensor:
    assert plain.label is not None
    return plain.label(inputs % plain.num_classes)


def _transform(plain: Task, lifted: bool, inputs: Tensor, generator: torch.Generator) -> Tensor:
    assert plain.transform is not None
    p = plain.num_classes
    operands = plain.transform(inputs % p, generator)[:, _OPERANDS]
    if lifted:
        operands += p * torch.randint(2, operands.shape, generator=generator)
    moved = inputs.clone()
    moved[:, _OPERANDS] = operands
    return moved
