"""A group of permutations, held as a chain of stabilisers (Sims, 1970), and never listed.

SymPy's takes many seconds on the ten thousand cells of a table. The tests hold this one to it.
"""

import math
from dataclasses import dataclass, field

import numpy as np

MOST_LEVELS, MOST_NUMBERS = 24, 100_000_000


@dataclass
class _Level:
    """The maps that fix all earlier levels' points. `back` has one from each image of `point`."""

    point: int
    back: dict[int, np.ndarray]
    generators: list[np.ndarray] = field(default_factory=list)


class Group:
    def __init__(self, size: int) -> None:
        self.identity, self.levels = np.arange(size, dtype=np.int32), list[_Level]()

    @property
    def order(self) -> int:
        return math.prod(len(level.back) for level in self.levels)

    def holds(self, images: np.ndarray, depth: int = 0) -> bool:
        for level in self.levels[depth:]:
            if (back := level.back.get(images[level.point])) is None:
                return False
            images = back.take(images)
        return np.array_equal(images, self.identity)

    def add(self, images: np.ndarray, depth: int = 0) -> None:
        if self.holds(images, depth):
            return
        if depth == len(self.levels):
            point = int(np.flatnonzero(images != self.identity)[0])
            self.levels.append(_Level(point, {point: self.identity}))
        level = self.levels[depth]
        level.generators.append(images := images.astype(np.int32))
        waiting = [(images, start) for start in level.back]
        while waiting:
            self._refuse_if_too_large()
            generator, start = waiting.pop()
            there = generator.take(self._inverse(level.back[start]))
            if (image := int(there[level.point])) in level.back:
                self.add(level.back[image].take(there), depth + 1)
            else:
                level.back[image] = self._inverse(there)
                waiting += [(each, image) for each in level.generators]

    def _inverse(self, images: np.ndarray) -> np.ndarray:
        inverse = np.empty_like(images)
        inverse[images] = self.identity
        return inverse

    def _refuse_if_too_large(self) -> None:
        numbers = len(self.identity) * sum(len(level.back) for level in self.levels)
        if len(self.levels) > MOST_LEVELS or numbers > MOST_NUMBERS:
            raise ValueError(
                f"These maps make too loose a group: it takes the images of over {MOST_LEVELS} "
                "inputs, or over 400 MB, to tell its members apart. If any input may stand for any "
                "other of its label, use partners='same_label'."
            )
