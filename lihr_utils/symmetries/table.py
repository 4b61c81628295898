"""The training examples as a table with holes, and the evidence that they give for a map."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lihr_utils.tasks.task import Task

HOLE = -1
MOST_SYMBOLS = 256
RESERVED_SHARE = 0.2
LOG_CHANCE = math.log(1e-12)
"""A map is confirmed if labels drawn at random would agree as well less often than this."""


@dataclass(frozen=True)
class Evidence:
    confirmed: int
    """Pairs of training examples that the map joins, and that the search did not see."""
    log_chance: float


class Table:
    """A row for each symbol of the first operand, and a column for each of the second.

    A map is an array that gives each cell's image, with cells counted row by row.
    """

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        inputs = task.train_inputs
        self.operands = (inputs != inputs[0]).flatten(1).any(dim=0).nonzero().flatten().tolist()
        if inputs.is_floating_point() or len(self.operands) != 2:
            raise ValueError(
                f"task={task.name!r}: its training inputs must be symbols that vary in exactly two "
                f"places, the operands. They vary in {len(self.operands)}."
            )
        self.symbols = [inputs[:, place].unique().numpy() for place in self.operands]
        if (most := max(map(len, self.symbols))) > MOST_SYMBOLS:
            raise ValueError(
                f"task={task.name!r}: an operand has {most:,} symbols; the limit is {MOST_SYMBOLS}."
            )
        self.template, self.shape = inputs[0], (len(self.symbols[0]), len(self.symbols[1]))
        cells, labels = self.cells(inputs), task.train_labels.numpy()
        self.labels = np.full(math.prod(self.shape), HOLE)
        self.labels[cells] = labels
        if (self.labels[cells] != labels).any():
            raise ValueError(f"task={task.name!r}: a training input has two different labels.")
        self.known = np.flatnonzero(self.labels != HOLE)
        self.shares = np.bincount(self.labels[self.known]) / len(self.known)
        self.searched = self.labels.copy()
        self.searched[self.known[rng.random(len(self.known)) < RESERVED_SHARE]] = HOLE

    def cells(self, inputs: Tensor) -> np.ndarray:
        """Return each input's cell, or HOLE for one that lies outside the table."""
        tokens = inputs.cpu().numpy()
        row, column = (
            np.searchsorted(symbols, tokens[:, place]).clip(max=len(symbols) - 1)
            for symbols, place in zip(self.symbols, self.operands, strict=True)
        )
        cells = row * self.shape[1] + column
        return np.where((self.inputs(cells).numpy() == tokens).all(axis=1), cells, HOLE)

    def inputs(self, cells: np.ndarray) -> Tensor:
        inputs = self.template.repeat(len(cells), 1)
        indices = np.unravel_index(cells, self.shape)
        for symbols, place, index in zip(self.symbols, self.operands, indices, strict=True):
            inputs[:, place] = torch.from_numpy(symbols[index])
        return inputs

    def evidence(self, images: np.ndarray) -> Evidence | None:
        """Return None if the map joins two training examples of different labels."""
        cells = self.known[self.labels[images[self.known]] != HOLE]
        if (self.labels[cells] != self.labels[images[cells]]).any():
            return None
        unseen = (self.searched[cells] == HOLE) | (self.searched[images[cells]] == HOLE)
        # A fixed cell shows nothing, and two that change places show one thing.
        counts = (images[images[cells]] != cells) | (cells < images[cells])
        labels = self.labels[cells[unseen & counts]]
        return Evidence(len(labels), float(np.log(self.shares[labels]).sum()))

    @property
    def expected_log_chance(self) -> float:
        """The evidence that these examples would give for a symmetry that moves most cells."""
        unseen_pairs = len(self.known) ** 2 / len(self.labels) * (1 - (1 - RESERVED_SHARE) ** 2)
        return float(unseen_pairs * np.log(self.shares[self.labels[self.known]]).mean())

    @property
    def has_enough_examples(self) -> bool:
        """Tell whether such a symmetry would be found, and confirmed with room to spare."""
        # A row is told from each of the others by the columns in which both have examples.
        overlap = min(self.shape) * np.mean(self.searched != HOLE) ** 2
        telling = overlap * (1 - np.square(self.shares).sum())
        can_be_found = telling >= math.log(max(self.shape)) + 2
        return bool(can_be_found and self.expected_log_chance < 4 * LOG_CHANCE)
