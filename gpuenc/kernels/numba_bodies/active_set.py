"""The atoms that one lasso code uses, with the inverse of their Gram matrix kept up to date.

An explicit inverse turns each change into a few vector operations, where a triangular solve would be one
long chain. Its errors do not add up in the result, since every step starts from fresh slopes.
"""

from typing import NamedTuple

import numpy as np

from gpuenc.kernels.numba_bodies.runtime import blank, helper
from gpuenc.kernels.numba_bodies.simd import item, load, store, total, zeros

WIDE = 8  # float64 values in a cache line
MIN_PIVOT = 2.0**-22  # relative; a dependent atom then causes a long step, which pushes another out


class ActiveSet(NamedTuple):
    """Only the first `size` places count. Beyond them, `inverse` and `slopes` are zero."""

    words: np.ndarray
    values: np.ndarray
    signs: np.ndarray
    slopes: np.ndarray  # the objective's downhill gradient, with the signs held
    column: np.ndarray
    step: np.ndarray
    inverse: np.ndarray

    @classmethod
    def empty(cls, capacity: int) -> "ActiveSet":
        room = capacity + 2 * WIDE - capacity % WIDE
        values, signs, slopes, column, step = blank(5, room, dtype=np.float64)
        words, inverse = blank(room, dtype=np.int64), blank(room, room, dtype=np.float64)
        return cls(words, values, signs, slopes, column, step, inverse)


@helper
def enter(active: ActiveSet, size: int, word: int, sign: float, square: float) -> None:
    """Add an atom at zero. `column` holds its products with the others, and `square` that with itself."""
    step = active.step
    _solve(active, size + 1, size, active.column)
    explained, spread = zeros(step, WIDE), zeros(step, WIDE)
    for at in range(0, size, WIDE):
        explained += load(step, at, WIDE) * load(active.column, at, WIDE)
        spread += load(step, at, WIDE) * load(step, at, WIDE)
    pivot = max(square - total(explained), MIN_PIVOT * square * (1 + total(spread)))
    step[size] = -1
    _add_outer(active, size + 1, 1 / pivot)
    active.words[size], active.signs[size], active.values[size] = word, sign, 0


@helper
def descend(active: ActiveSet, size: int) -> tuple[int, float]:
    """Go to the minimum for these signs, dropping each atom that reaches zero; give the size and the fall."""
    values, slopes, step, fall = active.values, active.slopes, active.step, 0.0
    while True:
        _solve(active, size, size, slopes)
        reach, blocker = 1.0, -1
        for slot in range(size):
            value, change = item(values, slot), item(step, slot)
            if (value + reach * change) * item(active.signs, slot) < 0:
                reach, blocker = -value / change, slot
        rates = zeros(step, WIDE)
        for at in range(0, size, WIDE):
            rates += load(slopes, at, WIDE) * load(step, at, WIDE)
            store(values, at, load(values, at, WIDE) + load(step, at, WIDE) * reach)
            store(slopes, at, load(slopes, at, WIDE) * (1 - reach))
        fall += total(rates) * reach * (1 - reach / 2)
        if blocker < 0:
            return size, fall
        size -= 1
        _leave(active, size, blocker)


@helper
def clear(active: ActiveSet, size: int) -> None:
    for at in range(0, size, WIDE):
        store(active.slopes, at, zeros(active.slopes, WIDE))
        for slot in range(size):
            store(active.inverse, slot * len(active.inverse) + at, zeros(active.inverse, WIDE))


@helper
def _leave(active: ActiveSet, last: int, slot: int) -> None:
    """Remove the atom at `slot`, and move the last one there."""
    inverse = active.inverse
    for at in range(0, last + 1, WIDE):
        store(active.step, at, load(inverse, slot * len(inverse) + at, WIDE))
    _add_outer(active, last + 1, -1 / inverse[slot, slot])
    inverse[last, slot] = inverse[last, last]
    for other in range(last):
        inverse[slot, other] = inverse[other, slot] = inverse[last, other]
    for other in range(last + 1):
        inverse[last, other] = inverse[other, last] = 0
    active.words[slot] = active.words[last]
    active.values[slot], active.signs[slot] = active.values[last], active.signs[last]
    active.slopes[slot] = active.slopes[last]
    active.slopes[last] = 0


@helper
def _solve(active: ActiveSet, width: int, size: int, vector: np.ndarray) -> None:
    """step = inverse × vector."""
    for at in range(0, width, 2 * WIDE):
        sums = zeros(vector, 16)
        for slot in range(size):
            sums += load(active.inverse, slot * len(active.inverse) + at, 16) * item(vector, slot)
        store(active.step, at, sums)


@helper
def _add_outer(active: ActiveSet, size: int, factor: float) -> None:
    """inverse += factor × step stepᵀ."""
    for at in range(0, size, WIDE):
        part = load(active.step, at, WIDE) * factor
        for slot in range(size):
            place = slot * len(active.inverse) + at
            store(active.inverse, place, load(active.inverse, place, WIDE) + part * item(active.step, slot))
