"""Each block of rows is assigned and summed while it is in cache: wide rows cost most to fetch."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies.neighbors import Codebook, Scratch, search
from gpuenc.kernels.numba_bodies.product import BLOCK, copy_row
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, row_order, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, store, total, zeros
from gpuenc.kernels.torch_bodies import clusters

LONGEST = 2048  # rows whose sum stays within 1e-4 in float32, however its roundings fall


def sum_clusters(x: Tensor, segments: Segments, centers: Tensor, unit_rows: bool) -> tuple[Tensor, Tensor]:
    offsets, (K, D) = view(segments.offsets), centers.shape
    share = len(x) // torch.get_num_threads()  # threads take whole segments
    if np.diff(offsets).max() > min(LONGEST, share):
        return clusters.sum_clusters(x, segments, centers, unit_rows)
    codebook, count = Codebook.of(view(centers), view(x), 1), len(offsets) - 1
    counts, sums = np.zeros((count, K), np.float32), np.empty((count, K, D), np.float32)
    firsts = offsets.searchsorted([start for start, _ in spans(len(x), codebook.fewest_rows)]).tolist()
    run(
        _sum_clusters,
        pairwise([*firsts, count]),
        *(view(x), offsets, row_order(segments, len(x)), codebook, bool(unit_rows), counts, sums),
        scratch=lambda: (blank(BLOCK, 1, dtype=np.int64), *codebook.scratch(1)),
    )
    return torch.from_numpy(counts), torch.from_numpy(sums)


@kernel
def _sum_clusters(
    start: int,
    stop: int,
    x: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    codebook: Codebook,
    unit_rows: bool,
    counts: np.ndarray,
    sums: np.ndarray,
    words: np.ndarray,
    rows: np.ndarray,
    scratch: Scratch,
) -> None:
    (K, D), width = sums.shape[1:], rows.shape[1]
    for segment in range(start, stop):
        for place in range(segment * K * D, (segment + 1) * K * D):
            store(sums, place, 0)
        for first in range(offsets[segment], offsets[segment + 1], BLOCK):
            count = min(BLOCK, offsets[segment + 1] - first)
            for row in range(count):
                copy_row(x, order[first + row], rows, row, D)
                if unit_rows:
                    _scale_to_unit(rows, row)
            search(rows, codebook, words[:count], scratch)
            for row in range(count):
                word = words[row, 0]
                counts[segment, word] += 1
                at = (segment * K + word) * D
                for d in range(D):
                    residual = item(rows, row * width + d) - item(codebook.centers, word * width + d)
                    store(sums, at + d, item(sums, at + d) + residual)


@helper
def _scale_to_unit(rows: np.ndarray, row: int) -> None:
    first, squares = row * rows.shape[1], zeros(rows, STEP)
    for d in range(first, first + rows.shape[1], STEP):
        squares += load(rows, d, STEP) * load(rows, d, STEP)
    length = np.sqrt(total(squares))
    factor = np.float32(1) / length if length > 0 else np.float32(0)
    for d in range(first, first + rows.shape[1], STEP):
        store(rows, d, load(rows, d, STEP) * factor)
