"""The products of rows with themselves and with a few queries, in one reading. Equal rows give equal bits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.runtime import aligned, helper, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, prefetch, store, totals, vector_of, zeros

type Tile = tuple[int, int, int, int]  # the flat places at which four rows start

TILE = 4  # rows that share each load of a query
_RUN = 4096  # values that are summed apart, so that the sum of a long row keeps its digits
_AHEAD = 1024  # values to prefetch: the processor does not foresee four short rows read side by side
_THREAD_WORK = 2**20  # multiplications that are worth a thread


def squares_and_products(rows: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    tiles = -(-len(rows) // TILE)  # the last row fills up the last
    results = np.empty((1 + len(queries), tiles * TILE), np.float32)
    tasks = spans(tiles, smallest=_THREAD_WORK // (TILE * queries.numel()) + 1)
    run(_multiply, tasks, view(rows), aligned(view(queries)), results[0], results[1:])
    return torch.from_numpy(results[0, : len(rows)]), torch.from_numpy(results[1:, : len(rows)])


@kernel
def _multiply(
    start: int, stop: int, rows: np.ndarray, queries: np.ndarray, squares: np.ndarray, products: np.ndarray
) -> None:
    width, last = rows.shape[1], rows.size - rows.shape[1]
    for row in range(start * TILE, stop * TILE, TILE):
        at = row * width
        tile = at, min(at + width, last), min(at + 2 * width, last), min(at + 3 * width, last)
        for ahead in range(
            tile[3] + width, min(tile[3] + width + min(TILE * width, _AHEAD), rows.size), STEP
        ):
            prefetch(rows, ahead)
        store(squares, row, _dots(rows, tile, rows, tile))
        for query in range(len(queries)):
            at = query * width
            store(products, query * len(squares) + row, _dots(rows, tile, queries, (at, at, at, at)))


@helper
def _dots(left: np.ndarray, a: Tile, right: np.ndarray, b: Tile) -> Any:
    """The products of four pairs of rows, as lanes."""
    width = left.shape[1]
    whole = width - width % STEP
    sums = zeros(right, TILE)
    for first in range(0, whole, _RUN):
        s0 = s1 = s2 = s3 = zeros(right, STEP)
        for d in range(first, min(first + _RUN, whole), STEP):
            s0 += load(left, a[0] + d, STEP) * load(right, b[0] + d, STEP)
            s1 += load(left, a[1] + d, STEP) * load(right, b[1] + d, STEP)
            s2 += load(left, a[2] + d, STEP) * load(right, b[2] + d, STEP)
            s3 += load(left, a[3] + d, STEP) * load(right, b[3] + d, STEP)
        sums += totals((s0, s1, s2, s3))
    for d in range(whole, width):
        sums += _column(left, a, d) * _column(right, b, d)
    return sums


@helper
def _column(x: np.ndarray, at: Tile, d: int) -> Any:
    return vector_of((item(x, at[0] + d), item(x, at[1] + d), item(x, at[2] + d), item(x, at[3] + d)))
