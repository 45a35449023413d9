"""The best scores of a query and their places, as a heap with the worst at its root."""

import numpy as np

from gpuenc.kernels.numba_bodies.runtime import Float, helper
from gpuenc.kernels.numba_bodies.simd import STEP, bits_at_least, item, load, lowest_bit, store


@helper
def keep_top(
    products: np.ndarray, scales: np.ndarray, places: np.ndarray, scores: np.ndarray, kept: np.ndarray
) -> None:
    """Take in the cosines `products * scales`, both padded, for places that follow all those kept."""
    for first in range(0, len(places), STEP):
        bits = bits_at_least(load(products, first, STEP) * load(scales, first, STEP), item(scores, 0))
        while bits:
            row = first + lowest_bit(bits)
            score = min(max(item(products, row) * item(scales, row), np.float32(-1)), np.float32(1))
            if row < len(places) and score > item(scores, 0):
                _replace_worst(scores, kept, score, item(places, row))
            bits &= bits - 1


@helper
def _replace_worst(scores: np.ndarray, kept: np.ndarray, score: Float, place: int) -> None:
    """Of equal scores the later place is the worse."""
    at = 0
    while 2 * at + 1 < len(scores):
        child, other = 2 * at + 1, min(2 * at + 2, len(scores) - 1)
        left, right = item(scores, child), item(scores, other)
        child += (right < left) | (right == left) & (item(kept, other) > item(kept, child))
        if score <= item(scores, child):
            break
        store(scores, at, item(scores, child))
        store(kept, at, item(kept, child))
        at = child
    store(scores, at, score)
    store(kept, at, place)
