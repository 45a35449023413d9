import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH, copy_row, multiply, pack
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, padded, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, load, store


def project(x: Tensor, origin: Tensor, axes: Tensor, bias: Tensor) -> Tensor:
    coordinates = np.empty((len(x), len(axes)), np.float32)
    panels, centre = pack(view(axes)), padded(view(origin), STEP)
    run(
        _project,
        spans(len(x), smallest=2**22 // axes.numel() + BLOCK),
        *(view(x), centre, panels, padded(view(bias), STEP), coordinates),
        scratch=lambda: (blank(BLOCK, len(centre) + STEP), blank(BLOCK, len(panels) * WIDTH)),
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
    block: np.ndarray,
    products: np.ndarray,
) -> None:
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for row in range(count):
            copy_row(x, first + row, block, row, x.shape[1])
            _add(block, row, origin, -1)
        multiply(block, count, panels, products)
        for row in range(count):
            _add(products, row, bias, 1)
            copy_row(products, row, coordinates, first + row, coordinates.shape[1])


@helper
def _add(matrix: np.ndarray, row: int, vector: np.ndarray, sign: int) -> None:
    for d in range(0, len(vector), STEP):
        at = row * matrix.shape[1] + d
        store(matrix, at, load(matrix, at, STEP) + load(vector, d, STEP) * sign)
