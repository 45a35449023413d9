"""What the mixture moments need of each row: its support, log-density and features.

Expanded squares cancel where a component is narrow for its distance from the origin, such as the one that
takes the descriptors of flat areas, or where a row is far from all. Such a row is strained. If it belongs
wholly to one component, that is its owner, and its features are (z − μ, z² − μ²) instead of (z, z²).
Otherwise it is left to `add_exactly`, which works from plain differences.
"""

import triton
import triton.language as tl

from gpuenc.kernels import layout
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.mixture_table import LOG2_E
from gpuenc.kernels.triton_bodies.product import (
    LOWEST,
    extent,
    hold,
    products,
    store_features,
    store_parts,
    unit_for,
)
from gpuenc.kernels.triton_bodies.tiling import locate_piece, rows_at

MIN_POSTERIOR = tl.constexpr(layout.MIN_POSTERIOR)
# A row's strain is the size of the terms that cancel in its best score.
MAX_STRAIN, MAX_STRAIN_PER_VALUE = tl.constexpr(8192), tl.constexpr(16)
HOPELESS_STRAIN = tl.constexpr(2.0**22)  # beyond which even the best component is in doubt
PLAIN, EXACT = tl.constexpr(-1), tl.constexpr(2**30)  # the owners of rows that have none


@kernel("start", "size")
def mark(
    support: tl.tensor,
    order: tl.tensor,
    marks: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    k: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Turn each row's support into one bit for every component."""
    place, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, SLOTS)[None, :]
    rows = rows_at(order, start + place, place < size)[:, None]
    components = tl.load(support + rows * k + slot, (place < size)[:, None] & (slot < k), -1).to(tl.int32)
    for word in range(columns // 32):
        bits = tl.sum(tl.where(components >> 5 == word, 1 << (components & 31), 0), 1)
        tl.store(marks + place * (columns // 32) + word, bits, place < size)


@triton.jit
def supported(
    marks: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """(rows, COLUMNS) whether each component from `first` on is in each row's support."""
    pointers = marks + place[:, None] * (columns // 32) + first // 32 + tl.arange(0, COLUMNS // 32)[None, :]
    bits = tl.load(pointers, live[:, None], 0)[:, :, None] >> tl.arange(0, 32)[None, None, :]
    return (bits & 1).reshape(place.shape[0], COLUMNS) != 0


@kernel("start", "size")
def normalize(
    x: tl.tensor,
    order: tl.tensor,
    marks: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    peaks: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    features: tl.tensor,
    kept_scores: tl.tensor,
    log_densities: tl.tensor,
    row_units: tl.tensor,
    owners: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    K: tl.tensor,
    columns: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The places past `size` are spare: they get finite values, so that they can be read without masks."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, targets = place < size, features + place[:, None] * (2 * F)
    rows = x + rows_at(order, start + tl.minimum(place, size - 1), live)[:, None] * D
    largest, _ = extent(rows, origin, factors, D)
    unit = unit_for(tl.maximum(largest * largest, K + 4.0))  # μ² is at most K
    held = hold(rows, unit, origin, factors, D, F, True)
    store_features(targets, rows, held, unit, origin, factors, D, F)

    top = tl.full((ROWS,), LOWEST, tl.float32)
    odds, owner = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, columns, COLUMNS):
        k = first + tl.arange(0, COLUMNS)
        scores = products(rows, held, unit, origin, factors, parts, units, k, D, F, True, False)
        scores += tl.load(constants + k)[None, :]
        if marks is not None:
            scores = tl.where(supported(marks, place, live, first, columns, COLUMNS), scores, LOWEST)
        if kept_scores is not None:
            tl.store(kept_scores + place[:, None] * columns + k[None, :], scores, live[:, None])
        new_top = tl.maximum(top, tl.max(scores, 1))
        owner = tl.where(new_top > top, tl.max(tl.where(scores == new_top[:, None], k[None, :], 0), 1), owner)
        odds = odds * tl.exp2(top - new_top) + tl.sum(tl.exp2(scores - new_top[:, None]), 1)
        top = new_top
    log_density, peak = top + tl.log2(odds), tl.load(peaks + owner)
    strain = peak - tl.load(constants + owner) + tl.abs(peak - top)
    strained = live & (strain > min(MAX_STRAIN, MAX_STRAIN_PER_VALUE * D))
    hopeless = (strain > HOPELESS_STRAIN) | _any_remote(peaks, constants, K)
    owned = strained & (odds < 1 + MIN_POSTERIOR) & ~hopeless
    if tl.max(owned.to(tl.int32)) > 0:
        tl.debug_barrier()  # other threads wrote the features that are replaced
        distance = _write_owned(targets, rows, owned, owner, unit, means, variances, origin, factors, D, F)
        log_density = tl.where(owned, peak - distance * (0.5 * LOG2_E), log_density)
    tl.store(log_densities + place, log_density)
    tl.store(row_units + place, unit)
    tl.store(owners + place, tl.where(owned, owner, tl.where(strained | hopeless, EXACT, PLAIN)))


@triton.jit
def is_remote(peaks: tl.tensor, constants: tl.tensor, k: tl.tensor) -> tl.tensor:
    """One such component makes every row EXACT. So it can keep its own sums about its mean: (z − μ)²."""
    return tl.load(peaks + k) - tl.load(constants + k) > HOPELESS_STRAIN


@triton.jit
def _any_remote(peaks: tl.tensor, constants: tl.tensor, K: tl.tensor) -> tl.tensor:
    found = tl.zeros((256,), tl.int32)
    for first in range(0, K, 256):
        found |= is_remote(peaks, constants, tl.minimum(first + tl.arange(0, 256), K - 1))
    return tl.max(found) > 0


@triton.jit
def _about(
    residual: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """`weight` times the interleaved z − μ and z² − μ², from x − mean and mean − origin."""
    factor = tl.load(factors + d, d < D, 0.0)
    scaled = residual * factor * weight
    return tl.interleave(scaled, scaled * (residual + 2 * offset) * factor)


@triton.jit
def _write_owned(
    targets: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    owner: tl.tensor,
    unit: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Write the features of the owned rows, and return their squared distances from their owners."""
    distances = tl.zeros((rows.shape[0], 16), tl.float32)
    for first in tl.range(0, D, 16, loop_unroll_factor=min(F // 32, 5)):
        d = first + tl.arange(0, 16)[None, :]
        at, wanted = owner[:, None] * D + d, owned[:, None] & (d < D)
        pivot = tl.load(means + at, wanted, 0.0)
        residual = tl.load(rows + d, wanted, 0.0) - pivot
        distances += residual * residual / tl.load(variances + at, wanted, 1.0)
        pairs = _about(residual, pivot - tl.load(origin + d, d < D, 0.0), factors, 1 / unit[:, None], d, D)
        store_parts(targets + 2 * first + tl.arange(0, 32)[None, :], pairs, owned[:, None], F)
    return tl.sum(distances, 1)


@triton.jit
def _exact_scores(
    row: tl.tensor,
    marks: tl.tensor,
    place: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    peaks: tl.tensor,
    first: tl.tensor,
    K: tl.tensor,
    columns: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """One row's scores for the 32 components from `first` on."""
    k = first + tl.arange(0, 32)
    distances = tl.zeros((32, 32), tl.float32)
    for first_d in range(0, D, 32):
        d = first_d + tl.arange(0, 32)[None, :]
        at = tl.minimum(k, K - 1)[:, None] * D + d
        residual = tl.load(row + d, d < D, 0.0) - tl.load(means + at, d < D, 0.0)
        distances += residual * residual / tl.load(variances + at, d < D, 1.0)
    scores = tl.load(peaks + k) - tl.sum(distances.to(tl.float64), 1) * (0.5 * LOG2_E)
    if marks is not None:
        places = place + tl.arange(0, 1)
        scores = tl.where(
            supported(marks, places, places >= 0, first, columns, 32).reshape(32), scores, LOWEST
        )
    return tl.maximum(scores, LOWEST)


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
    constants: tl.tensor,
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
) -> None:
    """Add a piece's EXACT rows to its sums, one by one, and total the log-densities of all its rows."""
    piece, rank = tl.program_id(0).to(tl.int64), tl.arange(0, PIECE)
    _, first_place, length = locate_piece(offsets, count, piece, PIECE)
    exact = tl.load(owners + first_place + rank, rank < length, PLAIN) == EXACT
    densities = tl.load(log_densities + first_place + rank, rank < length, 0.0)
    likelihood, waiting = tl.sum(tl.where(exact, 0.0, densities)), tl.where(exact, rank, PIECE)
    while tl.min(waiting) < PIECE:
        place = first_place + tl.min(waiting)
        waiting = tl.where(first_place + rank == place, PIECE, waiting)
        row = x + rows_at(order, start + place, place >= 0) * D
        top, odds = tl.full((), LOWEST, tl.float64), 0.0
        for first in range(0, K, 32):
            scores = _exact_scores(row, marks, place, means, variances, peaks, first, K, columns, D)
            new_top = tl.maximum(top, tl.max(scores))
            odds *= tl.exp2((top - new_top).to(tl.float32))
            odds, top = odds + tl.sum(tl.exp2((scores - new_top).to(tl.float32))), new_top
        likelihood += top.to(tl.float32) + tl.log2(odds)
        for first in range(0, K, 32):
            scores = _exact_scores(row, marks, place, means, variances, peaks, first, K, columns, D)
            k, q = first + tl.arange(0, 32)[:, None], tl.exp2((scores - top).to(tl.float32))[:, None] / odds
            taken, slot = (q >= MIN_POSTERIOR) & (scores > LOWEST)[:, None], piece * columns + k
            _add(piece_masses + slot * 2, q, taken)
            for first_d in range(0, D, 32):
                d, f = first_d + tl.arange(0, 32)[None, :], 2 * first_d + tl.arange(0, 64)[None, :]
                pivot = tl.load(means + k * D + d, taken & (d < D), 0.0)
                residual = tl.load(row + d, d < D, 0.0) - pivot
                offset = tl.where(
                    is_remote(peaks, constants, k), 0.0, pivot - tl.load(origin + d, d < D, 0.0)
                )
                pairs = _about(residual, offset, factors, q, d, D)
                _add(piece_sums + slot * F + f, pairs, taken & (f < 2 * D))
    tl.store(piece_likelihoods + piece, likelihood)


@triton.jit
def _add(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Several threads may read what one of them writes."""
    sums = tl.load(pointers, mask, 0.0) + values
    tl.debug_barrier()
    tl.store(pointers, sums, mask)
    tl.debug_barrier()
