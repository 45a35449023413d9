"""Rows are scored and ranked a few at a time, while their products are in cache. Equal rows tie exactly."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.large_product import AXES, Workspace, multiply_piece
from gpuenc.kernels.numba_bodies.product import BLOCK
from gpuenc.kernels.numba_bodies.runtime import blank, even_spans, helper, kernel, run, view
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, prefetch, store, totals, vector_of, zeros
from gpuenc.kernels.numba_bodies.top_lists import keep_top

type Tile = tuple[int, int, int, int]  # the flat places at which four rows start

TILE = 4  # rows that share each load of a query
_MANY, _GROUP = 10, 5 * BLOCK  # queries that repay packing the rows, and the most that share them
_RUN = 4096  # values that are summed apart, so that the sum of a long row keeps its digits
_AHEAD = 1024  # values to prefetch: the processor does not foresee four short rows read side by side
_THREAD_WORK = 2**20  # multiplications that are worth a thread


def match_rows(rows: Tensor, places: Tensor, queries: Tensor, scores: Tensor, kept: Tensor) -> Tensor:
    (N, D), Q, squares = rows.shape, len(queries), np.empty(len(rows), np.float32)
    threads = min(torch.get_num_threads(), N * Q * D // _THREAD_WORK + 1)
    lists = min(len(scores), threads, -(-N // TILE))
    pieces = zip(even_spans(N, lists), view(scores), view(kept), strict=False)
    run(
        _match_rows,
        [(part, *piece) for part, piece in product(even_spans(Q, min(threads // lists, Q)), pieces)],
        *(view(rows), view(places), view(queries), squares),
        scratch=lambda: (
            blank(D),
            blank(min(Q, _GROUP), AXES),
            blank(AXES),
            Workspace.blank(D, squares.dtype),
        ),
        reuse_for=(Q, D),
    )
    return torch.from_numpy(squares)


@kernel
def _match_rows(
    query_span: tuple[int, int],
    row_span: tuple[int, int],
    scores: np.ndarray,
    kept: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    queries: np.ndarray,
    squares: np.ndarray,
    zero_origin: np.ndarray,
    products: np.ndarray,
    scales: np.ndarray,
    space: Workspace,
) -> None:
    count = query_span[1] - query_span[0]
    size = math.ceil(count / math.ceil(count / _GROUP))
    for first in range(row_span[0], row_span[1], AXES):
        last = min(first + AXES, row_span[1])
        for start in range(query_span[0], query_span[1], size):
            group = queries[start : min(start + size, query_span[1])]
            if len(queries) >= _MANY:
                multiply_piece(group, zero_origin, rows[first:last], products, 0, space)
            else:
                _multiply_few(group, rows[first:last], products, space.squares)
            for row in range(last - first):
                square = item(space.squares, row)
                store(squares, first + row, square)
                store(scales, row, np.float32(1) / np.sqrt(square) if square > 0 else np.float32(0))
            for query in range(start, start + len(group)):
                keep_top(products[query - start], scales, places[first:last], scores[query], kept[query])


@helper
def _multiply_few(queries: np.ndarray, rows: np.ndarray, products: np.ndarray, squares: np.ndarray) -> None:
    width, last = rows.shape[1], rows.size - rows.shape[1]  # the last row fills up the last tile
    for row in range(0, len(rows), TILE):
        at = row * width
        tile = at, min(at + width, last), min(at + 2 * width, last), min(at + 3 * width, last)
        for ahead in range(0, min(TILE * width, _AHEAD), STEP):
            prefetch(rows, at + TILE * width + ahead)
        store(squares, row, _dots(rows, tile, rows, tile))
        for query in range(len(queries)):
            at = query * width
            store(products, query * AXES + row, _dots(rows, tile, queries, (at, at, at, at)))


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
