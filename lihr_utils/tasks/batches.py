"""Which training examples a step gets."""

import torch
from torch import Tensor

from lihr_utils.randomness import keyed_generator
from lihr_utils.tasks.task import Task


def draw_batch(task: Task, size: int, seed: int, step: int) -> Tensor:
    """Draw without replacement, and order by length: a micro-batch then needs little padding.

    Whole batches of one length would be faster still, but a graph's length tells much of its
    answer, so their gradients are far noisier.
    """
    generator = keyed_generator(seed, "batches", step)
    batch = torch.randperm(len(task.train_inputs), generator=generator)[:size]
    return batch[task.by_length(task.train_inputs[batch])]
