"""Each region is merged, scaled, rooted and normalised while it is in cache."""

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.runtime import Float, helper, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import (
    STEP,
    absolute,
    item,
    load_part,
    sqrt,
    store_part,
    total,
    with_sign_of,
    zeros,
)
from gpuenc.kernels.torch_bodies import regions

ROOTS = {1.0: 0, 0.5: 1, 0.25: 2}  # square roots that make up a power


def unit_regions(
    cells: Tensor, members: Tensor, sizes: Tensor, factors: Tensor | None, power: float, per_block: bool
) -> Tensor:
    if power not in ROOTS:
        return regions.unit_regions(cells, members, sizes, factors, power, per_block)
    (B, _, G, D), R, sums = cells.shape, len(sizes), view(cells)
    vectors = sums if R == 1 else np.empty((B, R, G, D), sums.dtype)
    scales, filled = (
        sums[:0, 0, 0] if factors is None else view(factors).reshape(-1, G),
        np.empty((B, R), bool),
    )
    run(
        _unit_regions,
        spans(B * R, smallest=2**16 // (G * D) + 1),
        *(sums, view(members), np.cumsum([0, *sizes.tolist()]), scales),
        *(ROOTS[power], bool(per_block), vectors, filled),
    )
    if R > 1:  # the kernel took every region to be filled
        counts = filled.sum(axis=1)
        for image in np.flatnonzero((counts > 0) & (counts < R)):
            vectors[image] *= np.sqrt(R / counts[image], dtype=sums.dtype)
    return torch.from_numpy(vectors.reshape(B, -1))


@kernel
def _unit_regions(
    start: int,
    stop: int,
    cells: np.ndarray,
    members: np.ndarray,
    bounds: np.ndarray,
    factors: np.ndarray,
    roots: int,
    per_block: bool,
    vectors: np.ndarray,
    filled: np.ndarray,
) -> None:
    _, R, G, D = vectors.shape
    for place in range(start, stop):
        image, region = divmod(place, R)
        parts, squares = members[bounds[region] : bounds[region + 1]], 0.0
        for block in range(G):
            at, factor = (place * G + block) * D, factors[place, block] if len(factors) else np.float32(1)
            square = _merge_block(cells[image], parts, block, factor, roots, vectors, at)
            if per_block:
                _scale(vectors, at, D, np.float32(1) / np.sqrt(square) if square > 0 else np.float32(0))
                square = np.float32(square > 0)
            squares += square
        filled[image, region] = squares > 0
        _scale(vectors, place * G * D, G * D, 1 / np.sqrt(squares * R) if squares > 0 else 0.0)


@helper
def _merge_block(
    cells: np.ndarray, parts: np.ndarray, block: int, factor: Float, roots: int, vectors: np.ndarray, at: int
) -> Float:
    """Write a block of a region, up to its power, and return its squared length."""
    (_, G, D), squares = cells.shape, zeros(cells, STEP)
    for d in range(0, D, STEP):
        sums = zeros(cells, STEP)
        for part in range(len(parts)):
            sums += load_part(cells, (item(parts, part) * G + block) * D + d, D - d)
        sums *= factor
        magnitudes = absolute(sums)
        for _ in range(roots):
            magnitudes = sqrt(magnitudes)
        store_part(vectors, at + d, with_sign_of(magnitudes, sums), D - d)
        squares += magnitudes * magnitudes
    return total(squares)


@helper
def _scale(vectors: np.ndarray, at: int, count: int, factor: Float) -> None:
    for d in range(0, count, STEP):
        store_part(vectors, at + d, load_part(vectors, at + d, count - d) * factor, count - d)
