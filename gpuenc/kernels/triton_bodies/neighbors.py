"""Nearest centres by a running selection over tiles of distances, which never leave the chip.

A distance and its column share one unsigned key. Subtraction wraps around, so the least key above a floor
is one instruction for each key. The distances are expanded squares: the rare row whose choice their
rounding could change is done again from plain differences. A large search for one centre starts with a
rough pass, of a third of the products. Each pass lists the rows that it leaves in doubt for the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.torch_bodies import neighbors
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.product import (
    MAX_HELD,
    Table,
    centred,
    extent,
    hold,
    products,
    tiling_for,
    unit_for,
)
from gpuenc.kernels.triton_bodies.tiling import Tiling, ceil_div, power_of_two, rows_at

MAX_NEIGHBORS = 63  # each costs a pass over every tile
ROUNDING = tl.constexpr(2e-6)  # of a difference of two products, relative to the squares within them
TIE = tl.constexpr(1e-5)  # squared distances that are relatively closer may go either way
PLACES = tl.constexpr(512)  # a key's low bits, which hold a column of the tile or a slot of the best so far
LEVELS = tl.constexpr(2**23)  # its high bits: the mantissa of 1 + distance / reach
MIN_ROUGH_PAIRS = 2**26  # of rows and centres; fewer do not repay another launch
PROGRAMS = 1024  # share a list, whose length the host does not know


def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    if k > MAX_NEIGHBORS:
        return neighbors.nearest(x, centers, k)
    (N, D), K = x.shape, len(centers)
    rough = k == 1 and MAX_HELD.value >= D and N * K >= MIN_ROUGH_PAIRS
    tilings = [rough_tiling(K, x.device)] * rough + [tiling_for(K, D, x.device)]
    origin = centers.mean(dim=0)
    table = Table.of(centers, origin, max(tiling.columns for tiling in tilings))
    indices = x.new_empty(N, k, dtype=torch.int64)
    lengths, sizes = indices.new_zeros(2), (N, K, k, D, power_of_two(k + 1, 2, 64))
    listed = None
    for turn, tiling in enumerate(tilings):
        doubtful, tiles = indices.new_empty(N), ceil_div(N, tiling.rows)
        _select[(min(tiles, PROGRAMS) if turn else tiles,)](
            *(x, origin, *table, indices, listed, doubtful, lengths),
            *(*sizes, table.parts.shape[2], turn, turn < rough),
            **tiling.options,
        )
        listed = doubtful
    _settle[(min(N, PROGRAMS),)](x, centers, indices, listed, lengths, *sizes[1:], turn, 256, num_warps=8)
    return indices


def rough_tiling(K: int, device: torch.device) -> Tiling:
    return Tiling(128, power_of_two(K, 32, 64), 8, 2, 128)


@triton.jit
def _least(earlier: tl.tensor, keys: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """`earlier`, with the `count` least of it and `keys` in its first slots, in order."""
    best, slot = earlier, tl.arange(0, earlier.shape[1])[None, :]
    floor = tl.zeros((earlier.shape[0], 1), earlier.dtype)
    for rank in range(count):  # unrolled, it can take the compiler minutes
        floor += tl.minimum(tl.min(keys - floor, 1), tl.min(earlier - floor, 1))[:, None]
        best = tl.where(slot == rank, floor, best)
        floor += 1
    return best


@triton.jit
def _merge(
    best: tl.tensor, chosen: tl.tensor, keys: tl.tensor, first: tl.tensor, count: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The `count` least of the best keys so far and a tile's, in order, with their centres."""
    earlier = best // PLACES * PLACES + tl.arange(0, best.shape[1])[None, :].to(best.dtype)
    keys += (tl.arange(0, keys.shape[1])[None, :] + best.shape[1]).to(best.dtype)
    best = _least(earlier, keys, count)
    place = (best % PLACES).to(tl.int32)
    kept = tl.gather(chosen, tl.minimum(place, best.shape[1] - 1), 1)
    return best, tl.where(place < best.shape[1], kept, first + place - best.shape[1])


@triton.jit
def _typical_length(constants: tl.tensor, K: tl.tensor) -> tl.tensor:
    """The mean length of the first centres, which one far centre does not swamp as it would their squares."""
    k = tl.arange(0, 256)
    return tl.sum(tl.sqrt(-2 * tl.load(constants + k, k < K, 0.0))) / tl.minimum(K, 256)


@kernel("N")
def _select(
    x: tl.tensor,
    origin: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    indices: tl.tensor,
    listed: tl.tensor,
    doubtful: tl.tensor,
    lengths: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    F: tl.constexpr,
    TURN: tl.constexpr,
    ROUGH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    count = N if listed is None else tl.load(lengths + TURN - 1)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS).to(tl.int32), tl.num_programs(0)):
        place = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        live, slot = place < count, tl.arange(0, SLOTS)[None, :]
        row = rows_at(listed, tl.minimum(place, count - 1), live)
        chosen, unsure = _choose(
            x + row[:, None] * D, origin, parts, units, constants, K, k, D, SLOTS, F, ROUGH, COLUMNS
        )
        tl.store(indices + row[:, None] * k + slot, chosen, live[:, None] & (slot < k))
        # The order of a list changes from call to call, but no row's result depends on it.
        unsure &= live
        tl.store(doubtful + tl.atomic_add(lengths + TURN + 0 * row, 1, unsure, "relaxed"), row, unsure)


@triton.jit
def _choose(
    rows: tl.tensor,
    origin: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    F: tl.constexpr,
    ROUGH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The nearest centres of each row, and whether rounding could have changed them."""
    largest, square = extent(rows, origin, None, D)
    reach = tl.sqrt(square) + 1.5 * _typical_length(constants, K)
    reach = tl.maximum(reach * reach, 1e-30)
    unit, slope = unit_for(largest), (-2 / reach)[:, None]
    held, start = hold(rows, unit, origin, None, D, F, False), (1 + square / reach)[:, None]

    best = tl.full((rows.shape[0], SLOTS), 2**32 - 1, tl.uint32)
    chosen = tl.zeros(best.shape, tl.int32)
    for first in range(0, K, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        scores = products(rows, held, unit, origin, None, parts, units, columns, D, F, False, ROUGH)
        shares = (scores + tl.load(constants + columns)[None, :]) * slope + start
        levels = tl.minimum(tl.maximum(shares, 1.0), 2 - 2 / LEVELS).to(tl.uint32, bitcast=True)
        best, chosen = _merge(best, chosen, levels * PLACES, first, k + 1)

    slot, levels = tl.arange(0, SLOTS)[None, :], (best // PLACES).to(tl.float32)
    last, next_ = tl.sum(tl.where(slot == k - 1, levels, 0.0), 1), tl.sum(tl.where(slot == k, levels, 0.0), 1)
    own = square / reach * LEVELS
    error = (2 * own + tl.abs(own - last)) * ROUNDING * (1 + D / 256) + 3
    if ROUGH:
        # Float16 moves a vector by 2⁻¹¹ of its length at most, and both rivals lie within √last of the row.
        error += (1.125 * own + 2 * tl.sqrt(own * last)) / 512
    return chosen, ((error > last * TIE) & (next_ - last < error)) | (last >= LEVELS - 2)


@kernel()
def _settle(
    x: tl.tensor,
    centers: tl.tensor,
    indices: tl.tensor,
    listed: tl.tensor,
    lengths: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    TURN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for place in range(tl.program_id(0), tl.load(lengths + TURN), tl.num_programs(0)):
        row = tl.load(listed + place)
        best = tl.full((1, SLOTS), 2**63 - 1, tl.uint64)  # here a key has room for its centre
        for first in range(0, K, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            others = centers + tl.minimum(columns, K - 1).to(tl.int64)[:, None] * D
            squares = tl.zeros((COLUMNS, 32), tl.float32)
            for d in range(0, D, 32):
                differences = centred(others, x + row * D, None, d, D, 32)
                squares += differences * differences
            bits = tl.where(columns < K, tl.sum(squares, 1), float("inf")).to(tl.uint32, bitcast=True)
            best = _least(best, (bits.to(tl.uint64) << 32 | columns.to(tl.uint64))[None, :], k)
        slot = tl.arange(0, SLOTS)[None, :]
        tl.store(indices + row * k + slot, best.to(tl.uint32), slot < k)
