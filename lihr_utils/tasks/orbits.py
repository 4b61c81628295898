"""The transform of a group that was found from a task's training examples."""

import torch
from torch import Tensor

from lihr_utils.tasks.task import RowIndex, Task


class OrbitDraw:
    """Draws uniformly from each input's orbit. An input that is in none stays as it is."""

    def __init__(self, inputs: Tensor, orbits: Tensor, found_in: str) -> None:
        self._orbits, order = orbits.long().sort(stable=True)
        self._inputs, self._sizes, self.found_in = inputs[order], orbits.bincount(), found_in
        self._index, self._starts = RowIndex(self._inputs), self._sizes.cumsum(0) - self._sizes

    def orbit_of(self, inputs: Tensor) -> Tensor:
        """Number each input's orbit, with -1 for none."""
        rows = self._index.find(inputs)
        return torch.where(rows < 0, -1, self._orbits[rows])

    def __call__(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        orbits = self.orbit_of(inputs)
        ranks = torch.randint(2**62, orbits.shape, generator=generator) % self._sizes[orbits]
        return self._inputs[self._starts[orbits] + ranks].where(orbits[:, None] >= 0, inputs)


def has_found_group(task: Task) -> bool:
    """Such a group knows only what the training set shows, so its orbits are no leak."""
    draw = task.transform
    return isinstance(draw, OrbitDraw) and draw.found_in == task.data_fingerprint
