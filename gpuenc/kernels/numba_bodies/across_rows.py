"""Distances with a row in each lane, for codebooks too small to repay the screen's work on every row."""

from typing import Any

import numpy as np

from gpuenc.kernels.numba_bodies.product import BLOCK
from gpuenc.kernels.numba_bodies.runtime import helper
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, store, zeros

MAX_WIDTH = 160  # of rows whose block stays in the first cache


@helper
def transpose(rows: np.ndarray, first: int, count: int, columns: np.ndarray) -> None:
    """Write `count` rows from `first` on into the (D, BLOCK) `columns`."""
    for row in range(count):
        at = (first + row) * rows.shape[1]
        for d in range(len(columns)):
            store(columns, d * BLOCK + row, item(rows, at + d))


@helper
def squared_distances(columns: np.ndarray, centers: np.ndarray, scales: Any, k: int) -> tuple[Any, Any, Any]:
    """From each row to centre k, in three vectors. Each difference is multiplied by its scale, if any."""
    a = b = c = zeros(columns, STEP)
    for d in range(len(columns)):
        at = k * centers.shape[1] + d
        a = _add_square(a, load(columns, d * BLOCK, STEP), centers, scales, at)
        b = _add_square(b, load(columns, d * BLOCK + STEP, STEP), centers, scales, at)
        c = _add_square(c, load(columns, d * BLOCK + 2 * STEP, STEP), centers, scales, at)
    return a, b, c


@helper
def _add_square(squares: Any, x: Any, centers: np.ndarray, scales: Any, at: int) -> Any:
    difference = x - item(centers, at)
    if scales is not None:
        difference = difference * item(scales, at)
    return squares + difference * difference
