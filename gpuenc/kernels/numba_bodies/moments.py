"""Mixture moments from only the posteriors that count: about 30 of 256 for SIFT.

Rows go through in batches. Screening finds each row's likely components, their posteriors are
computed exactly and filed by component, and then each component sums its own rows in registers.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import MIN_POSTERIOR, Moments, Segments
from gpuenc.kernels.numba_bodies.product import AHEAD, BLOCK, copy_row, multiply, prefetch_row, same_rows
from gpuenc.kernels.numba_bodies.runtime import (
    Float,
    blank,
    helper,
    kernel,
    padded,
    row_order,
    run,
    spans,
    view,
)
from gpuenc.kernels.numba_bodies.screening import Screen, bound, list_reaching, quantize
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


class Mixture(NamedTuple):
    """Rows are padded with zeros."""

    means: np.ndarray
    inverse_deviations: np.ndarray
    log_peaks: np.ndarray  # weighted log-density at each mean
    origin: np.ndarray  # (x − origin) * inverse_spread is the standardised row that the screen takes
    inverse_spread: np.ndarray
    reach: np.float32  # components further than this under a row's best log-density are ignored


class Candidates(NamedTuple):
    """One row's components that passed the screen."""

    components: np.ndarray
    scores: np.ndarray


class Shares(NamedTuple):
    """For each component, the rows of a batch with a posterior that counts."""

    counts: np.ndarray
    rows: np.ndarray
    posteriors: np.ndarray


def mixture_moments(
    x: Tensor,
    segments: Segments,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    support: Tensor | None = None,
) -> Moments:
    (K, D), offsets = means.shape, view(segments.offsets)
    count, pieces = len(offsets) - 1, spans(len(x), smallest=2**22 // max(K * D, 2048) + 2 * BLOCK)
    mixture, screen = prepare(view(weights), view(means), view(variances))
    # A span that starts inside a segment sums that part in a slot of its own, after those of the segments.
    firsts = np.searchsorted(offsets, [start for start, _ in pieces], side="right") - 1
    slots = count + len(pieces)
    sums = np.zeros((slots, K), np.float32), np.zeros((slots, 2, K, D), np.float32), np.zeros(slots)
    width, supports = mixture.means.shape[1], np.empty((0, 0), np.int64) if support is None else view(support)
    run(
        _moments,
        [(*piece, firsts[index], count + index) for index, piece in enumerate(pieces)],
        *(view(x), offsets, row_order(segments, len(x)), supports, mixture, screen, *sums),
        scratch=lambda: (
            blank(BATCH, width),
            blank(BATCH),
            blank(2, width),
            Candidates(blank(K + STEP, dtype=np.int32), blank(K + STEP)),
            Shares(
                blank(K, dtype=np.int32), np.empty((K, BATCH), np.int32), np.empty((K, BATCH), np.float32)
            ),
            *screen.scratch(len(screen.scales)),
        ),
    )
    for index, (start, _) in enumerate(pieces):
        if start > offsets[firsts[index]]:
            for array in sums:
                array[firsts[index]] += array[count + index]
    return Moments(*(torch.from_numpy(array[:count]) for array in sums))


def prepare(weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> tuple[Mixture, Screen]:
    origin = means.mean(axis=0)
    centred, precisions = (means - origin).astype(np.float64), 1 / variances.astype(np.float64)
    spread = np.sqrt((centred**2 + variances).mean(axis=0))
    with np.errstate(divide="ignore"):
        log_peaks = np.log(weights) + 0.5 * np.log(precisions / (2 * math.pi)).sum(axis=1)
    log_peaks = log_peaks.clip(min=-1e30)
    linear = centred * precisions
    coefficients = np.hstack([linear * spread, -0.5 * spread**2 * precisions])
    screen = Screen.of(coefficients, log_peaks - 0.5 * (centred * linear).sum(axis=1))

    def rows(array: np.ndarray) -> np.ndarray:
        return padded(array.astype(np.float32), STEP if array.shape[-1] >= STRIP else STRIP + -STRIP % STEP)

    # The ignored components hold at most 256 times MIN_POSTERIOR together, and about 10 times on SIFT.
    reach = np.float32(math.log(max(1, len(means) / 256) / MIN_POSTERIOR) + 0.01)
    tables = (
        rows(means),
        rows(np.sqrt(precisions)),
        log_peaks.astype(np.float32),
        rows(origin),
        rows(1 / spread),
    )
    return Mixture(*tables, reach), screen


@kernel
def _moments(
    start: int,
    stop: int,
    segment: int,
    spare_slot: int,
    x: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    support: np.ndarray,
    mixture: Mixture,
    screen: Screen,
    mass: np.ndarray,
    deviations: np.ndarray,
    log_likelihood: np.ndarray,
    rows: np.ndarray,
    repeats: np.ndarray,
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
            if len(support) == 0:
                for row in range(count):
                    lengths[row] = standard_powers(rows, first + row, D, mixture, features)
                    quantize(screen, features, lengths[row], block, row)
                multiply(block, count, screen.panels, products)
            for row in range(first, first + count):
                if len(support) == 0:
                    best = bound(screen, 0, K, products, row - first, lengths[row - first], bounds)
                    found = list_reaching(bounds, K, best - mixture.reach, candidates.components)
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
                for d in range(D):
                    scale = item(mixture.inverse_deviations, k * rows.shape[1] + d)
                    deviations[slot, 0, k, d] += sums[0, d] * scale
                    deviations[slot, 1, k, d] += sums[1, d] * scale * scale - share


@helper
def standard_powers(rows: np.ndarray, row: int, D: int, mixture: Mixture, features: np.ndarray) -> Float:
    """Write the standardised row, then its squares, and return the length of the two together."""
    squares = zeros(rows, STEP)
    for d in range((D - 1) // STEP * STEP, -1, -STEP):  # backwards, so that squares overwrite the padding
        centred = load(rows, row * rows.shape[1] + d, STEP) - load(mixture.origin, d, STEP)
        z = centred * load(mixture.inverse_spread, d, STEP)
        square = z * z
        store(features, d, z)
        store(features, D + d, square)
        squares += square * square + square
    return np.sqrt(total(squares))


@helper
def score_candidates(
    rows: np.ndarray, row_start: int, mixture: Mixture, candidates: Candidates, found: int
) -> None:
    """Exact log-densities, four at a time. Past the end of the list lie stale but valid components."""
    width, components = rows.shape[1], candidates.components
    for i in range(0, found, 4):
        k0, k1, k2, k3 = (
            item(components, i),
            item(components, i + 1),
            item(components, i + 2),
            item(components, i + 3),
        )
        s0 = s1 = s2 = s3 = zeros(rows, LANES)
        for d in range(0, width, LANES):
            x = load(rows, row_start + d, LANES)
            s0 = _add_square(s0, x, mixture, k0 * width + d)
            s1 = _add_square(s1, x, mixture, k1 * width + d)
            s2 = _add_square(s2, x, mixture, k2 * width + d)
            s3 = _add_square(s3, x, mixture, k3 * width + d)
        for j, (k, squares) in enumerate(((k0, s0), (k1, s1), (k2, s2), (k3, s3))):
            store(candidates.scores, i + j, item(mixture.log_peaks, k) - np.float32(0.5) * total(squares))


@helper
def _add_square(squares: Any, x: Any, mixture: Mixture, at: int) -> Any:
    z = (x - load(mixture.means, at, LANES)) * load(mixture.inverse_deviations, at, LANES)
    return squares + z * z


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
        store(shares.rows, k * BATCH + count, row_start)
        store(shares.posteriors, k * BATCH + count, q * repeats)
        store(shares.counts, k, count + (q >= np.float32(MIN_POSTERIOR)))
    return (top - np.log(inverse)) * repeats


@helper
def _exp(x: Any) -> Any:
    """exp(x) for x <= 0, as 2ⁿ times a Taylor series; it levels off at 1e-26 to stay clear of subnormals."""
    x = maximum(x, -60.0)
    n = rounded(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    series = (((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5
    return ((series * r + 1) * r + 1) * power_of_two(n)


@helper
def _sum_component(rows: np.ndarray, mixture: Mixture, k: int, shares: Shares, sums: np.ndarray) -> Float:
    """Write Σ q (x − mean) and Σ q (x − mean)² to `sums`, empty the component's list, and return Σ q."""
    width, means, share = rows.shape[1], mixture.means, np.float32(0)
    for strip in range(0, width, STRIP):
        d = min(strip, width - STRIP)  # the last strip may overlap the one before
        s0 = s1 = s2 = s3 = s4 = (zeros(rows, LANES), zeros(rows, LANES))
        share, mean = np.float32(0), k * width + d
        for entry in range(k * BATCH, k * BATCH + shares.counts[k]):
            q, row = item(shares.posteriors, entry), item(shares.rows, entry) + d
            share += q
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
    difference = load(rows, row, LANES) - load(means, mean, LANES)
    weighted = difference * q
    return sums[0] + weighted, sums[1] + weighted * difference
