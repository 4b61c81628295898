"""Maps that rename each operand's symbols, and may swap the operands. They need no arithmetic."""

from collections.abc import Iterator

import numpy as np

from lihr_utils.symmetries.table import HOLE, Table

STARTING_ROWS, MOST_PASSES = 3, 12


def relabellings(table: Table, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Suppose that one row goes to another. That matches some columns, they match more rows..."""
    known, height = table.searched.reshape(table.shape), table.shape[0]
    cells = np.arange(known.size).reshape(table.shape)
    swaps = [False, True] if table.shape[0] == table.shape[1] else [False]
    starts = rng.permutation(height)[:STARTING_ROWS]
    guesses = [(swap, a, image) for swap in swaps for a in starts for image in range(height)]
    for index in rng.permutation(len(guesses)):
        swap, start, image = guesses[index]
        turned = np.transpose if swap else np.asarray
        rows = np.where(np.arange(height) == start, image, HOLE)
        for _ in range(MOST_PASSES):
            columns = _best_matches(known, turned(known), rows)
            earlier, rows = rows, _best_matches(known.T, turned(known).T, columns)
            if (rows == earlier).all() or (rows == HOLE).all():
                break
        if (rows == HOLE).all():
            continue
        if (new_columns := _only_matches(known, turned(known), rows)) is None:
            continue
        if (new_rows := _only_matches(known.T, turned(known).T, new_columns)) is not None:
            name = "a relabelling with a swap" if swap else "a relabelling"
            yield name, turned(cells)[np.ix_(new_rows, new_columns)].ravel()


def _compare(one: np.ndarray, other: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of either table, count the matched rows in which labels agree and differ."""
    one, other = one[rows != HOLE], other[rows[rows != HOLE]]
    # Not a matrix product, whose threads make this ten times slower when the cores are busy.
    known = ((table != HOLE).astype(np.int16) for table in (one, other))
    in_both = np.einsum("ri,rj->ij", *known)
    other = np.where(other == HOLE, HOLE - 1, other)  # two holes must not agree
    equal = one.astype(np.int32)[:, :, None] == other.astype(np.int32)[:, None, :]
    agree = equal.sum(axis=0, dtype=np.int16)
    return agree, in_both - agree


def _best_matches(one: np.ndarray, other: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Match the columns that agree more than they differ. A later pass may mend an early slip."""
    agree, differ = _compare(one, other, rows)
    score = agree - differ
    return np.where(score.max(axis=1) > 0, score.argmax(axis=1), HOLE)


def _only_matches(one: np.ndarray, other: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Match the columns only if the examples leave no choice, since anything else is a guess."""
    possible = _compare(one, other, rows)[1] == 0
    while True:
        settled = possible.sum(axis=1) == 1
        ruled_out = possible & ~settled[:, None] & possible[settled].any(axis=0)
        if not ruled_out.any():
            break
        possible &= ~ruled_out
    is_one_to_one = settled.all() and possible.any(axis=0).all()
    return possible.argmax(axis=1) if is_one_to_one else None
