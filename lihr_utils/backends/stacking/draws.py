"""A stack's randomness: drawn by its members as they would alone, into tensors that stay put."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import loky
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lihr_utils.methods.step import SoloStep
from lihr_utils.randomness import CPU, keyed_default_generator
from lihr_utils.runs.trainer import Trainer

MOST_HELPERS = 12

Draw = Callable[[SoloStep], Tensor]


@dataclass(frozen=True)
class _Slot:
    draw: Draw
    values: Tensor
    by_seed: bool


class Draws:
    """A rule asks for the same draws at every step. The first time, it gets zeros and they are
    noted. From then on `refill` makes them ahead of the step, which a CUDA graph can then replay.
    """

    def __init__(self, members: Sequence[Trainer]) -> None:
        self.members, self.device = members, members[0].device
        self.slots: list[_Slot] = []
        self.taken = 0
        self.from_host: Iterator[list[Tensor]] | None = None
        keys = [(member.seed, member.step) for member in members]
        distinct = list(dict.fromkeys(keys))
        self.leaders = [members[keys.index(key)] for key in distinct]
        self.leader_rows = torch.tensor([distinct.index(key) for key in keys], device=self.device)

    def rewind(self) -> None:
        self.taken = 0

    def take(
        self, draw: Draw, shape: Sequence[int], dtype: torch.dtype, by_seed: bool = False
    ) -> Tensor:
        """Return each member's draw. One `by_seed` is made on the device, once for equal seeds."""
        if self.taken == len(self.slots):
            rows = len(self.leaders if by_seed else self.members)
            zeros = torch.zeros(rows, *shape, dtype=dtype, device=self.device)
            self.slots.append(_Slot(draw, zeros, by_seed))
        values = self.slots[self.taken].values
        self.taken += 1
        return values.index_select(0, self.leader_rows) if by_seed else values

    def refill(self) -> None:
        """Make the draws of the members' next step. Call it once for each step."""
        on_host = [slot for slot in self.slots if not slot.by_seed]
        if self.from_host is None:
            self.from_host = _drawn_ahead(self.members, on_host)
        for slot, values in zip(on_host, next(self.from_host), strict=True):
            slot.values.copy_(values, non_blocking=True)
        on_device = [slot for slot in self.slots if slot.by_seed]
        for row, member in enumerate(self.leaders if on_device else []):
            step = member.draw_step(member.step, CPU, self.device)
            with keyed_default_generator(member.seed, "dropout", member.step, self.device):
                for slot in on_device:
                    slot.values[row] = slot.draw(step)


def count_helpers(device: torch.device) -> int:
    """A core draws a member's partners in about a millisecond, far longer than a GPU's step."""
    can_fork = sys.platform == "linux"
    return min(loky.cpu_count() - 1, MOST_HELPERS) if device.type == "cuda" and can_fork else 0


def _drawn_ahead(members: Sequence[Trainer], slots: list[_Slot]) -> Iterator[list[Tensor]]:
    """No draw depends on an earlier one, so other processes can make those of later steps."""
    device, starts = members[0].device, [member.step for member in members]

    def draw(offset: int) -> list[Tensor]:
        steps = [m.draw_step(at + offset, CPU, CPU) for m, at in zip(members, starts, strict=True)]
        return [torch.stack([slot.draw(step) for step in steps]) for slot in slots]

    helpers = count_helpers(device)
    offsets: Any = range(sys.maxsize)
    loader: DataLoader[Any] = DataLoader(
        offsets,
        batch_size=None,
        collate_fn=cast(Any, draw),
        num_workers=helpers,
        multiprocessing_context="fork" if helpers else None,
        worker_init_fn=_ignore_slurms_warning,
        pin_memory=device.type == "cuda",  # a copy from other memory would wait for the device
        generator=torch.Generator(),  # or it would use up a draw of the caller's
    )
    return iter(loader)


def _ignore_slurms_warning(_: int) -> None:
    """A helper inherits submitit's handler, and would requeue the job once more."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
