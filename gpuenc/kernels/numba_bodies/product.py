"""The matrix product for a block of rows that stays in cache.

A BLAS would repack the matrix for every block, bring a second thread pool, and has no int16 product.
"""

import numpy as np

from gpuenc.kernels.numba_bodies.runtime import Constant, aligned, helper, padded
from gpuenc.kernels.numba_bodies.simd import (
    LANES,
    STEP,
    item,
    lanes_in,
    load,
    load_part,
    multiply_add,
    prefetch,
    store,
    store_part,
    total,
    zeros,
)

TILE = 6  # rows that share each load of the matrix
BLOCK = 8 * TILE
WIDTH = 2 * LANES  # columns in a panel, or twice those of float64
AHEAD = 8  # rows to prefetch, where the rows of a segment are scattered


def pack(columns: np.ndarray) -> np.ndarray:
    """Lay (M, depth) columns out as (panels, depth, width), the order in which `multiply` reads them."""
    width = WIDTH * 4 // columns.itemsize
    panels = padded(columns.T, width).reshape(columns.shape[1], -1, width)
    return aligned(panels.transpose(1, 0, 2))


@helper
def copy_row(source: np.ndarray, row: int, target: np.ndarray, target_row: int, width: int) -> None:
    """Copy the first `width` values of a row between matrices, either of which may lack padding."""
    copy_values(source, row * source.shape[1], target, target_row * target.shape[1], width)


@helper
def copy_values(source: np.ndarray, start: int, target: np.ndarray, target_start: int, width: int) -> None:
    """Copy `width` values from one flat place on to another."""
    for d in range(0, width, STEP):
        store_part(target, target_start + d, load_part(source, start + d, width - d), width - d)


@helper
def add_row(source: np.ndarray, start: int, target: np.ndarray, target_start: int, width: int) -> None:
    """Add `width` values from one flat place on to those from another."""
    for d in range(0, width, STEP):
        sums = load_part(target, target_start + d, width - d) + load_part(source, start + d, width - d)
        store_part(target, target_start + d, sums, width - d)


@helper
def same_rows(x: np.ndarray, row: int, other: int) -> bool:
    d = 0
    while d < x.shape[1] and x[row, d] == x[other, d]:
        d += 1
    return d == x.shape[1]


@helper
def copy_distinct(x: np.ndarray, start: int, stop: int, block: np.ndarray, firsts: np.ndarray) -> int:
    """Fill a block with one row of each run of equal rows, such as flat areas give, and count them.

    Run i is the rows from `firsts[i]` up to `firsts[i + 1]`.
    """
    place, count = start, 0
    while place < stop and count < len(block):
        if count == 0 or not same_rows(x, place, place - 1):
            copy_row(x, place, block, count, x.shape[1])
            firsts[count] = place
            count += 1
        place += 1
    firsts[count] = place
    return count


@helper
def prefetch_row(matrix: np.ndarray, row: int) -> None:
    for d in range(0, matrix.shape[1], STEP):
        prefetch(matrix, row * matrix.shape[1] + d)


@helper
def dot(left: np.ndarray, a: int, right: np.ndarray, b: int) -> float:
    """The product of two rows, of matrices that are padded to one width."""
    width, sums = left.shape[1], zeros(left, STEP)
    for d in range(0, width, STEP):
        sums += load(left, a * width + d, STEP) * load(right, b * width + d, STEP)
    return total(sums)


@helper
def multiply(block: np.ndarray, count: int, panels: np.ndarray, columns: int, out: np.ndarray) -> None:
    """Multiply the first `count` rows of `block`, rounded up to a TILE, by so many packed columns or more."""
    for panel in range(-(-columns // lanes_in(panels, 2))):
        if columns - panel * lanes_in(panels, 2) > lanes_in(panels, 1):
            multiply_panel(block, count, panels, panel, lanes_in(panels, 2), out)
        else:
            multiply_panel(block, count, panels, panel, lanes_in(panels, 1), out)


@helper
def multiply_panel(
    block: np.ndarray, count: int, panels: np.ndarray, panel: int, lanes: Constant, out: np.ndarray
) -> None:
    """The same for the first `lanes` columns of one panel."""
    depth, width, stride, out_stride = panels.shape[1], lanes_in(panels, 2), block.shape[1], out.shape[1]
    for row in range(0, count, TILE):
        s0 = s1 = s2 = s3 = s4 = s5 = zeros(out, lanes)
        for d in range(depth):
            columns, at = load(panels, (panel * depth + d) * width, lanes), row * stride + d
            s0 = multiply_add(columns, item(block, at), s0)
            s1 = multiply_add(columns, item(block, at + stride), s1)
            s2 = multiply_add(columns, item(block, at + 2 * stride), s2)
            s3 = multiply_add(columns, item(block, at + 3 * stride), s3)
            s4 = multiply_add(columns, item(block, at + 4 * stride), s4)
            s5 = multiply_add(columns, item(block, at + 5 * stride), s5)
        at = row * out_stride + panel * width
        store(out, at, s0)
        store(out, at + out_stride, s1)
        store(out, at + 2 * out_stride, s2)
        store(out, at + 3 * out_stride, s3)
        store(out, at + 4 * out_stride, s4)
        store(out, at + 5 * out_stride, s5)
