"""One triangle of the scatter matrix, from blocks of rows that are widened to float64 in cache."""

import numpy as np
import torch
from torch import Tensor

from gpuenc.chunks import chunks
from gpuenc.kernels.numba_bodies.across_rows import transpose
from gpuenc.kernels.numba_bodies.product import BLOCK, TILE, add_row, multiply_panel, prefetch_row
from gpuenc.kernels.numba_bodies.runtime import blank, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import LANES, STEP, item, load, store, zeros

MAX_WIDTH = 2048  # beyond it, a copy of the sums for each thread would cost more than a BLAS loses


def scatter_about(x: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    N, D = x.shape
    if D > MAX_WIDTH:
        return _by_blas(x, view(origin))
    width, pieces = D + -D % STEP, spans(N, smallest=2**23 // max(D * D, 1024) + 2 * D)
    sums, strips = np.zeros((len(pieces), D)), np.zeros((len(pieces), width // LANES, width, LANES))
    run(
        _scatter,
        [(*piece, sums[index], strips[index]) for index, piece in enumerate(pieces)],
        *(view(x), view(origin)),
        scratch=lambda: (
            blank(BLOCK, width, dtype=np.float64),
            blank(width + TILE, BLOCK, dtype=np.float64),
            blank(1, BLOCK, LANES, dtype=np.float64),
            blank(width + TILE, LANES, dtype=np.float64),
        ),
    )
    upper = np.triu(np.hstack(list(strips.sum(axis=0)))[:D, :D])
    return torch.from_numpy(sums.sum(axis=0)), torch.from_numpy(upper + np.triu(upper, 1).T)


def _by_blas(x: Tensor, origin: np.ndarray) -> tuple[Tensor, Tensor]:
    sums, products = np.zeros_like(origin), np.zeros((len(origin), len(origin)))
    for rows in chunks(len(x), 256, x.device):
        centred = view(x[rows]) - origin
        sums += np.ones(len(centred)) @ centred
        products += centred.T @ centred
    return torch.from_numpy(sums), torch.from_numpy(products)


@kernel
def _scatter(
    start: int,
    stop: int,
    sums: np.ndarray,
    strips: np.ndarray,
    x: np.ndarray,
    origin: np.ndarray,
    centred: np.ndarray,
    columns: np.ndarray,
    panel: np.ndarray,
    products: np.ndarray,
) -> None:
    """Strip p gets columns p LANES and on of the matrix, down to its diagonal."""
    D, width = x.shape[1], centred.shape[1]
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for row in range(count):
            prefetch_row(x, min(first + BLOCK + row, stop - 1))
            for d in range(D):
                store(centred, row * width + d, item(x, (first + row) * D + d) - item(origin, d))
            add_row(centred, row * width, sums, 0, D)
        for at in range(count * width, BLOCK * width, STEP):
            store(centred, at, zeros(centred, STEP))
        transpose(centred, 0, BLOCK, columns)
        for strip in range(len(strips)):
            for row in range(BLOCK):
                store(panel, row * LANES, load(centred, row * width + strip * LANES, LANES))
            height = (strip + 1) * LANES
            multiply_panel(columns, height, panel, 0, LANES, products)
            add_row(products, 0, strips[strip], 0, height * LANES)
