"""The backward pass of the mixture moments, over only the posteriors that count.

With cotangents m, a and b for a component's three sums, a row adds q s to the objective, where
s = m + a·z + b·(z² − 1). Its log-density there has the gradient w = q (s − Σ q s), with the sum over all
components, and its z has g = q (a + 2 b z) − w z. All other gradients follow from w and g.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies.mixture import Mixture, prepare
from gpuenc.kernels.numba_bodies.posteriors import Batch, file_batch, needs_screen, pieces_for, support_array
from gpuenc.kernels.numba_bodies.product import copy_row
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, row_order, run, view
from gpuenc.kernels.numba_bodies.screening import Screen
from gpuenc.kernels.numba_bodies.shares import BATCH, filed
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, store, total, zeros


def mixture_moments_gradients(
    cotangents: Sequence[Tensor | None],
    x: Tensor,
    segments: Segments,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    support: Tensor | None,
) -> dict[str, Tensor]:
    (K, D), count, pieces = means.shape, len(segments.offsets) - 1, pieces_for(x, means)
    mixture, screen = prepare(weights, means, variances, needs_screen(means, support))
    width = len(mixture.origin)
    given = [
        np.zeros(shape, np.float32) if part is None else view(part)
        for part, shape in zip(cotangents, [(count, K), (count, 2, K, D)], strict=False)
    ]
    of_rows, of_peaks, sums = (
        np.empty(x.shape, np.float32),
        np.zeros((len(pieces), K)),
        blank(len(pieces), 2, K, width),
    )
    run(
        _gradients,
        [(*piece, of_peaks[index], sums[index]) for index, piece in enumerate(pieces)],
        *(view(segments.offsets), row_order(segments, len(x)), view(x), support_array(support)),
        *(mixture, screen, *given, of_rows),
        scratch=lambda: (
            Batch.blank(mixture, screen, D, support),
            blank(2, width),
            np.empty((K, BATCH), np.float32),
            blank(BATCH),
            blank(BATCH, width),
        ),
    )
    w, (g, gz) = torch.from_numpy(of_peaks.sum(axis=0)).float(), torch.from_numpy(sums.sum(axis=0)[..., :D])
    return {
        "x": torch.from_numpy(of_rows),
        "weights": w / weights.masked_fill(weights == 0, torch.inf),
        "means": -g * variances.rsqrt(),
        "variances": (gz + w[:, None]) / (-2 * variances),
    }


@kernel
def _gradients(
    start: int,
    stop: int,
    of_peaks: np.ndarray,
    sums: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    x: np.ndarray,
    support: np.ndarray,
    mixture: Mixture,
    screen: Screen,
    of_mass: np.ndarray,
    of_deviations: np.ndarray,
    of_rows: np.ndarray,
    batch: Batch,
    slopes: np.ndarray,
    values: np.ndarray,
    averages: np.ndarray,
    pulls: np.ndarray,
) -> None:
    """`of_peaks` gets Σ w, and `sums` gets Σ g and Σ g z."""
    (K, width), place, segment, shared = mixture.means.shape, start, 0, False
    while place < stop:
        while offsets[segment + 1] <= place:
            segment, shared = segment + 1, False
        end = min(stop, offsets[segment + 1])
        taken, _, shared = file_batch(x, order[place:end], support, mixture, screen, batch, shared)
        for k in range(K):
            if batch.shares.counts[k]:
                _take_slopes(of_deviations[segment], k, slopes)
                _evaluate(batch, mixture, k, of_mass[segment, k], slopes, values, averages)
        for k in range(K):
            if batch.shares.counts[k]:
                _take_slopes(of_deviations[segment], k, slopes)
                of_peaks[k] += _pull(batch, mixture, k, slopes, values, averages, pulls, sums)
        end, row = place + taken, 0
        while place < end:
            for d in range(row * width, (row + 1) * width, STEP):
                store(pulls, d, load(pulls, d, STEP) / batch.repeats[row])
            for _ in range(int(batch.repeats[row])):
                copy_row(pulls, row, of_rows, order[place], x.shape[1])
                place += 1
            for d in range(row * width, (row + 1) * width, STEP):
                store(pulls, d, zeros(pulls, STEP))
            averages[row] = 0
            row += 1


@helper
def _take_slopes(of_deviations: np.ndarray, k: int, slopes: np.ndarray) -> None:
    """Copy a and b into padded rows."""
    for part in range(2):
        copy_row(of_deviations[part], k, slopes, part, of_deviations.shape[2])


@helper
def _standardised(rows: np.ndarray, row: int, mixture: Mixture, k: int, d: int) -> Any:
    at = k * rows.shape[1] + d
    return (load(rows, row + d, STEP) - load(mixture.means, at, STEP)) * load(
        mixture.inverse_deviations, at, STEP
    )


@helper
def _evaluate(
    batch: Batch,
    mixture: Mixture,
    k: int,
    m: float,
    slopes: np.ndarray,
    values: np.ndarray,
    averages: np.ndarray,
) -> None:
    """Write s for each of a component's rows, and add q s to that row's average."""
    width = batch.rows.shape[1]
    for entry in range(k * BATCH, k * BATCH + batch.shares.counts[k]):
        row, q = filed(batch.shares, entry)
        terms = zeros(slopes, STEP)
        for d in range(0, width, STEP):
            z, b = _standardised(batch.rows, row, mixture, k, d), load(slopes, width + d, STEP)
            terms += (b * z + load(slopes, d, STEP)) * z - b
        value, at = total(terms) + m, row // width
        store(values, entry, value)
        averages[at] += q / batch.repeats[at] * value


@helper
def _pull(
    batch: Batch,
    mixture: Mixture,
    k: int,
    slopes: np.ndarray,
    values: np.ndarray,
    averages: np.ndarray,
    pulls: np.ndarray,
    sums: np.ndarray,
) -> float:
    """Add g / σ to each row's pull, and g and g z to `sums`. Empty the component's list, and return Σ w."""
    width, all_w = batch.rows.shape[1], 0.0
    first, second = k * width, (len(mixture.means) + k) * width
    for entry in range(k * BATCH, k * BATCH + batch.shares.counts[k]):
        row, q = filed(batch.shares, entry)
        w = q * (item(values, entry) - averages[row // width])
        all_w += w
        for d in range(0, width, STEP):
            z = _standardised(batch.rows, row, mixture, k, d)
            g = load(slopes, d, STEP) * q + (load(slopes, width + d, STEP) * (q + q) - w) * z
            scale = load(mixture.inverse_deviations, first + d, STEP)
            store(pulls, row + d, load(pulls, row + d, STEP) + g * scale)
            store(sums, first + d, load(sums, first + d, STEP) + g)
            store(sums, second + d, load(sums, second + d, STEP) + g * z)
    batch.shares.counts[k] = 0
    return all_w
