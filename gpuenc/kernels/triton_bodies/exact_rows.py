"""The mixture moments of the rows that expanded squares would not serve, from plain differences.

Most data has few such rows. Narrow components in few dimensions make many, so narrow rows go many at a time.
"""

import triton
import triton.language as tl

from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.mixture_rows import EXACT, MIN_POSTERIOR, PLAIN, about_mean, supported
from gpuenc.kernels.triton_bodies.mixture_table import LOG2_E
from gpuenc.kernels.triton_bodies.product import LOWEST
from gpuenc.kernels.triton_bodies.tiling import locate_piece, rows_at

COLUMNS = tl.constexpr(32)


@kernel("start", "count")
def add_exactly(
    x: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    marks: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    peaks: tl.tensor,
    margins: tl.tensor,
    log_densities: tl.tensor,
    owners: tl.tensor,
    piece_sums: tl.tensor,
    piece_masses: tl.tensor,
    piece_likelihoods: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    columns: tl.tensor,
    PIECE: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add a piece's EXACT rows to its sums, and total the log-densities of all its rows."""
    piece, rank = tl.program_id(0).to(tl.int64), tl.arange(0, PIECE)
    _, first_place, length = locate_piece(offsets, count, piece, PIECE)
    exact = tl.load(owners + first_place + rank, rank < length, PLAIN) == EXACT
    densities = tl.load(log_densities + first_place + rank, rank < length, 0.0)
    likelihood, waiting = tl.sum(tl.where(exact, 0.0, densities)), tl.where(exact, rank, PIECE)
    while tl.min(waiting) < PIECE:
        group = tl.min(waiting)
        waiting = tl.where(rank < group + ROWS, PIECE, waiting)
        ranks = group + tl.arange(0, ROWS)
        place = first_place + tl.minimum(ranks, length - 1)
        live = (ranks < length) & (tl.load(owners + place) == EXACT)
        rows = x + rows_at(order, start + place, live)[:, None, None] * D

        top, odds = tl.full((ROWS,), LOWEST, tl.float64), tl.zeros((ROWS,), tl.float32)
        for first in range(0, K, COLUMNS):
            scores = _scores(rows, marks, place, live, means, variances, peaks, first, K, columns, D, WIDTH)
            new_top = tl.maximum(top, tl.max(scores, 1))
            odds = odds * _odds(top, new_top) + tl.sum(_odds(scores, new_top[:, None]), 1)
            top = new_top
        likelihood += tl.sum(tl.where(live, top.to(tl.float32) + tl.log2(odds), 0.0))

        for first in range(0, K, COLUMNS):
            scores = _scores(rows, marks, place, live, means, variances, peaks, first, K, columns, D, WIDTH)
            q = _odds(scores, top[:, None]) / odds[:, None]
            q = tl.where(live[:, None] & (q >= MIN_POSTERIOR) & (scores > LOWEST), q, 0.0)[:, :, None]
            k, mass = first + tl.arange(0, COLUMNS)[:, None], tl.sum(q, 0)
            if tl.max(mass) > 0:
                slot, margin = piece * columns + k, tl.load(margins + k)
                _add(piece_masses + slot * 2, mass, mass > 0)
                for first_d in range(0, D, WIDTH):
                    d, f = (
                        first_d + tl.arange(0, WIDTH)[None, :],
                        2 * first_d + tl.arange(0, 2 * WIDTH)[None, :],
                    )
                    mean = tl.load(means + k * D + d, (mass > 0) & (d < D), 0.0)
                    residual = tl.where(q > 0, tl.load(rows + d, d < D, 0.0) - mean, 0.0)
                    plain, squared = about_mean(residual, mean, margin, origin, factors, d, D)
                    pairs = tl.interleave(tl.sum(q * plain, 0), tl.sum(q * squared, 0))
                    _add(piece_sums + slot * F + f, pairs, (mass > 0) & (f < 2 * D))
    tl.store(piece_likelihoods + piece, likelihood)


@triton.jit
def _scores(
    rows: tl.tensor,
    marks: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    peaks: tl.tensor,
    first: tl.tensor,
    K: tl.tensor,
    columns: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """(rows, COLUMNS) float64 scores for the components from `first` on."""
    k = first + tl.arange(0, COLUMNS)
    distances = tl.zeros((rows.shape[0], COLUMNS, WIDTH), tl.float32)
    for first_d in range(0, D, WIDTH):
        d = first_d + tl.arange(0, WIDTH)[None, :]
        at = tl.minimum(k, K - 1)[:, None] * D + d
        residual = tl.load(rows + d, d < D, 0.0) - tl.load(means + at, d < D, 0.0)
        distances += residual * (residual * (1 / tl.load(variances + at, d < D, 1.0)))
    scores = tl.load(peaks + k)[None, :] - tl.sum(distances.to(tl.float64), 2) * (0.5 * LOG2_E)
    if marks is not None:
        scores = tl.where(supported(marks, place, live, first, columns, COLUMNS), scores, LOWEST)
    return tl.maximum(scores, LOWEST)


@triton.jit
def _odds(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.exp2((scores - top).to(tl.float32))


@triton.jit
def _add(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Several threads may read what one of them writes."""
    sums = tl.load(pointers, mask, 0.0) + values
    tl.debug_barrier()
    tl.store(pointers, sums, mask)
    tl.debug_barrier()
