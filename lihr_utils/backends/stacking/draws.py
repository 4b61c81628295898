"""A stack's randomness: drawn by its members as they would alone, into tensors that stay put."""

from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lihr_utils.backends.stacking.helpers import HOST_DRAWS, Helpers, drawn
from lihr_utils.methods.step import noise_pieces
from lihr_utils.randomness import keyed_default_generator, keyed_generator
from lihr_utils.runs.trainer import Trainer


class Draws:
    """A rule asks for the same draws at every step. The first time, it gets zeros and they are
    noted. From then on `refill` makes them ahead of the step, which a CUDA graph can then replay.

    Batches and partners come from the host, many steps at once. Noise and dropout masks are drawn
    on the device, once for all members that are at the same step of the same seed.
    """

    def __init__(self, members: Sequence[Trainer], helpers: Helpers) -> None:
        first = members[0]
        self.members, self.helpers, self.device = members, helpers, first.device
        self.dtype, self.dropout = first.parameters[0].dtype, first.settings["dropout"]
        self.pieces = noise_pieces(first.parameters)
        self.names: list[str] = []
        self.slots: list[Tensor] = []
        self.taken = 0
        self.from_host: Iterator[tuple[Tensor, ...]] | None = None
        keys = [(member.seed, member.step) for member in members]
        distinct = list(dict.fromkeys(keys))
        self.leaders = [members[keys.index(key)] for key in distinct]
        self.leader_rows = torch.tensor([distinct.index(key) for key in keys], device=self.device)

    def rewind(self) -> None:
        self.taken = 0

    def take(self, name: str) -> Tensor:
        """Return each member's next draw of a kind that `helpers.HOST_DRAWS` names."""
        return self._slot(name, lambda: self._room_for(name))

    def _room_for(self, name: str) -> Tensor:
        ((sample,),) = drawn(self.members[0], [name], range(1))
        dtype = self.dtype if sample.dtype.kind == "f" else torch.int64
        return torch.zeros(len(self.members), *sample.shape, dtype=dtype, device=self.device)

    def by_seed(self, name: str, shape: Sequence[int]) -> Tensor:
        """Return each member's next "noise", of deviation 1, or "mask" for dropout."""
        size = (len(self.leaders), *shape)
        values = self._slot(name, lambda: torch.zeros(size, dtype=self.dtype, device=self.device))
        return values.index_select(0, self.leader_rows)

    def _slot(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        if self.taken == len(self.slots):
            self.names.append(name)
            self.slots.append(make())
        self.taken += 1
        return self.slots[self.taken - 1]

    def refill(self) -> None:
        """Make the draws of the members' next step. Call it once for each step."""
        self.receive()
        noise, masks = self._slots_of({"noise"}), self._slots_of({"mask"})
        for row, member in enumerate(self.leaders if noise else []):
            generator = keyed_generator(member.seed, "noise", member.step, self.device)
            for slot in noise:
                for piece in slot[row, : sum(self.pieces)].split(self.pieces):
                    piece.normal_(generator=generator)
        for row, member in enumerate(self.leaders if masks else []):
            with keyed_default_generator(member.seed, "dropout", member.step, self.device):
                for slot in masks:
                    slot[row] = F.dropout(torch.ones_like(slot[row]), self.dropout)

    def receive(self) -> None:
        """Fill in the draws that come from the host."""
        if self.from_host is None:
            names = [name for name in self.names if name in HOST_DRAWS]
            self.from_host = _step_by_step(self.helpers.blocks(self.members, names), self.device)
        for slot, values in zip(self._slots_of(HOST_DRAWS), next(self.from_host), strict=True):
            slot.copy_(values)

    def _slots_of(self, kinds: Container[str]) -> list[Tensor]:
        return [slot for name, slot in zip(self.names, self.slots, strict=True) if name in kinds]


def _step_by_step(
    blocks: Iterator[list[np.ndarray]], device: torch.device
) -> Iterator[tuple[Tensor, ...]]:
    for block in blocks:
        on_host = map(torch.from_numpy, block)
        if device.type == "cuda":  # a copy from other memory would wait for the device
            on_host = map(Tensor.pin_memory, on_host)
        yield from zip(*(each.to(device, non_blocking=True) for each in on_host), strict=True)
