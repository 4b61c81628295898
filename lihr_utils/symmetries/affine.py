"""Maps (a, b) ↦ (a, b)·M + t modulo a prime. The images of three cells settle one."""

import math
from collections.abc import Iterator

import numpy as np

from lihr_utils.symmetries.table import HOLE, Table

MOST_LOOK_UPS, MOST_GUESSES_A_ROUND, MOST_ROUNDS = 50_000_000, 100_000, 1000
MISS_CHANCE, PROPOSALS_A_ROUND = 1e-4, 8
_LOG_CHANCE_TO_SLIP_THROUGH = -16


def affine_maps(table: Table, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Guess the images of three examples among those of their labels, and sieve the guesses."""
    p = int(max(symbols[-1] for symbols in table.symbols)) + 1
    cells = np.flatnonzero(table.searched != HOLE)
    is_prime = all(p % factor for factor in range(2, math.isqrt(p) + 1))
    if not is_prime or p > min(table.shape) + 1 or len(cells) < 3:
        return
    points = table.inputs(np.arange(len(table.labels)))[:, table.operands].numpy()
    cell_at = np.full((p, p), HOLE)
    cell_at[*points.T] = np.arange(len(points))
    label_at = np.where(cell_at == HOLE, HOLE, table.searched[cell_at])
    # A round meets a given symmetry only if all three images are examples too.
    filled, look_ups = len(cells) / p**2, 0
    for _ in range(min(math.ceil(-math.log(MISS_CHANCE) / filled**3), MOST_ROUNDS)):
        three = rng.choice(cells, 3, replace=False)
        alike = [points[table.searched == table.searched[cell]] for cell in three]
        maps = _maps_through(points[three], alike, p, rng)
        log_chance = 0.0
        for a, b in points[rng.permutation(cells)]:
            if log_chance < _LOG_CHANCE_TO_SLIP_THROUGH or not maps.size:
                break
            look_ups += maps.shape[2]
            found = label_at[*(a * maps[0] + b * maps[1] + maps[2]) % p]
            maps = maps[..., (found == HOLE) | (found == label_at[a, b])]
            log_chance += math.log(1 - filled * (1 - table.shares[label_at[a, b]]))
        for index in rng.permutation(maps.shape[2])[:PROPOSALS_A_ROUND]:
            one = maps[..., index]
            images = cell_at[*((points @ one[:2] + one[2]) % p).T]
            if (images != HOLE).all():
                yield f"(a, b) ↦ ({_formula(one[:, 0], p)}, {_formula(one[:, 1], p)})", images
        if look_ups > MOST_LOOK_UPS:
            return


def _maps_through(
    three: np.ndarray, targets: list[np.ndarray], p: int, rng: np.random.Generator
) -> np.ndarray:
    """Return invertible maps, of shape (a's factor, b's factor and t; both coordinates; maps)."""
    (a, b), (c, d) = three[1:] - three[0]
    if (determinant := int(a * d - b * c) % p) == 0:
        return np.empty((3, 2, 0), dtype=int)
    sizes = [len(each) for each in targets]
    total = math.prod(sizes)
    every = total <= MOST_GUESSES_A_ROUND
    chosen = np.arange(total) if every else rng.integers(total, size=MOST_GUESSES_A_ROUND)
    x, y, z = (each[i].T for each, i in zip(targets, np.unravel_index(chosen, sizes), strict=True))
    inverse = pow(determinant, -1, p)
    of_a = (d * (y - x) - b * (z - x)) * inverse % p
    of_b = (a * (z - x) - c * (y - x)) * inverse % p
    maps = np.stack([of_a, of_b, (x - three[0, 0] * of_a - three[0, 1] * of_b) % p])
    invertible = (of_a[0] * of_b[1] - of_a[1] * of_b[0]) % p != 0
    moves = (np.stack([x, y, z]) != three[..., None]).any(axis=(0, 1))
    return maps[..., invertible & moves].astype(np.int32)


def _formula(factors: np.ndarray, p: int) -> str:
    text = ""
    for factor, name in zip((factors + p // 2) % p - p // 2, ["a", "b", ""], strict=True):
        if factor:
            size = "" if abs(factor) == 1 and name else abs(factor)
            text += f" {'−' if factor < 0 else '+'} {size}{name}"
    return text[3:] if text[1] == "+" else "−" + text[3:]
