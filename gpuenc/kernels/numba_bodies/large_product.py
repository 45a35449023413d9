"""The product of two matrices that are too large to pack whole. Equal rows give equal bits.

A BLAS would have to share the cores with torch's spinning threads, and would need a centred copy of the rows.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH, add_row, copy_values, dot, multiply
from gpuenc.kernels.numba_bodies.runtime import blank, even_spans, helper, kernel, run
from gpuenc.kernels.numba_bodies.simd import STEP, lanes_in, load_part, prefetch, store, transpose_tile

AXES, DEPTH = 256, 256  # of the packed piece that stays in the second cache, in float32


class Workspace(NamedTuple):
    held: np.ndarray
    panels: np.ndarray
    block: np.ndarray
    products: np.ndarray
    squares: np.ndarray

    @classmethod
    def blank(cls, D: int, dtype: np.dtype) -> "Workspace":
        width, most = (size * 4 // dtype.itemsize for size in (WIDTH, DEPTH))
        depth = STEP * math.ceil(D / math.ceil(D / most) / STEP)
        shapes = (STEP, depth), (AXES // width, depth, width), (BLOCK, depth + STEP), (BLOCK, AXES + STEP)
        return cls(*(blank(*shape, dtype=dtype) for shape in (*shapes, (AXES,))))


def project_widely(x: np.ndarray, origin: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = (x − origin) @ axes.T`."""
    if len(x) == 1:  # nothing would repay copying the axes
        np.matmul(x - origin, axes.T, out=out)
        return
    M, groups, threads = len(axes), -(-len(axes) // STEP), torch.get_num_threads()
    parts = min(threads, -(-len(x) // (2 * BLOCK)))  # each packs the axes again
    pieces = [(a * STEP, min(b * STEP, M)) for a, b in even_spans(groups, min(threads // parts, groups))]
    run(
        _project_widely,
        product(even_spans(len(x), parts), pieces),
        *(x, origin, axes, out),
        scratch=lambda: (Workspace.blank(x.shape[1], x.dtype),),
    )


@kernel
def _project_widely(
    rows: tuple[int, int],
    outputs: tuple[int, int],
    x: np.ndarray,
    origin: np.ndarray,
    axes: np.ndarray,
    out: np.ndarray,
    space: Workspace,
) -> None:
    for first in range(outputs[0], outputs[1], AXES):
        piece = axes[first : min(first + AXES, outputs[1])]
        multiply_piece(x[rows[0] : rows[1]], origin, piece, out[rows[0] :], first, space)


@helper
def multiply_piece(
    x: np.ndarray, origin: np.ndarray, axes: np.ndarray, out: np.ndarray, column: int, space: Workspace
) -> None:
    """Write `(x − origin) @ axes.T` from a column of `out` on, and the squares of these AXES or fewer."""
    (M, D), depth, block, products = axes.shape, space.panels.shape[1], space.block, space.products
    for left in range(0, D, depth):
        _pack(axes, left, space)
        for top in range(0, len(x), BLOCK):
            count = min(BLOCK, len(x) - top)
            for row in range(count):
                for d in range(left, left + depth, STEP):
                    centred = load_part(x, (top + row) * D + d, D - d) - load_part(origin, d, D - d)
                    store(block, row * block.shape[1] + d - left, centred)
            multiply(block, count, space.panels, M, products)
            for row in range(count):
                source, target = row * products.shape[1], (top + row) * out.shape[1] + column
                if left:
                    add_row(products, source, out, target, M)
                else:
                    copy_values(products, source, out, target, M)


@helper
def _pack(axes: np.ndarray, left: int, space: Workspace) -> None:
    """Lay the axes' values from column `left` on out for `multiply`, and add up their squares."""
    (M, D), held, panels = axes.shape, space.held, space.panels
    depth, side, width = panels.shape[1], lanes_in(panels, 1), lanes_in(panels, 2)
    for first in range(0, M, side):
        for axis in range(first, min(first + side, M)):
            for d in range(left, left + depth, STEP):
                prefetch(axes, (axis + 4) * D + d)
                store(held, (axis - first) * depth + d - left, load_part(axes, axis * D + d, D - d))
            square = dot(held, axis - first, held, axis - first)
            space.squares[axis] = space.squares[axis] + square if left else square
        for d in range(0, depth, side):
            at = (first // width * depth + d) * width + first % width
            transpose_tile(held, d, depth, panels, at, width)
