import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import LARGE_AXES
from gpuenc.kernels.numba_bodies.large_product import project_widely
from gpuenc.kernels.numba_bodies.product import (
    BLOCK,
    TILE,
    WIDTH,
    copy_distinct,
    copy_row,
    multiply,
    pack,
    prefetch_row,
)
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, padded, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, load, store

SMALL_AXES = 2**16  # values that are cheap to read again for each tile, whose rows then stay in cache


def project(x: Tensor, origin: Tensor, axes: Tensor, bias: Tensor) -> Tensor:
    dtype = view(bias).dtype
    coordinates = np.empty((len(x), len(axes)), dtype)
    if axes.numel() > LARGE_AXES:
        project_widely(view(x), view(origin), view(axes), coordinates)
        coordinates += view(bias)
        return torch.from_numpy(coordinates)
    panels, centre = pack(view(axes)), padded(view(origin), STEP)
    size = TILE if axes.numel() <= SMALL_AXES else BLOCK
    run(
        _project,
        spans(len(x), smallest=2**22 // axes.numel() + BLOCK),
        *(view(x), centre, panels, padded(view(bias), STEP), coordinates),
        scratch=lambda: (
            blank(size + 1, dtype=np.int64),
            blank(size, len(centre) + STEP, dtype=dtype),
            blank(size, len(panels) * WIDTH, dtype=dtype),
        ),
    )
    return torch.from_numpy(coordinates)


@kernel
def _project(
    start: int,
    stop: int,
    x: np.ndarray,
    origin: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    coordinates: np.ndarray,
    firsts: np.ndarray,
    block: np.ndarray,
    products: np.ndarray,
) -> None:
    while start < stop:
        count = copy_distinct(x, start, stop, block, firsts)
        start = firsts[count]
        for row in range(count):
            _add(block, row, origin, -1)
            prefetch_row(x, min(start + row, stop - 1))
            prefetch_row(coordinates, min(start + row, stop - 1))
        multiply(block, count, panels, coordinates.shape[1], products)
        for row in range(count):
            _add(products, row, bias, 1)
            for copy in range(firsts[row], firsts[row + 1]):
                copy_row(products, row, coordinates, copy, coordinates.shape[1])


@helper
def _add(matrix: np.ndarray, row: int, vector: np.ndarray, sign: int) -> None:
    for d in range(0, len(vector), STEP):
        at = row * matrix.shape[1] + d
        store(matrix, at, load(matrix, at, STEP) + load(vector, d, STEP) * sign)
