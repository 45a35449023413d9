"""The exact posteriors of the few components that are listed for each row of a block."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpuenc.kernels.layout import MIN_POSTERIOR
from gpuenc.kernels.numba_bodies.mixture import Mixture, exp, score_four
from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH
from gpuenc.kernels.numba_bodies.runtime import blank, helper
from gpuenc.kernels.numba_bodies.shares import BATCH, Shares, file_entry
from gpuenc.kernels.numba_bodies.simd import (
    STEP,
    item,
    largest,
    load,
    maximum,
    spread,
    store,
    to_float,
    total,
    where_less,
    zeros,
)

PLACES = np.arange(WIDTH, dtype=np.int32)


class Candidates(NamedTuple):
    """The components that passed the screen, for a block of rows, in groups of four.

    They form one list, since the end of a loop over each row's own would be mispredicted.
    """

    components: np.ndarray
    scores: np.ndarray
    odds: np.ndarray
    owners: np.ndarray  # each group's row
    counts: np.ndarray  # for each row, without the padding
    inverses: np.ndarray  # of each row's sum of odds

    @classmethod
    def blank(cls, K: int, dtype: np.dtype) -> "Candidates":
        room = BLOCK * (K + 3) + 4 * WIDTH
        whole, floats = (partial(blank, dtype=kind, zeroed=False) for kind in (np.int32, dtype))
        return cls(whole(room), floats(room), floats(room), whole(room // 4), whole(BLOCK), floats(BLOCK))


@helper
def close_list(candidates: Candidates, row: int, start: int, end: int, K: int) -> int:
    """Pad a row's list to a multiple of four, and return where the next one starts."""
    store(candidates.components, end, spread(candidates.components, K - 1, 4))
    store(candidates.counts, row, end - start)
    for group in range(start >> 2, (end + 3) >> 2, STEP):
        store(candidates.owners, group, spread(candidates.owners, row, STEP))
    return (end + 3) & ~3


@helper
def score_candidates(rows: np.ndarray, mixture: Mixture, candidates: Candidates, passed: int) -> None:
    """The usual widths are constants here, which lets the compiler unroll a third of the time away."""
    if rows.shape[1] == 64:
        _score_groups(rows, 64, mixture, candidates, passed)
    elif rows.shape[1] == 80:
        _score_groups(rows, 80, mixture, candidates, passed)
    elif rows.shape[1] == 96:
        _score_groups(rows, 96, mixture, candidates, passed)
    else:
        _score_groups(rows, rows.shape[1], mixture, candidates, passed)


@helper
def _score_groups(
    rows: np.ndarray, width: int, mixture: Mixture, candidates: Candidates, passed: int
) -> None:
    for i in range(0, passed, 4):
        row = item(candidates.owners, i >> 2)
        score_four(rows, row, width, mixture, candidates.components, candidates.scores, i)


@helper
def take_odds(candidates: Candidates, repeats: np.ndarray) -> float:
    """Write the odds against each row's best component, and 1 / their sum. Returns the log-likelihood."""
    scores, start, log_likelihood, product = candidates.scores, 0, 0.0, 1.0
    places = to_float(load(PLACES, 0, WIDTH), zeros(scores, WIDTH))
    for row in range(len(repeats)):
        count, tops, sums = item(candidates.counts, row), zeros(scores, WIDTH) - np.inf, zeros(scores, WIDTH)
        for i in range(0, count, WIDTH):
            tops = maximum(where_less(places, count - i, load(scores, start + i, WIDTH), -np.inf), tops)
        top = largest(tops)
        for i in range(0, count, WIDTH):
            odds = where_less(places, count - i, exp(load(scores, start + i, WIDTH) - top, scores), 0)
            store(candidates.odds, start + i, odds)
            sums += odds
        start, whole = start + (count + 3 & ~3), total(sums)
        store(candidates.inverses, row, np.float32(1) / whole)
        if repeats[row] == 1 and product < 1e290:  # a logarithm for each row would show
            log_likelihood, product = log_likelihood + top, product * whole
        else:
            log_likelihood += (top + np.log(whole)) * repeats[row]
    return log_likelihood + np.log(product)


@helper
def file_candidates(
    candidates: Candidates, passed: int, first: int, width: int, repeats: np.ndarray, shares: Shares
) -> None:
    """Hand each row to the components whose posteriors count."""
    for group in range(passed >> 2):
        row = item(candidates.owners, group)
        inverse, times = item(candidates.inverses, row), item(repeats, first + row)
        for place in range(4):
            i = 4 * group + place
            k, q = item(candidates.components, i), item(candidates.odds, i) * inverse
            count = item(shares.counts, k)
            file_entry(shares, k * BATCH + count, (first + row) * width, q * times)
            store(shares.counts, k, count + (q >= repeats.dtype.type(MIN_POSTERIOR)))
