"""The k least costs of a row, among `count` in all, kept in rising order without a branch.

Each is one int64 key: a float64 cost's bits, changed so that they sort as it does, with its index in the
lowest ones. Of costs that are equal but for those bits, which a float32 lacks, the lowest indices stay.
"""

import numpy as np

from gpuenc.kernels.numba_bodies.runtime import Float, helper
from gpuenc.kernels.numba_bodies.simd import bits_up_to, item, store

_EMPTY, _INFINITY = 2**63 - 1, 0x7FF << 52


@helper
def clear_ranking(keys: np.ndarray) -> None:
    for place in range(len(keys)):
        store(keys, place, _EMPTY)


@helper
def rank(keys: np.ndarray, count: int, cost: Float, index: int) -> None:
    key = _sortable(np.float64(cost).view(np.int64)) & ~bits_up_to(count) | index
    for place in range(len(keys)):
        held = item(keys, place)
        store(keys, place, min(held, key))
        key = max(held, key)


@helper
def cost_to_beat(keys: np.ndarray) -> float:
    return np.int64(_sortable(min(item(keys, len(keys) - 1), _INFINITY))).view(np.float64)


@helper
def write_indices(keys: np.ndarray, count: int, indices: np.ndarray) -> None:
    """A place that nothing took gets the index 0, so that it is safe to look up."""
    for place in range(len(keys)):
        store(indices, place, (item(keys, place) & bits_up_to(count)) * (item(keys, place) != _EMPTY))


@helper
def _sortable(bits: int) -> int:
    """Negative floats sort backwards as integers. This is its own inverse."""
    return bits ^ (bits >> 63 & _EMPTY)
