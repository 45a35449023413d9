"""What the mixture moments need of each row: its support, log-density and features.

Expanded squares cancel where a component is narrow for its distance from the origin, such as the one that
takes the descriptors of flat areas, or where a row is far from all. Such a component or row is strained, and
so is any row of which such a component may take a part. A strained row that belongs wholly to one component
has that as its owner, and its features are measured from it. The others are EXACT: see `exact_rows.py`.
"""

import triton
import triton.language as tl

from gpuenc.kernels import layout
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.mixture_table import LOG2_E, too_much
from gpuenc.kernels.triton_bodies.product import (
    LOWEST,
    extent,
    hold,
    products,
    store_features,
    store_parts,
    unit_for,
)
from gpuenc.kernels.triton_bodies.tiling import rows_at

MIN_POSTERIOR = tl.constexpr(layout.MIN_POSTERIOR)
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
    margins: tl.tensor,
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

    top, claim = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), LOWEST, tl.float32)
    odds, owner = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, columns, COLUMNS):
        k = first + tl.arange(0, COLUMNS)
        scores = products(rows, held, unit, origin, factors, parts, units, k, D, F, True, False)
        scores += tl.load(constants + k)[None, :]
        if marks is not None:
            scores = tl.where(supported(marks, place, live, first, columns, COLUMNS), scores, LOWEST)
        if kept_scores is not None:
            tl.store(kept_scores + place[:, None] * columns + k[None, :], scores, live[:, None])
        claim = tl.maximum(claim, tl.max(scores + tl.load(margins + k)[None, :], 1))
        new_top = tl.maximum(top, tl.max(scores, 1))
        owner = tl.where(new_top > top, tl.max(tl.where(scores == new_top[:, None], k[None, :], 0), 1), owner)
        odds = odds * tl.exp2(top - new_top) + tl.sum(tl.exp2(scores - new_top[:, None]), 1)
        top = new_top
    log_density, peak = top + tl.log2(odds), tl.load(peaks + owner)
    strain = peak - tl.load(constants + owner) + tl.abs(peak - top)
    strained, margin = live & (too_much(strain, D) | (claim > top)), tl.load(margins + owner)
    alone = (odds < 1 + MIN_POSTERIOR) & (claim <= top + tl.maximum(margin, 0.0) + 1)
    owned = strained & alone & (strain < HOPELESS_STRAIN)
    if tl.max(owned.to(tl.int32)) > 0:
        tl.debug_barrier()  # other threads wrote the features that are replaced
        distance = _write_owned(
            targets, rows, owned, owner, unit, means, variances, origin, factors, margins, D, F
        )
        log_density = tl.where(owned, peak - distance * (0.5 * LOG2_E), log_density)
    tl.store(log_densities + place, log_density)
    tl.store(row_units + place, unit)
    tl.store(owners + place, tl.where(owned, owner, tl.where(strained, EXACT, PLAIN)))


@triton.jit
def about_mean(
    residual: tl.tensor,
    mean: tl.tensor,
    margin: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """z − μ and z² − μ². A strained component has no PLAIN rows to agree with, so it gets (z − μ)²."""
    offset = tl.where(margin > 0, 0.0, mean - tl.load(origin + d, d < D, 0.0))
    factor = tl.load(factors + d, d < D, 0.0)
    return residual * factor, residual * factor * ((residual + 2 * offset) * factor)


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
    margins: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Write the features of the owned rows, and return their squared distances from their owners."""
    margin = tl.load(margins + owner)[:, None]
    distances = tl.zeros((rows.shape[0], 16), tl.float32)
    for first in tl.range(0, D, 16, loop_unroll_factor=min(F // 32, 5)):
        d = first + tl.arange(0, 16)[None, :]
        at, wanted = owner[:, None] * D + d, owned[:, None] & (d < D)
        pivot = tl.load(means + at, wanted, 0.0)
        residual = tl.load(rows + d, wanted, 0.0) - pivot
        distances += residual * residual / tl.load(variances + at, wanted, 1.0)
        pairs = tl.interleave(*about_mean(residual, pivot, margin, origin, factors, d, D)) * (
            1 / unit[:, None]
        )
        store_parts(targets + 2 * first + tl.arange(0, 32)[None, :], pairs, owned[:, None], F)
    return tl.sum(distances, 1)
