"""A projection on axes too large to pack for each call: dot products of three rows with four axes at a time.

A BLAS would have to share the cores with torch's spinning threads, and would need a centred copy of the rows.
"""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

from gpuenc.kernels.numba_bodies.runtime import blank, even_spans, helper, kernel, run
from gpuenc.kernels.numba_bodies.simd import (
    STEP,
    lanes_in,
    load,
    load_part,
    prefetch,
    store,
    store_part,
    totals,
    zeros,
)

ROWS, DEPTH = 192, 512  # of the centred block that stays in the second cache
STRIDE = DEPTH + STEP  # which spreads its rows over the cache's sets


def project_widely(x: np.ndarray, origin: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    """`out += (x − origin) @ axes.T`."""
    if len(x) == 1:  # nothing would repay copying the axes
        out += (x - origin) @ axes.T
        return
    groups = -(-len(x) // ROWS)
    parts = torch.get_num_threads() // math.gcd(groups, torch.get_num_threads())  # which fill every thread
    run(
        _project_widely,
        product(even_spans(len(x), groups), even_spans(len(axes), min(parts, len(axes) // (2 * STEP) + 1))),
        *(x, origin, axes, out),
        scratch=lambda: tuple(
            blank(*shape, dtype=x.dtype) for shape in [(ROWS, STRIDE), (STEP, STRIDE), (3, STEP)]
        ),
    )


@kernel
def _project_widely(
    rows: tuple[int, int],
    outputs: tuple[int, int],
    x: np.ndarray,
    origin: np.ndarray,
    axes: np.ndarray,
    out: np.ndarray,
    centred: np.ndarray,
    held: np.ndarray,
    sums: np.ndarray,
) -> None:
    (M, D), count = axes.shape, rows[1] - rows[0]
    for left in range(0, D, DEPTH):
        depth = min(DEPTH, D - left)
        for row in range(count):
            for d in range(0, depth, STEP):
                values = load_part(x, (rows[0] + row) * D + left + d, depth - d)
                store(centred, row * STRIDE + d, values - load_part(origin, left + d, depth - d))
        for first in range(outputs[0], outputs[1], STEP):
            taken = min(STEP, outputs[1] - first)
            for axis in range(taken):
                for d in range(0, depth, STEP):
                    store(held, axis * STRIDE + d, load_part(axes, (first + axis) * D + left + d, depth - d))
            for row in range(0, count, 3):
                ahead = first + STEP + row // 3
                for d in range(0, depth if ahead < min(first + 2 * STEP, M) else 0, STEP):
                    prefetch(axes, ahead * D + left + d)
                for axis in range(0, taken, 4):
                    _dot_products(centred, row * STRIDE, held, axis, depth, sums)
                for place in range(min(3, count - row)):
                    at = (rows[0] + row + place) * M + first
                    store_part(out, at, load_part(out, at, taken) + load(sums, place * STEP, STEP), taken)


@helper
def _dot_products(
    centred: np.ndarray, at: int, held: np.ndarray, axis: int, depth: int, sums: np.ndarray
) -> None:
    """Twelve sums, three rows and one axis at a time fill AVX2's registers."""
    lanes, first = lanes_in(held, 1), axis * STRIDE
    zero = zeros(held, lanes)
    a = b = c = e = zero, zero, zero
    for d in range(0, depth, lanes):
        place = at + d
        x = (
            load(centred, place, lanes),
            load(centred, place + STRIDE, lanes),
            load(centred, place + 2 * STRIDE, lanes),
        )
        a = _add_products(a, x, load(held, first + d, lanes))
        b = _add_products(b, x, load(held, first + STRIDE + d, lanes))
        c = _add_products(c, x, load(held, first + 2 * STRIDE + d, lanes))
        e = _add_products(e, x, load(held, first + 3 * STRIDE + d, lanes))
    store(sums, axis, totals((a[0], b[0], c[0], e[0])))
    store(sums, STEP + axis, totals((a[1], b[1], c[1], e[1])))
    store(sums, 2 * STEP + axis, totals((a[2], b[2], c[2], e[2])))


@helper
def _add_products(sums: Any, x: Any, axis: Any) -> Any:
    return sums[0] + x[0] * axis, sums[1] + x[1] * axis, sums[2] + x[2] * axis
