"""Mixture moments in four kernels, like attention with the components as queries.

1. `normalize` finds each row's log-density, and writes its features (z, z²) in float16 parts.
2. `_accumulate` owns a tile of components and a piece of a segment. It finds their posteriors again
   and keeps the sums in registers.
3. `add_exactly` adds the rare rows that those features would not serve.
4. `_finish` adds the pieces in order, and moves the sums to each component's own mean.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.layout import Moments, Segments
from gpuenc.kernels.triton_bodies.exact_rows import add_exactly
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.mixture_rows import MIN_POSTERIOR, mark, normalize, supported
from gpuenc.kernels.triton_bodies.mixture_table import tabulate
from gpuenc.kernels.triton_bodies.product import (
    DEPTH,
    LOWEST,
    centred,
    dot,
    split,
    tiling_for,
)
from gpuenc.kernels.triton_bodies.tiling import (
    Tiling,
    ceil_div,
    count_pieces,
    locate_piece,
    pieces_of,
    power_of_two,
    round_up,
    shared_memory,
)

LOG_2 = tl.constexpr(math.log(2))
POSTERIOR_SCALE = tl.constexpr(16384.0)  # lifts the smallest posterior into float16's normal range
SCRATCH_BYTES = 2**30
PIECE = 1024


class Plan(NamedTuple):
    """`_accumulate` takes the features in windows of `head + tail`, each of which is a power of two."""

    tiling: Tiling
    head: int
    tail: int
    windows: int
    keeps_scores: bool


def plan_for(K: int, D: int, device: torch.device) -> Plan:
    features, room = round_up(2 * D, DEPTH.value), shared_memory(device)
    if features > (256 if room > 200_000 else 160):
        # Every window would compute the same scores again, so they pass through the bounded scratch.
        return Plan(Tiling(32, 64, 4, 2), 128, 0, ceil_div(features, 128), True)
    head = power_of_two(features // 2 + 1, 32, 128)
    tail = power_of_two(features - head, 32, 128) if features > head else 0
    tilings = Tiling(64, 128, 8, 3), Tiling(32, 128, 8, 2), Tiling(32, 64, 4, 2)
    fitting = (t for t in tilings if 4 * (head + tail) * (t.columns + t.stages * t.rows) + 8192 < room)
    return Plan(next(t for t in fitting if t.columns <= max(K, 64)), head, tail, 1, False)


def mixture_moments(
    x: Tensor,
    segments: Segments,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    support: Tensor | None = None,
) -> Moments:
    (K, D), N, count = means.shape, len(x), len(segments.offsets) - 1
    plan, first_pass = plan_for(K, D, x.device), tiling_for(K, 2 * D, x.device)
    columns, F = (
        round_up(K, max(first_pass.columns, plan.tiling.columns)),
        plan.windows * (plan.head + plan.tail),
    )
    *derived, table = tabulate(weights, means, variances, columns, F)
    mixture, width = (means, variances, *derived), power_of_two(D, 2, 32)
    moments = Moments(
        x.new_empty(count, K), x.new_empty(count, 2, K, D), x.new_empty(count, dtype=torch.float64)
    )

    chunk = max(PIECE, SCRATCH_BYTES // (4 * F + 4 * columns * plan.keeps_scores + 4 * columns * F // PIECE))
    for start in range(0, N, chunk):
        size = min(chunk, N - start)
        offsets = segments.offsets if size == N else (segments.offsets - start).clamp(0, size)
        room = round_up(size + plan.tiling.rows, first_pass.rows)  # `_accumulate` reads past the last row
        features = x.new_empty(room, 2, F, dtype=torch.float16)
        scores = x.new_empty(size, columns) if plan.keeps_scores else None
        per_row = densities, _, owners = (*x.new_empty(2, room), x.new_empty(room, dtype=torch.int32))
        marks = None
        if support is not None:
            marks, k = x.new_empty(size, columns // 32, dtype=torch.int32), support.shape[1]
            slots = power_of_two(k, 1, 2 * k)
            rows = max(1, 2048 // slots)
            mark[(ceil_div(size, rows),)](
                support, segments.order, marks, start, size, columns, k, slots, rows
            )
        normalize[(room // first_pass.rows,)](
            *(x, segments.order, marks, *mixture, *table),
            *(features, scores, *per_row, start, size, K, columns, D, F),
            **first_pass.options,
        )
        pieces = count_pieces(count, size, PIECE)
        per_piece = x.new_empty(pieces, columns, F), x.new_empty(pieces, columns, 2), x.new_empty(pieces)
        _accumulate[(pieces * plan.windows * (columns // plan.tiling.columns),)](
            *(offsets, marks, *table, features, scores, *per_row, *per_piece[:2]),
            *(count, columns, PIECE, F, plan.head, plan.tail),
            **plan.tiling.options,
        )
        add_exactly[(pieces,)](
            *(x, offsets, segments.order, marks, *mixture),
            *(densities, owners, *per_piece, start, count, K, columns, PIECE, D, F, 128 // width, width),
        )
        together = 16 if pieces >= 16 * count else 1  # few segments need more programs, of fewer components
        _finish[(count * ceil_div(K, 16 // together), ceil_div(D, 32))](
            *(offsets, *mixture, *per_piece, *moments),
            *(int(start > 0), K, columns, PIECE, D, F, together, 16 // together),
        )
    return moments


@triton.jit
def _load_parts(
    rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pointers = rows[:, None] + first + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointers), tl.load(pointers + F)


@kernel("count")
def _accumulate(
    offsets: tl.tensor,
    marks: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    features: tl.tensor,
    kept_scores: tl.tensor,
    log_densities: tl.tensor,
    row_units: tl.tensor,
    owners: tl.tensor,
    piece_sums: tl.tensor,
    piece_masses: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    PIECE: tl.constexpr,
    F: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # The programs of one piece are neighbours, so they find its features in the cache.
    tiles = columns // COLUMNS
    sharers = tiles * (F // (HEAD + TAIL))
    piece, role = (tl.program_id(0) // sharers).to(tl.int64), tl.program_id(0) % sharers
    k, window = role % tiles * COLUMNS + tl.arange(0, COLUMNS), role // tiles * (HEAD + TAIL)
    _, start, length = locate_piece(offsets, count, piece, PIECE)
    if length <= 0:
        return
    every = tl.arange(0, PIECE)
    piece_unit = tl.max(tl.load(row_units + start + every, every < length, 0.0))
    scale = piece_unit / POSTERIOR_SCALE

    if kept_scores is None:
        head_table = _load_parts(parts + k * (2 * F), 0, HEAD, F)
        if TAIL > 0:
            tail_table = _load_parts(parts + k * (2 * F), HEAD, TAIL, F)
        unit, constant = tl.load(units + k)[:, None], tl.load(constants + k)[:, None]
    head_sums, tail_sums = (
        tl.zeros((COLUMNS, HEAD), tl.float32),
        tl.zeros((COLUMNS, max(TAIL, 1)), tl.float32),
    )
    mass, shared_mass = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, length, ROWS):
        rank = first + tl.arange(0, ROWS)
        place, live = start + rank, rank < length
        row_unit = tl.where(live, tl.load(row_units + place), 0.0)[None, :]
        owner = tl.where(live, tl.load(owners + place), columns)
        log_density = tl.where(owner < 0, tl.load(log_densities + place), float("inf"))
        head = _load_parts(features + place * (2 * F), window, HEAD, F)
        if TAIL > 0:
            tail = _load_parts(features + place * (2 * F), window + HEAD, TAIL, F)
        if kept_scores is None:
            scores = dot(*head_table, head[0].T, head[1].T, tl.zeros((COLUMNS, ROWS), tl.float32))
            if TAIL > 0:
                scores = dot(*tail_table, tail[0].T, tail[1].T, scores)
            scores = scores * row_unit * unit + constant
            if marks is not None:
                allowed = supported(marks, place, live, role % tiles * COLUMNS, columns, COLUMNS)
                scores = tl.where(allowed.T, scores, LOWEST)
        else:
            scores = tl.load(kept_scores + place[None, :] * columns + k[:, None], live[None, :], 0.0)
        q = tl.exp2(tl.minimum(scores - log_density[None, :], 0.0))
        q = tl.where(q >= MIN_POSTERIOR, q, 0.0)
        shared_mass += tl.sum(q, 1)
        q = tl.where(k[:, None] == owner[None, :], 1.0, q)
        mass += tl.sum(q, 1)
        posteriors = split(q * (row_unit * (POSTERIOR_SCALE / piece_unit)))
        # Tensor cores round towards zero, so a long sum within them would drift.
        head_sums += dot(*posteriors, *head, tl.zeros_like(head_sums)) * scale
        if TAIL > 0:
            tail_sums += dot(*posteriors, *tail, tl.zeros_like(tail_sums)) * scale

    target = piece_sums + (piece * columns + k[:, None]) * F + window
    tl.store(target + tl.arange(0, HEAD)[None, :], head_sums)
    if TAIL > 0:
        tl.store(target + HEAD + tl.arange(0, TAIL)[None, :], tail_sums)
    if window == 0:
        tl.store(piece_masses + (piece * columns + k) * 2, mass)
        tl.store(piece_masses + (piece * columns + k) * 2 + 1, shared_mass)


@triton.jit
def _put(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, add: tl.tensor) -> None:
    if add != 0:
        values += tl.load(pointers, mask)
    tl.store(pointers, values, mask)


@kernel("add")
def _finish(
    offsets: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    peaks: tl.tensor,
    margins: tl.tensor,
    piece_sums: tl.tensor,
    piece_masses: tl.tensor,
    piece_likelihoods: tl.tensor,
    masses: tl.tensor,
    deviations: tl.tensor,
    log_likelihoods: tl.tensor,
    add: tl.tensor,
    K: tl.tensor,
    columns: tl.tensor,
    PIECE: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    TOGETHER: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes COLUMNS components, and TOGETHER pieces at a time."""
    tiles = tl.cdiv(K, COLUMNS)
    segment, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    k, first_d = tile * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.program_id(1) * 32
    d, f = first_d + tl.arange(0, 32)[None, :], 2 * first_d + tl.arange(0, 64)[None, :]
    start, stop = pieces_of(offsets, segment, PIECE)
    if (add != 0) & (start == stop):
        return
    sums = tl.zeros((TOGETHER, COLUMNS, 64), tl.float32)
    both_masses, likelihoods = (
        tl.zeros((TOGETHER, COLUMNS, 2), tl.float32),
        tl.zeros((TOGETHER, 1, 1), tl.float64),
    )
    for first_piece in tl.range(start, stop, TOGETHER, loop_unroll_factor=4):
        piece = first_piece + tl.arange(0, TOGETHER)[:, None, None]
        slot, present = piece * columns + k[None, :, :], piece < stop
        sums += tl.load(piece_sums + slot * F + f[None, :, :], present & (f < F)[None, :, :], 0.0)
        both_masses += tl.load(piece_masses + slot * 2 + tl.arange(0, 2)[None, None, :], present, 0.0)
        likelihoods += tl.load(piece_likelihoods + piece, present, 0.0)
    sum_z, sum_zz = tl.split(tl.sum(sums, 0).reshape(COLUMNS, 32, 2))
    mass, shared_mass = tl.split(tl.sum(both_masses, 0).reshape(COLUMNS, 1, 2))

    mean = centred(means + tl.minimum(k, K - 1) * D, origin, factors, first_d, D, 32)
    mean = tl.where(tl.load(margins + k) > 0, 0.0, mean)  # as in `about_mean`
    live, factor = (k < K) & (d < D), tl.load(factors + d, d < D, 1.0)
    variance = tl.load(variances + k * D + d, live, 1.0) * factor * factor
    first = sum_z - mean * shared_mass
    target = deviations + (segment * 2 * K + k) * D + d
    _put(target, first / tl.sqrt(variance), live, add)
    _put(target + K * D, (sum_zz - mean * (sum_z + first)) / variance - mass, live, add)
    if first_d == 0:
        _put(masses + segment * K + k, mass, k < K, add)
        if tile == 0:
            _put(log_likelihoods + segment, tl.sum(likelihoods) * LOG_2, None, add)
