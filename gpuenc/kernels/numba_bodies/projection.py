import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH, copy_row, multiply, pack
from gpuenc.kernels.numba_bodies.runtime import blank, kernel, padded, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, load, store


def project(x: Tensor, origin: Tensor, axes: Tensor) -> Tensor:
    coordinates = np.empty((len(x), len(axes)), np.float32)
    panels, centre = pack(view(axes)), padded(view(origin), STEP)
    run(
        _project,
        spans(len(x), smallest=2**22 // axes.numel() + BLOCK),
        *(view(x), centre, panels, coordinates),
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
    coordinates: np.ndarray,
    block: np.ndarray,
    products: np.ndarray,
) -> None:
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for row in range(count):
            copy_row(x, first + row, block, row, x.shape[1])
            for d in range(0, len(origin), STEP):
                at = row * block.shape[1] + d
                store(block, at, load(block, at, STEP) - load(origin, d, STEP))
        multiply(block, count, panels, products)
        for row in range(count):
            copy_row(products, row, coordinates, first + row, coordinates.shape[1])
