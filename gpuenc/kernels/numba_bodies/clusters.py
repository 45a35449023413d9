"""Each block of rows is assigned and summed while it is in cache: wide rows cost most to fetch."""

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import Clusters, Segments
from gpuenc.kernels.numba_bodies.neighbors import Codebook, Scratch, search
from gpuenc.kernels.numba_bodies.product import BLOCK, copy_row
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, spans, view
from gpuenc.kernels.numba_bodies.segments import run_by_segment
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, load_part, store, store_part, total, zeros
from gpuenc.kernels.torch_bodies import clusters

LONGEST = 256  # rows in one float32 sum, which then stays within 1e-5 however its roundings fall


def sum_clusters(x: Tensor, segments: Segments, centers: Tensor, unit_rows: bool) -> Clusters:
    codebook, (K, D) = Codebook.of(view(centers), view(x), 1), centers.shape
    pieces = spans(len(x), codebook.fewest_rows)
    if K * (len(pieces) - 1) > len(x):  # the spans' own sums would outweigh the rows
        return clusters.sum_clusters(x, segments, centers, unit_rows)
    words = np.empty(len(x), np.int64)
    counts, sums = run_by_segment(
        _sum_clusters,
        segments,
        pieces,
        [((K,), np.int64), ((K, D), codebook.centers.dtype)],
        *(view(x), codebook, bool(unit_rows), words),
        scratch=lambda: (np.zeros((K, D)), blank(BLOCK, 1, dtype=np.int64), *codebook.scratch(1)),
        reuse_for=(D, codebook.form),
    )
    return Clusters(sums, counts, torch.from_numpy(words))


@kernel
def _sum_clusters(
    start: int,
    stop: int,
    segment: int,
    spare_slot: int,
    offsets: np.ndarray,
    order: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
    x: np.ndarray,
    codebook: Codebook,
    unit_rows: bool,
    words: np.ndarray,
    carried: np.ndarray,
    found: np.ndarray,
    rows: np.ndarray,
    scratch: Scratch,
) -> None:
    (K, D), width = sums.shape[1:], rows.shape[1]
    for first in range(start, stop, BLOCK):  # a block may hold many short segments
        count = min(BLOCK, stop - first)
        for row in range(count):
            copy_row(x, order[first + row], rows, row, D)
            if unit_rows:
                _scale_to_unit(rows, row)
        search(rows, codebook, found[:count], scratch)
        for row in range(count):
            while offsets[segment + 1] <= first + row:
                segment += 1
            slot, word = segment if offsets[segment] >= start else spare_slot, item(found, row)
            store(words, item(order, first + row), word)
            members, at = item(counts, slot * K + word) + 1, (slot * K + word) * D
            store(counts, slot * K + word, members)
            _add_residual(rows, row * width, codebook.centers, word * width, sums, at, D)
            if members % LONGEST == 0:
                _move(sums[slot, word], carried[word])
            end = min(stop, offsets[segment + 1])
            if first + row + 1 == end and end - offsets[segment] >= LONGEST:
                for k in range(K):
                    if counts[slot, k] >= LONGEST:
                        _move(carried[k], sums[slot, k])


@helper
def _add_residual(
    rows: np.ndarray, row: int, centers: np.ndarray, center: int, sums: np.ndarray, at: int, D: int
) -> None:
    for d in range(0, D, STEP):
        residual = load(rows, row + d, STEP) - load(centers, center + d, STEP)
        store_part(sums, at + d, load_part(sums, at + d, D - d) + residual, D - d)


@helper
def _move(source: np.ndarray, target: np.ndarray) -> None:
    for d in range(len(source)):
        target[d], source[d] = target[d] + source[d], 0


@helper
def _scale_to_unit(rows: np.ndarray, row: int) -> None:
    first, squares = row * rows.shape[1], zeros(rows, STEP)
    for d in range(first, first + rows.shape[1], STEP):
        squares += load(rows, d, STEP) * load(rows, d, STEP)
    length = np.sqrt(total(squares))
    factor = np.float32(1) / length if length > 0 else np.float32(0)
    for d in range(first, first + rows.shape[1], STEP):
        store(rows, d, load(rows, d, STEP) * factor)
