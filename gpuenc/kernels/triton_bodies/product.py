"""Products with float32's accuracy on float16 tensor cores.

A value is the sum of a high and a low float16 part, which keeps 22 bits, and a product takes three
multiplications. Every row is first divided by its own power of two, its unit, to fit float16's range.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.tiling import Tiling, power_of_two, round_up, shared_memory

DEPTH = tl.constexpr(32)  # features in one step of a product
LOWEST = tl.constexpr(-1e30)  # the score of padding; −inf would turn differences into NaN


class Table(NamedTuple):
    """The columns of `features @ coefficients.T + constants`, padded to whole tiles."""

    parts: Tensor  # (columns, 2, features) float16: high, then low
    units: Tensor
    constants: Tensor

    @classmethod
    def empty(cls, columns: int, features: int, device: torch.device) -> "Table":
        parts = torch.empty(columns, 2, features, dtype=torch.float16, device=device)
        return cls(parts, torch.empty(columns, device=device), torch.empty(columns, device=device))

    @classmethod
    def of(cls, matrix: Tensor, origin: Tensor | None, tile: int) -> "Table":
        """The rows of `matrix − origin` as columns, with minus half their squared lengths as constants."""
        count, D = matrix.shape
        table = cls.empty(round_up(count, tile), round_up(D, DEPTH.value), matrix.device)
        _tabulate[(len(table.units),)](matrix, origin, *table, count, D, table.parts.shape[2], num_warps=1)
        return table


def tiling_for(columns: int, device: torch.device) -> Tiling:
    roomy = shared_memory(device) > 200_000
    return Tiling(64, power_of_two(columns, 32, 256 if roomy else 128), 4, 3)


@triton.jit
def unit_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that brings `largest` just under 2¹⁵."""
    exponent = tl.maximum(largest, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True) * (1 / 16384)


@triton.jit
def split(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def store_parts(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> None:
    high, low = split(values)
    tl.store(pointers, high, mask)
    tl.store(pointers + F, low, mask)


@triton.jit
def dot(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, sums: tl.tensor
) -> tl.tensor:
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high, sums)))


@triton.jit
def centred(
    rows: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """WIDTH values of (row − origin) * factors from `first` on, where `rows` is a column of pointers."""
    d = first + tl.arange(0, WIDTH)[None, :]
    values = tl.load(rows + d, d < D, 0.0)
    if origin is not None:
        values -= tl.load(origin + d, d < D, 0.0)
    if factors is not None:
        values *= tl.load(factors + d, d < D, 0.0)
    return values


@triton.jit
def extent(
    rows: tl.tensor, origin: tl.tensor, factors: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest magnitude and the squared length of each centred row."""
    largest = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    squares = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    for first in tl.range(0, D, DEPTH, loop_unroll_factor=4):
        values = centred(rows, origin, factors, first, D, DEPTH)
        largest, squares = tl.maximum(largest, tl.abs(values)), squares + values * values
    return tl.max(largest, 1), tl.sum(squares, 1)


@triton.jit
def products(
    rows: tl.tensor,
    row_units: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    columns: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    SQUARES: tl.constexpr,
) -> tl.tensor:
    """A tile of features times a table's columns. With SQUARES, each value is followed by its square."""
    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    WIDTH: tl.constexpr = DEPTH // 2 if SQUARES else DEPTH
    table = parts + columns[None, :].to(tl.int64) * (2 * F) + tl.arange(0, DEPTH)[:, None]
    inverse_units = (1 / row_units)[:, None]
    for step in range(tl.cdiv(D, WIDTH)):
        values = centred(rows, origin, factors, step * WIDTH, D, WIDTH)
        features = values * inverse_units
        if SQUARES:
            features = tl.interleave(features, features * values)
        high, low = split(features)
        sums = dot(high, low, tl.load(table + step * DEPTH), tl.load(table + step * DEPTH + F), sums)
    return sums * row_units[:, None] * tl.load(units + columns)[None, :]


@triton.jit
def _tabulate(
    matrix: tl.tensor,
    origin: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    row = matrix + tl.minimum(column, count - 1)[:, None] * D
    largest, square = extent(row, origin, None, D)
    unit = unit_for(largest)
    tl.store(units + column, tl.where(column < count, unit, 0.0))
    tl.store(constants + column, tl.where(column < count, -0.5 * square, LOWEST))
    for first in range(0, F, DEPTH):
        pointers = parts + column[:, None] * (2 * F) + first + tl.arange(0, DEPTH)[None, :]
        store_parts(pointers, centred(row, origin, None, first, D, DEPTH) / unit[:, None], None, F)
