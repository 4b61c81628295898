"""The rules for choosing gx, the input that x is mixed with."""

from collections.abc import Callable

import torch
from torch import Tensor

from lihr_utils.tasks.task import Task

FIRST_ROUND_DRAWS = 4
ROUNDS = 5


def train_partners(task: Task, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Draw uniformly from the orbit of x less the held-out inputs, by rejection.

    Each round draws four times as many candidates as the one before. A row that is still without
    a partner after all 1,364 stays x itself.
    """
    partners = inputs.clone()
    waiting = torch.arange(len(inputs))
    for round_ in range(ROUNDS):
        draws = FIRST_ROUND_DRAWS * 4**round_
        candidates = task.transformed(torch.cat([inputs[waiting]] * draws), generator)
        candidates = candidates.unflatten(0, (draws, len(waiting)))
        found, first = (~task.is_held_out(candidates)).max(dim=0)
        partners[waiting[found]] = candidates[first[found], found]
        waiting = waiting[~found]
        if len(waiting) == 0:
            break
    return partners


def orbit_partners(task: Task, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Draw from the whole orbit, as Algorithm 1 is written. Held-out inputs leak this way."""
    return task.transformed(inputs, generator)


def random_partners(task: Task, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Draw any training input, whatever its label: the control for invariance."""
    chosen = torch.randint(len(task.train_inputs), (len(inputs),), generator=generator)
    return task.train_inputs[chosen]


def same_length_partners(task: Task, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """The control for prompts of many lengths: any training input that lines up with x."""
    return _alike(task, inputs, task._lengths(task.train_inputs), task._lengths(inputs), generator)


def same_label_partners(task: Task, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Draw uniformly from the training inputs with the label of x. That needs no group."""
    return _alike(task, inputs, task.train_labels, task._known_labels(inputs), generator)


def _alike(
    task: Task, inputs: Tensor, training_keys: Tensor, keys: Tensor, generator: torch.Generator
) -> Tensor:
    order, first, alike = _classes(training_keys, keys)
    rank = torch.randint(2**62, alike.shape, generator=generator) % alike.clamp(min=1)
    partners, found = inputs.clone(), alike > 0  # a held-out input may have a key of its own
    partners[found] = task.train_inputs[order[(first + rank)[found]]]
    return partners


def _classes(training_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Order the training inputs by key; say where each of `keys` starts, and its count."""
    in_order, order = training_keys.sort(stable=True)
    first = torch.searchsorted(in_order, keys)
    return order, first, torch.searchsorted(in_order, keys, right=True) - first


def different_label_partners(task: Task, labels: Tensor, generator: torch.Generator) -> Tensor:
    """Draw, for each label, a training input that has another: the control of Figure 3."""
    order, first, alike = _classes(task.train_labels, labels)
    if (alike == len(order)).any():
        raise ValueError(f"All training inputs of {task.name!r} have the same label.")
    rank = torch.randint(2**62, labels.shape, generator=generator) % (len(order) - alike)
    return task.train_inputs[order[rank + alike * (rank >= first)]]


PARTNER_RULES: dict[str, Callable[[Task, Tensor, torch.Generator], Tensor]] = {
    "train": train_partners,
    "orbit": orbit_partners,
    "random": random_partners,
    "same_label": same_label_partners,
    "same_length": same_length_partners,
}
