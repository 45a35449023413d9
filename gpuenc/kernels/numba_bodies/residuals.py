import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies.product import AHEAD, prefetch_row
from gpuenc.kernels.numba_bodies.runtime import kernel, row_order, run, spans, view
from gpuenc.kernels.numba_bodies.simd import item, store


def sum_residuals(x: Tensor, segments: Segments, centers: Tensor) -> Tensor:
    sums = np.empty((len(segments.offsets) - 1, x.shape[1]), view(centers).dtype)
    run(
        _sum_residuals,
        spans(len(sums), smallest=2**18 * len(sums) // x.numel() + 1),
        *(view(x), view(segments.offsets), row_order(segments, len(x)), view(centers), sums),
        scratch=lambda: (np.empty(x.shape[1]),),
    )
    return torch.from_numpy(sums)


@kernel
def _sum_residuals(
    start: int,
    stop: int,
    x: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    centers: np.ndarray,
    sums: np.ndarray,
    running: np.ndarray,
) -> None:
    width = x.shape[1]
    for segment in range(start, stop):
        center = segment % len(centers) * width
        for d in range(width):
            running[d] = 0
        for place in range(offsets[segment], offsets[segment + 1]):
            prefetch_row(x, order[min(place + AHEAD, len(order) - 1)])
            row = order[place] * width
            for d in range(width):
                running[d] += item(x, row + d) - item(centers, center + d)
        for d in range(width):
            store(sums, segment * width + d, running[d])
