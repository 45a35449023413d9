"""Additive kernels in the manner of a matrix product: four rows against a panel that stays in cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.product import WIDTH
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import item, load, maximum, minimum, store, total, zeros

DEPTH = 1536  # features in a panel


def additive_gram(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    if len(a) > len(b) > 0:  # threads share out the rows of b
        return additive_gram(b, a, chi2).T.contiguous()
    if len(a) < 4:  # too few to repay the panels
        pairs = np.empty((len(a), len(b)), np.float32)
        run(
            _pair_by_pair,
            spans(len(b), smallest=2**19 // max(a.numel(), 1) + 1),
            view(a),
            view(b),
            chi2,
            pairs,
        )
        return torch.from_numpy(pairs)
    gram = blank(len(a) + -len(a) % 4, len(b) + -len(b) % WIDTH)
    run(
        _additive_gram,
        spans(gram.shape[1] // WIDTH, smallest=2**17 // a.numel() + 1),
        *(view(a), view(b), chi2, gram),
        scratch=lambda: (blank(DEPTH, WIDTH),),
    )
    return torch.from_numpy(gram[: len(a), : len(b)]).contiguous()


@kernel
def _additive_gram(
    start: int, stop: int, a: np.ndarray, b: np.ndarray, chi2: bool, gram: np.ndarray, panel: np.ndarray
) -> None:
    width, stride, last = a.shape[1], gram.shape[1], len(a) - 1
    for first in range(0, width, DEPTH):
        depth = min(DEPTH, width - first)
        for column in range(start * WIDTH, stop * WIDTH, WIDTH):
            for d in range(depth):
                for lane in range(min(WIDTH, len(b) - column)):
                    store(panel, d * WIDTH + lane, item(b, (column + lane) * width + first + d))
            for row in range(0, len(a), 4):
                s0 = s1 = s2 = s3 = zeros(gram, WIDTH)
                for d in range(depth):
                    values, at = load(panel, d * WIDTH, WIDTH), first + d
                    s0 += _term(values, item(a, row * width + at), chi2)
                    s1 += _term(values, item(a, min(row + 1, last) * width + at), chi2)
                    s2 += _term(values, item(a, min(row + 2, last) * width + at), chi2)
                    s3 += _term(values, item(a, min(row + 3, last) * width + at), chi2)
                for rank, sums in enumerate((s0, s1, s2, s3)):
                    at = (row + rank) * stride + column
                    store(gram, at, load(gram, at, WIDTH) + sums)


@kernel
def _pair_by_pair(start: int, stop: int, a: np.ndarray, b: np.ndarray, chi2: bool, gram: np.ndarray) -> None:
    width = a.shape[1]
    for column in range(start, stop):
        for row in range(len(a)):
            sums, last = zeros(a, WIDTH), zeros(a, 1)
            for d in range(0, width - width % WIDTH, WIDTH):
                sums += _term(load(b, column * width + d, WIDTH), load(a, row * width + d, WIDTH), chi2)
            for d in range(width - width % WIDTH, width):
                last += _term(load(b, column * width + d, 1), a[row, d], chi2)
            gram[row, column] = total(sums) + total(last)


@helper
def _term(values: Any, other: Any, chi2: bool) -> Any:
    if chi2:
        return values / maximum(values + other, 1e-37) * (other + other)
    return minimum(values, other)
