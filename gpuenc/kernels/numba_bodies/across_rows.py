"""Distances with a row in each lane, for when the screen would not repay its work on every row."""

from typing import Any

import numpy as np

from gpuenc.kernels.numba_bodies.product import BLOCK
from gpuenc.kernels.numba_bodies.runtime import helper
from gpuenc.kernels.numba_bodies.simd import LANES, STEP, item, lanes_in, load, transpose_tile, zeros

MAX_WIDTH = 160  # of rows whose block stays in the first cache
GROUP = 3 * LANES


@helper
def transpose(rows: np.ndarray, first: int, count: int, columns: np.ndarray) -> None:
    """Write `count` padded rows from `first` on, rounded up to a STEP, into the (width, BLOCK) `columns`."""
    width, side = rows.shape[1], lanes_in(rows, 1)
    for row in range(0, count + -count % STEP, side):
        for d in range(0, width, side):
            transpose_tile(rows, (first + row) * width + d, width, columns, d * BLOCK + row, BLOCK)


@helper
def squared_distances(
    columns: np.ndarray, row: int, D: int, centers: np.ndarray, scales: Any, j: int, k: int
) -> Any:
    """From GROUP rows to centres j and k, as three pairs of vectors. Any `scales` multiply the differences.

    With fewer sums than these six, each step would wait for the last.
    """
    a = b = c = (zeros(columns, LANES), zeros(columns, LANES))
    for d in range(D):
        at = j * centers.shape[1] + d, k * centers.shape[1] + d
        a = _add_squares(a, load(columns, d * BLOCK + row, LANES), centers, scales, at)
        b = _add_squares(b, load(columns, d * BLOCK + row + LANES, LANES), centers, scales, at)
        c = _add_squares(c, load(columns, d * BLOCK + row + 2 * LANES, LANES), centers, scales, at)
    return a, b, c


@helper
def _add_squares(squares: Any, x: Any, centers: np.ndarray, scales: Any, at: tuple[int, int]) -> Any:
    first, second = x - item(centers, at[0]), x - item(centers, at[1])
    if scales is not None:
        first, second = first * item(scales, at[0]), second * item(scales, at[1])
    return squares[0] + first * first, squares[1] + second * second
