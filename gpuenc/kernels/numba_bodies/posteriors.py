"""The posteriors that count, about 30 of 256 for SIFT, filed by component for a batch of rows.

Screening finds each row's likely components, whose posteriors are then computed exactly.
A small mixture goes without the screen, as do rows that follow a block of which it ruled out little.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuenc.kernels.layout import MIN_POSTERIOR
from gpuenc.kernels.numba_bodies.across_rows import MAX_WIDTH, squared_distances, transpose
from gpuenc.kernels.numba_bodies.mixture import Candidates, Mixture, score_candidates, standard_powers
from gpuenc.kernels.numba_bodies.product import AHEAD, BLOCK, copy_row, multiply, prefetch_row, same_rows
from gpuenc.kernels.numba_bodies.runtime import Float, blank, helper, spans, view
from gpuenc.kernels.numba_bodies.screening import Screen, bound, list_many_reaching, quantize
from gpuenc.kernels.numba_bodies.simd import (
    LANES,
    STEP,
    item,
    lanes_in,
    largest,
    load,
    maximum,
    power_of_two,
    rounded,
    store,
    total,
    zeros,
)

BATCH = 7 * BLOCK
FEW_COMPONENTS, MANY_COMPONENTS = 64, 1024
TAYLOR = np.array([1 / math.factorial(n) for n in range(14)])


class Shares(NamedTuple):
    """For each component, the rows of a batch with a posterior that counts."""

    counts: np.ndarray
    # Two views of (K, BATCH, 2) entries, each of which holds where the row starts and its posterior.
    row_starts: np.ndarray
    posteriors: np.ndarray


class Batch(NamedTuple):
    """A thread's rows, each of which stands for a run of equal ones, and its room to work on them."""

    rows: np.ndarray
    repeats: np.ndarray
    shares: Shares
    candidates: Candidates
    columns: np.ndarray  # empty where every row must be screened
    scores: np.ndarray
    features: np.ndarray
    block: np.ndarray
    lengths: np.ndarray
    products: np.ndarray
    bounds: np.ndarray

    @classmethod
    def blank(cls, mixture: Mixture, screen: Screen, D: int, support: Tensor | None) -> "Batch":
        K, width = mixture.means.shape
        across = support is None and K <= MANY_COMPONENTS and D <= MAX_WIDTH
        floats = partial(blank, dtype=mixture.means.dtype)
        entries = floats(K, BATCH, 2, zeroed=False)
        return cls(
            floats(BATCH, width),
            floats(BATCH),
            Shares(blank(K, dtype=np.int32), entries.view(f"i{entries.itemsize}"), entries),
            Candidates.blank(mixture),
            floats(width * across, BLOCK),
            floats((K + 2) * across, BLOCK, zeroed=False),
            *screen.scratch(len(screen.scales)),
        )


def pieces_for(x: Tensor, means: Tensor) -> list[tuple[int, int]]:
    return spans(len(x), smallest=2**22 // max(means.numel(), 2048) + 2 * BLOCK)


def support_array(support: Tensor | None) -> np.ndarray:
    return np.empty((0, 0), np.int64) if support is None else view(support)


@helper
def file_batch(
    x: np.ndarray, order: np.ndarray, support: np.ndarray, mixture: Mixture, screen: Screen, batch: Batch
) -> tuple[int, float]:
    """File as many of the rows at `order` as fit. Returns that number, and their log-likelihood."""
    rows, repeats, shares, candidates, columns, scores, features, block, lengths, products, bounds = batch
    K, D, taken, filled, log_likelihood = len(mixture.means), x.shape[1], 0, 0, 0.0
    while taken < len(order) and filled < BATCH:
        # Flat areas give runs of equal rows, which are worked out once.
        if filled and len(support) == 0 and same_rows(x, order[taken], order[taken - 1]):
            repeats[filled - 1] += 1
        else:
            prefetch_row(x, order[min(taken + AHEAD, len(order) - 1)])
            copy_row(x, order[taken], rows, filled, D)
            repeats[filled] = 1
            filled += 1
        taken += 1
    passed = 0
    for first in range(0, filled, BLOCK):
        count = min(BLOCK, filled - first)
        unscreened = len(columns) and (K <= FEW_COMPONENTS or 2 * passed > BLOCK * K)
        if unscreened and count >= STEP:  # fewer rows would leave most lanes idle
            transpose(rows, first, count, columns)
            _score_all(columns, D, mixture, scores)
            log_likelihood += _file_all(scores, first, count, rows.shape[1], repeats, shares)
            continue
        if len(support) == 0:
            for row in range(count):
                lengths[row] = standard_powers(rows, first + row, D, mixture, features)
                quantize(screen, features, lengths[row], block, row)
            multiply(block, count, screen.panels, products)
        passed = 0
        for row in range(first, first + count):
            if len(support) == 0:
                best = bound(screen, 0, K, products, row - first, lengths[row - first], bounds)
                found = list_many_reaching(bounds, K, best - mixture.reach, candidates.components)
            else:
                found = support.shape[1]
                for i in range(found):
                    store(candidates.components, i, support[order[row], i])
            row_start, passed = row * rows.shape[1], passed + found
            score_candidates(rows, row_start, mixture, candidates, found)
            log_likelihood += _file_posteriors(candidates, found, row_start, repeats[row], shares)
    return taken, log_likelihood


@helper
def _file_posteriors(
    candidates: Candidates, found: int, row_start: int, repeats: Float, shares: Shares
) -> Float:
    """Hand the row to each component whose posterior counts, and return the row's log-density."""
    scores = candidates.scores
    tops = zeros(scores, LANES) - np.inf
    store(scores, found, tops)
    for i in range(0, found, LANES):
        tops = maximum(load(scores, i, LANES), tops)
    top, sums = largest(tops), zeros(scores, LANES)
    for i in range(0, found, LANES):
        odds = _exp(load(scores, i, LANES) - top, scores)
        store(scores, i, odds)
        sums += odds
    inverse = np.float32(1) / total(sums)
    for i in range(found):
        k, q = item(candidates.components, i), item(scores, i) * inverse
        count = item(shares.counts, k)
        _file(shares, k * BATCH + count, row_start, q * repeats)
        store(shares.counts, k, count + (q >= scores.dtype.type(MIN_POSTERIOR)))
    return (top - np.log(inverse)) * repeats


@helper
def _score_all(columns: np.ndarray, D: int, mixture: Mixture, scores: np.ndarray) -> None:
    """A block's odds for each component, then each row's best log-density, then 1 / its sum of odds."""
    K = len(mixture.means)
    for j in range(0, K, 2):
        k = min(j + 1, K - 1)
        squares = squared_distances(columns, D, mixture.means, mixture.inverse_deviations, j, k)
        for part, (first, second) in enumerate(squares):
            store(scores, j * BLOCK + part * STEP, first * -0.5 + item(mixture.log_peaks, j))
            store(scores, k * BLOCK + part * STEP, second * -0.5 + item(mixture.log_peaks, k))
    for row in range(0, BLOCK, STEP):
        top, sums = load(scores, row, STEP), zeros(scores, STEP)
        for at in range(row, K * BLOCK, BLOCK):
            top = maximum(load(scores, at, STEP), top)
        for at in range(row, K * BLOCK, BLOCK):
            odds = _exp(load(scores, at, STEP) - top, scores)
            store(scores, at, odds)
            sums += odds
        store(scores, K * BLOCK + row, top)
        store(scores, (K + 1) * BLOCK + row, (zeros(scores, STEP) + 1) / sums)


@helper
def _file_all(
    scores: np.ndarray, first: int, count: int, width: int, repeats: np.ndarray, shares: Shares
) -> float:
    """`_file_posteriors` for the rows of `_score_all`."""
    K, log_density = len(scores) - 2, 0.0
    for k in range(K):
        entry = k * BATCH + item(shares.counts, k)
        for row in range(count):
            q = item(scores, k * BLOCK + row) * item(scores, (K + 1) * BLOCK + row)
            _file(shares, entry, (first + row) * width, q * item(repeats, first + row))
            entry += q >= scores.dtype.type(MIN_POSTERIOR)
        store(shares.counts, k, entry - k * BATCH)
    for row in range(count):
        log_density += (scores[K, row] - np.log(scores[K + 1, row])) * repeats[first + row]
    return log_density


@helper
def _file(shares: Shares, entry: int, row_start: int, posterior: Float) -> None:
    store(shares.row_starts, 2 * entry, row_start)
    store(shares.posteriors, 2 * entry + 1, posterior)


@helper
def filed(shares: Shares, entry: int) -> tuple[int, Float]:
    return item(shares.row_starts, 2 * entry), item(shares.posteriors, 2 * entry + 1)


@helper
def _exp(x: Any, like: np.ndarray) -> Any:
    """exp(x) for x <= 0, as 2ⁿ times a Taylor series; it levels off at 1e-26 to stay clear of subnormals."""
    x = maximum(x, -60.0)
    n = rounded(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    degree = 6 if lanes_in(like, 1) == LANES else 13
    series = r * TAYLOR[degree] + TAYLOR[degree - 1]
    for power in range(degree - 2, -1, -1):
        series = series * r + TAYLOR[power]
    return series * power_of_two(n)
