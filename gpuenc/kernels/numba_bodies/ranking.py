"""The k least costs of a row, kept in rising order without a branch.

Each is one int64 key: a float32 cost's bits, changed so that they sort as it does, above its index.
Of equal costs, the lowest indices therefore stay.
"""

import numpy as np

from gpuenc.kernels.numba_bodies.runtime import Float, helper
from gpuenc.kernels.numba_bodies.simd import item, store

_EMPTY = 0x7F80_0000_FFFF_FFFF  # an infinite cost, behind any real entry


@helper
def clear_ranking(keys: np.ndarray) -> None:
    for place in range(len(keys)):
        store(keys, place, _EMPTY)


@helper
def rank(keys: np.ndarray, cost: Float, index: int) -> None:
    key = _sortable(np.int64(np.float32(cost).view(np.int32))) << 32 | index
    for place in range(len(keys)):
        held = item(keys, place)
        store(keys, place, min(held, key))
        key = max(held, key)


@helper
def cost_to_beat(keys: np.ndarray) -> Float:
    return np.int32(_sortable(item(keys, len(keys) - 1) >> 32)).view(np.float32)


@helper
def write_indices(keys: np.ndarray, indices: np.ndarray) -> None:
    """A place that nothing took gets the index 0, so that it is safe to look up."""
    for place in range(len(keys)):
        store(indices, place, (item(keys, place) & 0xFFFF_FFFF) * (item(keys, place) != _EMPTY))


@helper
def _sortable(bits: int) -> int:
    """Negative floats sort backwards as integers. This is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)
