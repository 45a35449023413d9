from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.locality import eliminate
from gpuenc.kernels.numba_bodies.neighbors import nearest
from gpuenc.kernels.numba_bodies.product import copy_row, dot
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, store, zeros
from gpuenc.kernels.torch_bodies import graphs
from gpuenc.kernels.torch_bodies.graphs import FIT_RIDGE, MIN_VARIANCE

LARGE_SET = 100  # rows; for smaller sets, one call each would cost more than the search
SQUARINGS = 40  # enough to part eigenvalues that differ by rounding alone


def nearest_within(x: Tensor, offsets: Tensor, k: int) -> Tensor:
    indices, lengths = torch.empty(len(x), k, dtype=torch.int64), offsets.diff()
    small = lengths < max(LARGE_SET, k)
    rows = small.repeat_interleave(lengths).nonzero()[:, 0]
    small_offsets = torch.cat([offsets[:1], lengths[small].cumsum(dim=0)])
    indices[rows] = rows[graphs.nearest_within(x[rows], small_offsets, k)]
    for (start, stop), done in zip(pairwise(offsets.tolist()), small.tolist(), strict=True):
        if not done:
            indices[start:stop] = nearest(x[start:stop], x[start:stop], k) + start
    return indices


class Scratch(NamedTuple):
    points: np.ndarray
    gram: np.ndarray
    power: np.ndarray
    square: np.ndarray
    design: np.ndarray  # one row for each term of the quadratic, the linear ones last
    system: np.ndarray


def hessian_blocks(x: Tensor, members: Tensor, dimensions: int, scaled: bool) -> Tensor:
    (N, m), D, terms = members.shape, x.shape[1], dimensions * (dimensions + 3) // 2
    blocks = np.empty((N, m, m), np.float32)

    def scratch() -> tuple[Scratch]:
        shapes = *[(m, m + -m % STEP)] * 3, (terms, m), (terms, terms + m)
        return (Scratch(blank(m, D + -D % STEP), *(blank(*shape, dtype=np.float64) for shape in shapes)),)

    arguments = view(x), view(members), int(dimensions), bool(scaled), blocks
    run(_hessian_blocks, spans(N, smallest=128), *arguments, scratch=scratch)
    return torch.from_numpy(blocks)


@kernel
def _hessian_blocks(
    start: int,
    stop: int,
    x: np.ndarray,
    members: np.ndarray,
    dimensions: int,
    scaled: bool,
    blocks: np.ndarray,
    scratch: Scratch,
) -> None:
    design, system = scratch.design, scratch.system
    terms, m = design.shape
    quadratic = terms - dimensions
    for row in range(start, stop):
        variance = _centred_gram(x, members[row], scratch)
        squares = 0.0
        for r in range(quadratic, terms):
            _take_principal_coordinate(scratch, MIN_VARIANCE * variance, design[r])
            for j in range(m - 1, -1, -1):
                design[r, j] -= design[r, 0]
                squares += design[r, j] ** 2
        radius = np.sqrt(squares / (m - 1)) if squares > 0 else 1.0
        _fill_design(design, quadratic, 1 / radius if scaled else 1.0)
        _fit(design, FIT_RIDGE * (1.0 if scaled else min(radius**2, radius**4)), system)

        trace = 0.0
        for r in range(quadratic):
            for j in range(terms + 1, terms + m):
                system[r, terms] -= system[r, j]
            for j in range(terms, terms + m):
                trace += system[r, j] ** 2
        factor = 1 / trace if scaled and trace > 0 else 1.0
        for i in range(m):
            for j in range(i + 1):
                entry = 0.0
                for r in range(quadratic):
                    entry += system[r, terms + i] * system[r, terms + j]
                blocks[row, i, j] = blocks[row, j, i] = entry * factor


@helper
def _centred_gram(x: np.ndarray, members: np.ndarray, scratch: Scratch) -> float:
    """The products of the members' offsets from their mean, and the sum of their squares."""
    points, gram, means, m = scratch.points, scratch.gram, scratch.square[0], len(members)
    for i in range(m):
        copy_row(x, members[i], points, i, x.shape[1])
    for i in range(m - 1, -1, -1):  # offsets from the first member keep float32's digits
        for d in range(0, points.shape[1], STEP):
            at = i * points.shape[1] + d
            store(points, at, load(points, at, STEP) - load(points, d, STEP))
    for i in range(m):
        for j in range(i + 1):
            gram[i, j] = gram[j, i] = dot(points, i, points, j)
    overall = trace = 0.0
    for i in range(m):
        means[i] = 0
        for j in range(m):
            means[i] += gram[i, j] / m
        overall += means[i] / m
    for i in range(m):
        for j in range(m):
            gram[i, j] += overall - means[i] - means[j]
        trace += gram[i, i]
    return trace


@helper
def _take_principal_coordinate(scratch: Scratch, smallest: float, coordinate: np.ndarray) -> None:
    """Find the top eigenvector by repeated squaring, scale it by its eigenvalue's root, and deflate."""
    gram, power, square, m = scratch.gram, scratch.power, scratch.square, len(coordinate)
    trace = _trace(gram)
    if trace > smallest:
        _scale(gram, 1 / trace, power)
        for _ in range(SQUARINGS):
            _square(power, square)
            purity = _trace(square)
            _scale(square, 1 / purity, power)
            if purity > 1 - 1e-4:
                break
    best = 0
    for i in range(m):
        best = i if power[i, i] > power[best, best] else best
    length = stretched = 0.0
    for i in range(m):
        length += power[best, i] ** 2
        for j in range(m):
            stretched += power[best, i] * power[best, j] * gram[i, j]
    factor = np.sqrt(stretched) / length if trace > smallest and stretched > smallest * length else 0.0
    for i in range(m):
        coordinate[i] = power[best, i] * factor
    for i in range(m):
        for j in range(m):
            gram[i, j] -= coordinate[i] * coordinate[j]


@helper
def _trace(matrix: np.ndarray) -> float:
    trace = 0.0
    for i in range(len(matrix)):
        trace += item(matrix, i * matrix.shape[1] + i)
    return trace


@helper
def _scale(matrix: np.ndarray, factor: float, out: np.ndarray) -> None:
    for at in range(0, matrix.size, STEP):
        store(out, at, load(matrix, at, STEP) * factor)


@helper
def _square(matrix: np.ndarray, out: np.ndarray) -> None:
    m, stride = matrix.shape
    for i in range(m):
        for at in range(0, stride, STEP):
            sums = zeros(matrix, STEP)
            for j in range(m):
                sums += load(matrix, j * stride + at, STEP) * item(matrix, i * stride + j)
            store(out, i * stride + at, sums)


@helper
def _fill_design(design: np.ndarray, quadratic: int, scale: float) -> None:
    """Scale the linear terms, and put their products before them."""
    terms, m = design.shape
    term = 0
    for r in range(quadratic, terms):
        for j in range(m):
            design[r, j] *= scale
        for s in range(quadratic, r + 1):
            for j in range(m):
                design[term, j] = design[r, j] * design[s, j] * (0.5 if r == s else 0.5**0.5)
            term += 1


@helper
def _fit(design: np.ndarray, ridge: float, system: np.ndarray) -> None:
    """Leave the map from a function's values to its coefficients in the last columns of `system`."""
    terms, m = design.shape
    for r in range(terms):
        for s in range(r + 1):
            entry = ridge * (r == s)
            for j in range(m):
                entry += design[r, j] * design[s, j]
            system[r, s] = system[s, r] = entry
        for j in range(m):
            system[r, terms + j] = design[r, j]
    eliminate(system)
