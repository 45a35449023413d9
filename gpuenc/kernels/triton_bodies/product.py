"""Products with float32's accuracy on float16 tensor cores.

A value is the sum of a high and a low float16 part, which keeps 22 bits, and a product takes three
multiplications. Every row is first divided by its own power of two, its unit, to fit float16's range.
"""

# mypy: disable-error-code="assignment"
# (A tuple grows while the kernel compiles, which mypy takes for a change of type.)

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.tiling import Tiling, power_of_two, round_up, shared_memory

DEPTH = tl.constexpr(32)  # features in one step of a product
MAX_HELD = tl.constexpr(160)  # features of a row that stay on the chip from one tile to the next
LOWEST = tl.constexpr(-1e30)  # the score of padding; −inf would turn differences into NaN


class Table(NamedTuple):
    """The columns of `features @ coefficients.T + constants`, padded to whole tiles."""

    parts: Tensor  # (columns, 2, features) float16: high, then low
    units: Tensor
    constants: Tensor

    @classmethod
    def empty(cls, columns: int, features: int, device: torch.device) -> "Table":
        parts = torch.empty(columns, 2, features, dtype=torch.float16, device=device)
        return cls(parts, *(parts.new_empty(columns, dtype=torch.float32) for _ in range(2)))

    @classmethod
    def of(cls, matrix: Tensor, origin: Tensor | None, tile: int) -> "Table":
        """The rows of `matrix − origin` as columns, with minus half their squared lengths as constants."""
        count, D = matrix.shape
        table = cls.empty(round_up(count, tile), round_up(D, DEPTH.value), matrix.device)
        _tabulate[(len(table.units),)](matrix, origin, *table, count, D, table.parts.shape[2], num_warps=1)
        return table


def tiling_for(columns: int, features: int | None, device: torch.device) -> Tiling:
    """`features` is the number that the kernel offers to `hold`, if it holds any."""
    roomy = shared_memory(device) > 200_000
    if features is None or features > MAX_HELD.value:
        return Tiling(64, power_of_two(columns, 32, 128), 4, 3)
    return Tiling(128, power_of_two(columns, 32, 64), 8, 2) if roomy else Tiling(64, 32, 4, 2)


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
def _features(
    rows: tl.tensor,
    row_units: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    D: tl.constexpr,
    SQUARES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The parts of COUNT features from `first` on. With SQUARES, each value is followed by its square."""
    values = centred(rows, origin, factors, first // (1 + SQUARES), D, COUNT // (1 + SQUARES))
    features = values * (1 / row_units)[:, None]
    if SQUARES:
        features = tl.interleave(features, features * values)
    return split(features)


@triton.jit
def hold(
    rows: tl.tensor,
    row_units: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    SQUARES: tl.constexpr,
) -> tl.tuple:
    """The features in runs of 128, 64 or 32, if there is room: `products` would make them for each tile."""
    held = ()
    for run in tl.static_range(3):
        if F <= MAX_HELD and F & (128 >> run):
            first = F // (256 >> run) * (256 >> run)
            high, low = _features(rows, row_units, origin, factors, first, 128 >> run, D, SQUARES)
            held += ((first, high, low),)
    return held


@triton.jit
def store_features(
    targets: tl.tensor,
    rows: tl.tensor,
    held: tl.tuple,
    row_units: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Write the values and their squares in parts, where `targets` is a column of pointers."""
    if len(held) > 0:
        for run in tl.static_range(len(held)):
            _store_run(targets, *held[run], F)
    else:
        for first in range(0, F, DEPTH):
            high, low = _features(rows, row_units, origin, factors, first, DEPTH, D, True)
            _store_run(targets, first, high, low, F)


@triton.jit
def _store_run(
    targets: tl.tensor, first: tl.tensor, high: tl.tensor, low: tl.tensor, F: tl.constexpr
) -> None:
    pointers = targets + first + tl.arange(0, high.shape[1])[None, :]
    tl.store(pointers, high)
    tl.store(pointers + F, low)


@triton.jit
def _add_run(
    table: tl.tensor,
    first: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    sums: tl.tensor,
    F: tl.constexpr,
    ROUGH: tl.constexpr,
) -> tl.tensor:
    pointers = table + first + tl.arange(0, high.shape[1])[:, None]
    if ROUGH:
        sums = tl.dot(high, tl.load(pointers), sums)
    else:
        sums = dot(high, low, tl.load(pointers), tl.load(pointers + F), sums)
    return sums


@triton.jit
def products(
    rows: tl.tensor,
    held: tl.tuple,
    row_units: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    columns: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    SQUARES: tl.constexpr,
    ROUGH: tl.constexpr,
) -> tl.tensor:
    """A tile of features times a table's columns. A ROUGH one leaves out the low parts."""
    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    table = parts + columns[None, :].to(tl.int64) * (2 * F)
    if len(held) > 0:
        for run in tl.static_range(len(held)):
            sums = _add_run(table, *held[run], sums, F, ROUGH)
    else:
        for first in range(0, 2 * D if SQUARES else D, DEPTH):
            high, low = _features(rows, row_units, origin, factors, first, DEPTH, D, SQUARES)
            # Tensor cores round towards zero, so a long sum within them would drift. Triton would put
            # a plain addition back within them.
            sums = tl.fma(_add_run(table, first, high, low, tl.zeros_like(sums), F, ROUGH), 1.0, sums)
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
    tl.store(constants + column, tl.where(column < count, -0.5 * square, -float("inf")))
    for first in range(0, F, DEPTH):
        pointers = parts + column[:, None] * (2 * F) + first + tl.arange(0, DEPTH)[None, :]
        store_parts(pointers, centred(row, origin, None, first, D, DEPTH) / unit[:, None], None, F)
