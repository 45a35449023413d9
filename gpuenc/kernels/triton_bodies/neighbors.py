"""Nearest centres by a running selection over tiles of distances, which never leave the chip.

A distance and its column share one unsigned key. Subtraction wraps around, so the least key above a floor
is one instruction for each key. The distances are expanded squares: the rare row whose choice their
rounding could change is done again from plain differences.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.torch_bodies import neighbors
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.product import (
    Table,
    centred,
    extent,
    hold,
    products,
    tiling_for,
    unit_for,
)
from gpuenc.kernels.triton_bodies.tiling import ceil_div, power_of_two

MAX_NEIGHBORS = 63  # each costs a pass over every tile
ROUNDING = tl.constexpr(2e-6)  # of a difference of two products, relative to the squares within them
TIE = tl.constexpr(1e-5)  # squared distances that are relatively closer may go either way
PLACES = tl.constexpr(512)  # a key's low bits, which hold a column of the tile or a slot of the best so far
LEVELS = tl.constexpr(2**23)  # its high bits: the mantissa of 1 + distance / reach
SETTLED_TOGETHER = 32


def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    if k > MAX_NEIGHBORS:
        return neighbors.nearest(x, centers, k)
    (N, D), K = x.shape, len(centers)
    tiling, origin = tiling_for(K, D, x.device), centers.mean(dim=0)
    table = Table.of(centers, origin, tiling.columns)
    indices = torch.empty(N, k, dtype=torch.int64, device=x.device)
    doubtful = torch.empty(N, dtype=torch.int8, device=x.device)
    sizes = N, K, k, D, power_of_two(k + 1, 2, 64)
    _select[(ceil_div(N, tiling.rows),)](
        x, origin, *table, indices, doubtful, *sizes, table.parts.shape[2], **tiling.options
    )
    _settle[(ceil_div(N, SETTLED_TOGETHER),)](
        x, centers, indices, doubtful, *sizes, SETTLED_TOGETHER, 256, num_warps=8
    )
    return indices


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
    doubtful: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = x + tl.minimum(row, N - 1)[:, None] * D
    largest, square = extent(rows, origin, None, D)
    reach = tl.sqrt(square) + 1.5 * _typical_length(constants, K)
    reach = tl.maximum(reach * reach, 1e-30)
    unit, slope = unit_for(largest), (-2 / reach)[:, None]
    held, start = hold(rows, unit, origin, None, D, F, False), (1 + square / reach)[:, None]

    best, chosen = tl.full((ROWS, SLOTS), 2**32 - 1, tl.uint32), tl.zeros((ROWS, SLOTS), tl.int32)
    for first in range(0, K, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        scores = products(rows, held, unit, origin, None, parts, units, columns, D, F, False)
        shares = (scores + tl.load(constants + columns)[None, :]) * slope + start
        levels = tl.minimum(tl.maximum(shares, 1.0), 2 - 2 / LEVELS).to(tl.uint32, bitcast=True)
        best, chosen = _merge(best, chosen, levels * PLACES, first, k + 1)

    slot, levels = tl.arange(0, SLOTS)[None, :], (best // PLACES).to(tl.float32)
    tl.store(indices + row[:, None] * k + slot, chosen, (row < N)[:, None] & (slot < k))
    last, next_ = tl.sum(tl.where(slot == k - 1, levels, 0.0), 1), tl.sum(tl.where(slot == k, levels, 0.0), 1)
    own = square / reach * LEVELS
    error = (2 * own + tl.abs(own - last)) * ROUNDING * (1 + D / 256) + 3
    unsure = (error > last * TIE) & (next_ - last < error)
    tl.store(doubtful + row, unsure | (last >= LEVELS - 2), row < N)


@kernel("N")
def _settle(
    x: tl.tensor,
    centers: tl.tensor,
    indices: tl.tensor,
    doubtful: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, rank = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)
    waiting = tl.where(tl.load(doubtful + start + rank, start + rank < N, 0) != 0, rank, ROWS)
    while tl.min(waiting) < ROWS:
        row = start + tl.min(waiting)
        waiting = tl.where(start + rank == row, ROWS, waiting)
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
