"""A small vocabulary needs no sorting: its sums are the product of one-hot words and residuals."""

import torch
import triton.language as tl
from torch import Tensor

from gpuenc import kernels
from gpuenc.kernels.layout import Clusters, Segments
from gpuenc.kernels.torch_bodies import clusters
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.regions import inverse_length
from gpuenc.kernels.triton_bodies.spares import add_spares, cut, own_piece, own_row
from gpuenc.kernels.triton_bodies.tiling import ceil_div, power_of_two, rows_at

MAX_WORDS = 64
MIN_PIECE, MAX_SPARES = 512, 1024
ROWS, MAX_WIDTH, WARPS, STAGES = 32, 64, 4, 3
UNIT_TILE = 2048


def sum_clusters(x: Tensor, segments: Segments, centers: Tensor, unit_rows: bool) -> Clusters:
    N, count, (K, D) = x.shape[0], segments.offsets.shape[0] - 1, centers.shape
    if unit_rows:
        x = _unit_rows(x)
    if K > MAX_WORDS:
        return clusters.sum_clusters(x, segments, centers, False)
    words = kernels.nearest(x, centers, 1).view(N)
    piece, spares = cut(N, MIN_PIECE, MAX_SPARES)
    sums, counts = x.new_empty(count, K, D), words.new_empty(count, K)
    spare_sums, spare_counts = (
        (x.new_empty(spares, K, D), words.new_empty(spares, K)) if spares else (sums, counts)
    )
    totals, width = (sums, spare_sums, counts, spare_counts), power_of_two(D, 16, MAX_WIDTH)
    _sum_by_word[(spares + count, ceil_div(D, width))](
        *(x, *segments, centers, words, *totals, count, spares, piece),
        *(K, D, power_of_two(K, 16, MAX_WORDS), ROWS, width),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    if spares:
        add_spares(segments.offsets, piece, *totals)
    return Clusters(sums, counts, words)


def _unit_rows(x: Tensor) -> Tensor:
    (N, D), scaled = x.shape, torch.empty_like(x)
    width = power_of_two(D, 1, UNIT_TILE)
    _scale_rows[(ceil_div(N, UNIT_TILE // width),)](x, scaled, N, D, UNIT_TILE // width, width)
    return scaled


@kernel("N")
def _scale_rows(
    x: tl.tensor, scaled: tl.tensor, N: tl.tensor, D: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, d = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    squares = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, D, WIDTH):
        values = tl.load(x + row * D + first + d, (row < N) & (first + d < D), 0.0)
        squares += values * values
    scales = inverse_length(tl.sum(squares, 1))[:, None]
    for first in range(0, D, WIDTH):
        places, live = row * D + first + d, (row < N) & (first + d < D)
        tl.store(scaled + places, tl.load(x + places, live, 0.0) * scales, live)


@kernel("count", "spares", "piece")
def _sum_by_word(
    x: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    centers: tl.tensor,
    words: tl.tensor,
    totals: tl.tensor,
    spare_totals: tl.tensor,
    counts: tl.tensor,
    spare_counts: tl.tensor,
    count: tl.tensor,
    spares: tl.tensor,
    piece: tl.tensor,
    K: tl.constexpr,
    D: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    segment, start, length = own_piece(offsets, count, spares, piece)
    k, d = tl.arange(0, WORDS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    sums, members = tl.zeros((WORDS, WIDTH), tl.float32), tl.zeros((WORDS, ROWS), tl.int32)
    for first in range(0, length, ROWS):
        rank = first + tl.arange(0, ROWS)
        row = rows_at(order, start + rank, rank < length)
        word = tl.load(words + row, rank < length, -1).to(tl.int32)
        live = (rank < length)[:, None] & (d < D)
        values = tl.load(x + row[:, None] * D + d, live, 0.0)
        values -= tl.load(centers + word[:, None] * D + d, live, 0.0)
        chosen = k[:, None] == word[None, :]
        members += chosen.to(tl.int32)
        # Ones are exact in TF32, and two parts keep 22 bits of a residual. Tensor cores round their
        # sums towards zero, so the running sum stays out of them.
        ones = chosen.to(tl.float32)
        high = (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        low = tl.dot(ones, values - high, input_precision="tf32")
        sums += tl.dot(ones, high, low, input_precision="tf32")
    if (length > 0) | (tl.program_id(0) >= spares):  # nothing reads an idle spare row
        target = own_row(totals, spare_totals, segment, spares, K * D)
        tl.store(target + k[:, None] * D + d, sums, (k < K)[:, None] & (d < D))
        if tl.program_id(1) == 0:
            tl.store(own_row(counts, spare_counts, segment, spares, K) + k, tl.sum(members, 1), k < K)
