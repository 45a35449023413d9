"""The posteriors of every component for a block of rows, with a row in each lane."""

import numpy as np

from gpuenc.kernels.layout import MIN_POSTERIOR
from gpuenc.kernels.numba_bodies.across_rows import GROUP, squared_distances
from gpuenc.kernels.numba_bodies.mixture import Mixture, exp
from gpuenc.kernels.numba_bodies.product import BLOCK
from gpuenc.kernels.numba_bodies.runtime import helper
from gpuenc.kernels.numba_bodies.shares import BATCH, Shares, file_rows
from gpuenc.kernels.numba_bodies.simd import LANES, STEP, bits_at_least, item, load, maximum, store, zeros


@helper
def score_all(columns: np.ndarray, D: int, mixture: Mixture, scores: np.ndarray) -> None:
    """A block's odds for each component, then each row's best log-density, then 1 / its sum of odds."""
    K = len(mixture.means)
    for j in range(0, K, 2):
        k = min(j + 1, K - 1)
        for row in range(0, BLOCK, GROUP):
            squares = squared_distances(columns, row, D, mixture.means, mixture.inverse_deviations, j, k)
            for part, (first, second) in enumerate(squares):
                store(scores, j * BLOCK + row + part * LANES, first * -0.5 + item(mixture.log_peaks, j))
                store(scores, k * BLOCK + row + part * LANES, second * -0.5 + item(mixture.log_peaks, k))
    for row in range(0, BLOCK, STEP):
        top, sums = load(scores, row, STEP), zeros(scores, STEP)
        for at in range(row, K * BLOCK, BLOCK):
            top = maximum(load(scores, at, STEP), top)
        for at in range(row, K * BLOCK, BLOCK):
            odds = exp(load(scores, at, STEP) - top, scores)
            store(scores, at, odds)
            sums += odds
        store(scores, K * BLOCK + row, top)
        store(scores, (K + 1) * BLOCK + row, (zeros(scores, STEP) + 1) / sums)


@helper
def file_all(
    scores: np.ndarray, first: int, count: int, width: int, repeats: np.ndarray, shares: Shares
) -> float:
    """Hand the rows of `score_all` to the components whose posteriors count. Returns the log-likelihood."""
    K, log_density = len(scores) - 2, 0.0
    for k in range(K):
        entry = k * BATCH + item(shares.counts, k)
        for row in range(0, count, LANES):
            q = load(scores, k * BLOCK + row, LANES) * load(scores, (K + 1) * BLOCK + row, LANES)
            bits = bits_at_least(q, MIN_POSTERIOR) & (1 << min(count - row, LANES)) - 1
            entry = file_rows(shares, entry, bits, first + row, width, q * load(repeats, first + row, LANES))
        store(shares.counts, k, entry - k * BATCH)
    for row in range(count):
        log_density += (scores[K, row] - np.log(scores[K + 1, row])) * repeats[first + row]
    return log_density
