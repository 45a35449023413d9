"""Mixture moments from only the posteriors that count: about 30 of 256 for SIFT.

Rows go through in batches. Screening finds each row's likely components, their posteriors are
computed exactly and filed by component, and then each component sums its own rows in registers.
A small mixture goes without the screen.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuenc.kernels.layout import MIN_POSTERIOR, Moments, Segments
from gpuenc.kernels.numba_bodies.across_rows import MAX_WIDTH, squared_distances, transpose
from gpuenc.kernels.numba_bodies.mixture import (
    Candidates,
    Mixture,
    prepare,
    score_candidates,
    standard_powers,
)
from gpuenc.kernels.numba_bodies.product import (
    AHEAD,
    BLOCK,
    add_row,
    copy_row,
    multiply,
    prefetch_row,
    same_rows,
)
from gpuenc.kernels.numba_bodies.runtime import (
    Float,
    blank,
    helper,
    kernel,
    spans,
    view,
)
from gpuenc.kernels.numba_bodies.screening import Screen, bound, list_many_reaching, quantize
from gpuenc.kernels.numba_bodies.segments import run_by_segment
from gpuenc.kernels.numba_bodies.simd import (
    LANES,
    STEP,
    item,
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
STRIP = 5 * LANES  # dimensions whose two sums fit in registers
FEW_COMPONENTS = 64


class Shares(NamedTuple):
    """For each component, the rows of a batch with a posterior that counts."""

    counts: np.ndarray
    entries: np.ndarray  # (K, BATCH, 2): where the row starts, and the bits of its posterior


def mixture_moments(
    x: Tensor,
    segments: Segments,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    support: Tensor | None = None,
) -> Moments:
    (K, D), (mixture, screen) = means.shape, prepare(weights, means, variances)
    width, supports = mixture.means.shape[1], np.empty((0, 0), np.int64) if support is None else view(support)
    small = support is None and K <= FEW_COMPONENTS and D <= MAX_WIDTH
    sums = run_by_segment(
        _moments,
        segments,
        spans(len(x), smallest=2**22 // max(K * D, 2048) + 2 * BLOCK),
        [((K,), np.float32), ((2, K, D), np.float32), ((), np.float64)],
        *(view(x), supports, mixture, screen),
        scratch=lambda: (
            blank(BATCH, width),
            blank(BATCH),
            blank(D * small, BLOCK),
            blank((K + 2) * small, BLOCK),
            blank(2, width),
            Candidates(blank(K + STEP, dtype=np.int32), blank(K + STEP)),
            Shares(blank(K, dtype=np.int32), np.empty((K, BATCH, 2), np.int32)),
            *screen.scratch(len(screen.scales)),
        ),
    )
    return Moments(*sums)


@kernel
def _moments(
    start: int,
    stop: int,
    segment: int,
    spare_slot: int,
    offsets: np.ndarray,
    order: np.ndarray,
    mass: np.ndarray,
    deviations: np.ndarray,
    log_likelihood: np.ndarray,
    x: np.ndarray,
    support: np.ndarray,
    mixture: Mixture,
    screen: Screen,
    rows: np.ndarray,
    repeats: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
    sums: np.ndarray,
    candidates: Candidates,
    shares: Shares,
    features: np.ndarray,
    block: np.ndarray,
    lengths: np.ndarray,
    products: np.ndarray,
    bounds: np.ndarray,
) -> None:
    K, D = deviations.shape[2:]
    place = start
    while place < stop:
        while offsets[segment + 1] <= place:
            segment += 1
        slot = segment if offsets[segment] >= start else spare_slot
        end, batch = min(stop, offsets[segment + 1]), 0
        while place < end and batch < BATCH:
            # Flat areas give runs of equal rows, which are worked out once.
            if batch and len(support) == 0 and same_rows(x, order[place], order[place - 1]):
                repeats[batch - 1] += 1
            else:
                prefetch_row(x, order[min(place + AHEAD, stop - 1)])
                copy_row(x, order[place], rows, batch, D)
                repeats[batch] = 1
                batch += 1
            place += 1
        for first in range(0, batch, BLOCK):
            count = min(BLOCK, batch - first)
            if len(columns) and count >= STEP:  # fewer rows would leave most lanes idle
                transpose(rows, first, count, columns)
                _score_all(columns, mixture, scores)
                log_likelihood[slot] += _file_all(scores, first, count, rows.shape[1], repeats, shares)
                continue
            if len(support) == 0:
                for row in range(count):
                    lengths[row] = standard_powers(rows, first + row, D, mixture, features)
                    quantize(screen, features, lengths[row], block, row)
                multiply(block, count, screen.panels, products)
            for row in range(first, first + count):
                if len(support) == 0:
                    best = bound(screen, 0, K, products, row - first, lengths[row - first], bounds)
                    found = list_many_reaching(bounds, K, best - mixture.reach, candidates.components)
                else:
                    found = support.shape[1]
                    for i in range(found):
                        store(candidates.components, i, support[order[place - batch + row], i])
                row_start = row * rows.shape[1]
                score_candidates(rows, row_start, mixture, candidates, found)
                log_likelihood[slot] += _file_posteriors(candidates, found, row_start, repeats[row], shares)
        for k in range(K):
            if shares.counts[k]:
                share = _sum_component(rows, mixture, k, shares, sums)
                mass[slot, k] += share
                _add_deviations(sums, share, mixture.inverse_deviations[k], deviations[slot], k)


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
        odds = _exp(load(scores, i, LANES) - top)
        store(scores, i, odds)
        sums += odds
    inverse = np.float32(1) / total(sums)
    for i in range(found):
        k, q = item(candidates.components, i), item(scores, i) * inverse
        count = item(shares.counts, k)
        _file(shares, k * BATCH + count, row_start, q * repeats)
        store(shares.counts, k, count + (q >= np.float32(MIN_POSTERIOR)))
    return (top - np.log(inverse)) * repeats


@helper
def _score_all(columns: np.ndarray, mixture: Mixture, scores: np.ndarray) -> None:
    """A block's odds for each component, then each row's best log-density, then 1 / its sum of odds."""
    K = len(mixture.means)
    for k in range(K):
        for part, squares in enumerate(
            squared_distances(columns, mixture.means, mixture.inverse_deviations, k)
        ):
            store(scores, k * BLOCK + part * STEP, squares * -0.5 + item(mixture.log_peaks, k))
    for row in range(0, BLOCK, STEP):
        top, sums = load(scores, row, STEP), zeros(scores, STEP)
        for at in range(row, K * BLOCK, BLOCK):
            top = maximum(load(scores, at, STEP), top)
        for at in range(row, K * BLOCK, BLOCK):
            odds = _exp(load(scores, at, STEP) - top)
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
            entry += q >= np.float32(MIN_POSTERIOR)
        store(shares.counts, k, entry - k * BATCH)
    for row in range(count):
        log_density += (scores[K, row] - np.log(scores[K + 1, row])) * repeats[first + row]
    return log_density


@helper
def _file(shares: Shares, entry: int, row_start: int, posterior: Float) -> None:
    store(shares.entries, 2 * entry, row_start)
    store(shares.entries, 2 * entry + 1, np.float32(posterior).view(np.int32))


@helper
def _filed(shares: Shares, entry: int) -> tuple[int, Float]:
    return item(shares.entries, 2 * entry), np.int32(item(shares.entries, 2 * entry + 1)).view(np.float32)


@helper
def _exp(x: Any) -> Any:
    """exp(x) for x <= 0, as 2ⁿ times a Taylor series; it levels off at 1e-26 to stay clear of subnormals."""
    x = maximum(x, -60.0)
    n = rounded(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    series = (((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5
    return ((series * r + 1) * r + 1) * power_of_two(n)


@helper
def _add_deviations(
    sums: np.ndarray, share: Float, scales: np.ndarray, deviations: np.ndarray, k: int
) -> None:
    """Add a component's sums to a segment's, in units of σ."""
    (K, D), width = deviations.shape[1:], len(scales)
    for d in range(0, D, STEP):
        scale = load(scales, d, STEP)
        store(sums, d, load(sums, d, STEP) * scale)
        store(sums, width + d, load(sums, width + d, STEP) * scale * scale - share)
    add_row(sums, 0, deviations, k * D, D)
    add_row(sums, width, deviations, (K + k) * D, D)


@helper
def _sum_component(rows: np.ndarray, mixture: Mixture, k: int, shares: Shares, sums: np.ndarray) -> Float:
    """Write Σ q (x − mean) and Σ q (x − mean)² to `sums`, empty the component's list, and return Σ q."""
    width, means, share = rows.shape[1], mixture.means, np.float32(0)
    entries = range(k * BATCH, k * BATCH + shares.counts[k])
    for d in range(0, width if width < STRIP else 0, STEP):
        s = zeros(rows, STEP), zeros(rows, STEP)
        share, center = np.float32(0), load(means, k * width + d, STEP)
        for entry in entries:
            row, q = _filed(shares, entry)
            share += q
            s = _add_weighted(s, q, load(rows, row + d, STEP) - center)
        store(sums, d, s[0])
        store(sums, width + d, s[1])
    for strip in range(0, 0 if width < STRIP else width, STRIP):
        d = min(strip, width - STRIP)  # the last strip may overlap the one before
        s0 = s1 = s2 = s3 = s4 = (zeros(rows, LANES), zeros(rows, LANES))
        share, mean = np.float32(0), k * width + d
        for entry in entries:
            row, q = _filed(shares, entry)
            row, share = row + d, share + q
            s0 = _add_powers(s0, q, rows, row, means, mean)
            s1 = _add_powers(s1, q, rows, row + LANES, means, mean + LANES)
            s2 = _add_powers(s2, q, rows, row + 2 * LANES, means, mean + 2 * LANES)
            s3 = _add_powers(s3, q, rows, row + 3 * LANES, means, mean + 3 * LANES)
            s4 = _add_powers(s4, q, rows, row + 4 * LANES, means, mean + 4 * LANES)
        for first, second in (s0, s1, s2, s3, s4):
            store(sums, d, first)
            store(sums, width + d, second)
            d += LANES
    shares.counts[k] = 0
    return share


@helper
def _add_powers(sums: Any, q: Float, rows: np.ndarray, row: int, means: np.ndarray, mean: int) -> Any:
    return _add_weighted(sums, q, load(rows, row, LANES) - load(means, mean, LANES))


@helper
def _add_weighted(sums: Any, q: Float, difference: Any) -> Any:
    weighted = difference * q
    return sums[0] + weighted, sums[1] + weighted * difference
