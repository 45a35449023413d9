"""The posteriors that count, about 30 of 256 for SIFT, filed by component for a batch of rows.

Screening finds each row's likely components, whose posteriors are then computed exactly.
A small mixture goes without the screen, as do rows that follow a block of which it ruled out little.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpuenc.kernels.numba_bodies.across_rows import MAX_WIDTH, transpose
from gpuenc.kernels.numba_bodies.all_components import file_all, score_all
from gpuenc.kernels.numba_bodies.candidates import (
    Candidates,
    close_list,
    file_candidates,
    score_candidates,
    take_odds,
)
from gpuenc.kernels.numba_bodies.mixture import Mixture, standard_powers
from gpuenc.kernels.numba_bodies.product import AHEAD, BLOCK, copy_row, multiply, prefetch_row, same_rows
from gpuenc.kernels.numba_bodies.runtime import blank, helper, spans, view
from gpuenc.kernels.numba_bodies.screening import Bounds, Screen, bound, list_many_reaching, quantize
from gpuenc.kernels.numba_bodies.shares import BATCH, Shares
from gpuenc.kernels.numba_bodies.simd import STEP, store

# Up to so many components, the screen serves no rows, then only the few that would leave most lanes idle, and
# then all but those that most components share.
TINY, SMALL, MEDIUM = 32, 64, 1024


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
    bounds: Bounds

    @classmethod
    def blank(cls, mixture: Mixture, screen: Screen, D: int, support: Tensor | None) -> "Batch":
        K, width = mixture.means.shape
        across = support is None and K <= MEDIUM and D <= MAX_WIDTH
        floats = partial(blank, dtype=mixture.means.dtype)
        return cls(
            floats(BATCH, width),
            floats(BATCH),
            Shares.blank(K, mixture.means.dtype),
            Candidates.blank(K, mixture.means.dtype),
            floats(width * across, BLOCK),
            floats((K + 2) * across, BLOCK, zeroed=False),
            *screen.scratch(len(screen.scales)),
        )


def needs_screen(means: Tensor, support: Tensor | None) -> bool:
    return support is None and (len(means) > TINY or means.shape[1] > MAX_WIDTH)


def pieces_for(x: Tensor, means: Tensor) -> list[tuple[int, int]]:
    return spans(len(x), smallest=2**22 // max(means.numel(), 2048) + 2 * BLOCK)


def support_array(support: Tensor | None) -> np.ndarray:
    return np.empty((0, 0), np.int64) if support is None else view(support)


@helper
def file_batch(
    x: np.ndarray,
    order: np.ndarray,
    support: np.ndarray,
    mixture: Mixture,
    screen: Screen,
    batch: Batch,
    shared: bool,
) -> tuple[int, float, bool]:
    """File as many of the rows at `order` as fit. Returns that number, and their log-likelihood.

    The last result says whether most components took each row. Pass it as `shared` for the next batch.
    """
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
    for first in range(0, filled, BLOCK):
        count = min(BLOCK, filled - first)
        unscreened = len(columns) and (K <= SMALL or shared)
        if unscreened and count >= STEP:
            transpose(rows, first, count, columns)
            score_all(columns, D, mixture, scores)
            log_likelihood += file_all(scores, first, count, rows.shape[1], repeats, shares)
            continue
        if len(screen.panels):
            for row in range(count):
                lengths[row] = standard_powers(rows, first + row, D, mixture, features)
                quantize(screen, features, lengths[row], block, row)
            multiply(block, count, screen.panels, K, products)
        passed = 0
        for row in range(count):
            if len(screen.panels):
                best = bound(screen, 0, K, products, row, lengths[row], bounds)
                end = list_many_reaching(bounds, K, best - mixture.reach, candidates.components, passed)
            else:
                end = passed + (support.shape[1] if len(support) else K)
                for i in range(end - passed):
                    k = support[order[first + row], i] if len(support) else i
                    store(candidates.components, passed + i, k)
            passed = close_list(candidates, row, passed, end, K)
        shared = 2 * passed > count * K
        score_candidates(rows[first:], mixture, candidates, passed)
        log_likelihood += take_odds(candidates, repeats[first : first + count])
        file_candidates(candidates, passed, first, rows.shape[1], repeats, shares)
    entries = 0
    for k in range(K if shared else 0):
        entries += shares.counts[k]
    return taken, log_likelihood, 2 * entries > filled * K
