"""Mixture moments. Once a batch's posteriors are filed, each component sums its own rows in registers."""

from typing import Any

import numpy as np
from torch import Tensor

from gpuenc.kernels.layout import Moments, Segments
from gpuenc.kernels.numba_bodies.mixture import Mixture, prepare
from gpuenc.kernels.numba_bodies.posteriors import Batch, file_batch, needs_screen, pieces_for, support_array
from gpuenc.kernels.numba_bodies.product import add_row
from gpuenc.kernels.numba_bodies.runtime import Float, blank, helper, kernel, view
from gpuenc.kernels.numba_bodies.screening import Screen
from gpuenc.kernels.numba_bodies.segments import run_by_segment
from gpuenc.kernels.numba_bodies.shares import BATCH, Shares, filed
from gpuenc.kernels.numba_bodies.simd import LANES, STEP, load, store, zeros

STRIP = 5 * LANES  # dimensions whose two sums fit in registers


def mixture_moments(
    x: Tensor,
    segments: Segments,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    support: Tensor | None = None,
) -> Moments:
    (K, D), (mixture, screen) = means.shape, prepare(weights, means, variances, needs_screen(means, support))
    dtype = mixture.means.dtype
    sums = run_by_segment(
        _moments,
        segments,
        pieces_for(x, means),
        [((K,), dtype), ((2, K, D), dtype), ((), np.float64)],
        *(view(x), support_array(support), mixture, screen),
        scratch=lambda: (
            Batch.blank(mixture, screen, D, support),
            blank(2, len(mixture.origin), dtype=dtype),
        ),
        reuse_for=(K, D, dtype, support is None),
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
    batch: Batch,
    sums: np.ndarray,
) -> None:
    place, shared = start, False
    while place < stop:
        while offsets[segment + 1] <= place:
            segment, shared = (
                segment + 1,
                False,
            )  # or else a vector's last bits would depend on the one before
        slot, end = segment if offsets[segment] >= start else spare_slot, min(stop, offsets[segment + 1])
        taken, likelihood, shared = file_batch(x, order[place:end], support, mixture, screen, batch, shared)
        place += taken
        log_likelihood[slot] += likelihood
        for k in range(len(mixture.means)):
            if batch.shares.counts[k]:
                share = _sum_component(batch.rows, mixture, k, batch.shares, sums)
                mass[slot, k] += share
                _add_deviations(sums, share, mixture.inverse_deviations[k], deviations[slot], k)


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
            row, q = filed(shares, entry)
            share += q
            s = _add_weighted(s, q, load(rows, row + d, STEP) - center)
        store(sums, d, s[0])
        store(sums, width + d, s[1])
    for strip in range(0, 0 if width < STRIP else width, STRIP):
        d = min(strip, width - STRIP)  # the last strip may overlap the one before
        s0 = s1 = s2 = s3 = s4 = (zeros(rows, LANES), zeros(rows, LANES))
        share, mean = np.float32(0), k * width + d
        for entry in entries:
            row, q = filed(shares, entry)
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
