"""Processes that draw the batches and partners of coming steps, while the GPU takes these."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import count

import loky
import numpy as np
import torch
from torch import Tensor

from lihr_utils.backends.workers import follow_parent
from lihr_utils.methods.step import SoloStep
from lihr_utils.randomness import CPU
from lihr_utils.runs.trainer import Trainer

MOST_HELPERS, BLOCK_STEPS, BLOCKS_AHEAD = 12, 50, 2

HOST_DRAWS: dict[str, Callable[[SoloStep], Tensor]] = {
    "inputs": lambda step: step.inputs,
    "labels": lambda step: step.labels,
    "partners": lambda step: step.draw_partners(),
    "uniform": lambda step: torch.tensor(step.uniform(), dtype=torch.float64),
    "shuffled": lambda step: torch.column_stack(step.shuffled()),
}
_inherited: Sequence[Trainer] = ()


def drawn(member: Trainer, names: Sequence[str], steps: range) -> list[np.ndarray]:
    """Return an array for each name, with a row for each step. Ids are packed, to travel fast."""
    solo_steps = [member.draw_step(step, CPU, CPU) for step in steps]
    ids = np.min_scalar_type(-max(member.task.vocab_size, member.task.num_classes))
    arrays = [torch.stack([HOST_DRAWS[name](s) for s in solo_steps]).numpy() for name in names]
    return [array if array.dtype.kind == "f" else array.astype(ids) for array in arrays]


def count_helpers(device: torch.device) -> int:
    """A core draws a member's partners in about a millisecond, far longer than a GPU's step."""
    can_fork = sys.platform == "linux"
    return min(loky.cpu_count() - 1, MOST_HELPERS) if device.type == "cuda" and can_fork else 0


class Helpers:
    """They are forked once for all stacks, and answer through pipes, with no shared memory."""

    def __init__(self, members: Sequence[Trainer]) -> None:
        self.members, self.pool = list(members), None
        if helpers := count_helpers(members[0].device):
            fork = multiprocessing.get_context("fork")
            self.pool = ProcessPoolExecutor(helpers, fork, _start, (self.members, os.getpid()))

    def blocks(self, members: Sequence[Trainer], names: list[str]) -> Iterator[list[np.ndarray]]:
        """Yield, from the members' present steps on, arrays of shape (steps, members, ...)."""
        starts = [(member, member.step) for member in members]
        size = min(BLOCK_STEPS, min(member.end - member.step for member in members))
        asked: deque[list[Future[list[np.ndarray]]]] = deque()
        for offset in count(0, size):
            wanted = [(m, range(at + offset, at + offset + size)) for m, at in starts]
            if self.pool is None:
                parts = [drawn(member, names, steps) for member, steps in wanted]
            else:
                index = self.members.index
                asked.append([self.pool.submit(_draw, index(m), names, s) for m, s in wanted])
                if len(asked) <= BLOCKS_AHEAD:
                    continue
                parts = [future.result() for future in asked.popleft()]
            yield [np.stack(of_all, axis=1) for of_all in zip(*parts, strict=True)]

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)


def _start(members: Sequence[Trainer], parent: int) -> None:
    global _inherited
    _inherited = members
    follow_parent(parent)
    # A helper inherits submitit's handler, and would requeue the job once more.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def _draw(member: int, names: list[str], steps: range) -> list[np.ndarray]:
    return drawn(_inherited[member], names, steps)
