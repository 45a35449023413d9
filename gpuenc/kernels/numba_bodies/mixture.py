"""A mixture as the tables that the kernels read, and the arithmetic of its densities."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuenc.kernels.layout import MIN_POSTERIOR
from gpuenc.kernels.numba_bodies.runtime import Float, Latest, helper, padded, view
from gpuenc.kernels.numba_bodies.screening import Screen
from gpuenc.kernels.numba_bodies.simd import (
    LANES,
    STEP,
    item,
    lanes_in,
    load,
    maximum,
    power_of_two,
    rounded,
    store,
    total,
    totals,
    vector_of,
    zeros,
)

TAYLOR = np.array([1 / math.factorial(n) for n in range(14)])


class Mixture(NamedTuple):
    """Rows are padded with zeros."""

    means: np.ndarray
    inverse_deviations: np.ndarray
    origin: np.ndarray  # (x − origin) * inverse_spread is the standardised row that the screen takes
    inverse_spread: np.ndarray
    log_peaks: np.ndarray  # weighted log-density at each mean
    reach: np.float32  # components further than this under a row's best log-density are ignored


_latest: dict[bool, Latest[tuple[Mixture, Screen]]] = {
    False: Latest(),
    True: Latest(),
}  # some methods use both


def prepare(weights: Tensor, means: Tensor, variances: Tensor, screened: bool) -> tuple[Mixture, Screen]:
    arrays = view(weights), view(means), view(variances)
    return _latest[screened].get(partial(_tables, *arrays, screened), arrays)


def _tables(
    weights: np.ndarray, means: np.ndarray, variances: np.ndarray, screened: bool
) -> tuple[Mixture, Screen]:
    dtype, precisions = means.dtype, 1 / variances.astype(np.float64)
    with np.errstate(divide="ignore"):
        log_peaks = np.log(weights) + 0.5 * np.log(precisions / (2 * math.pi)).sum(axis=1)
    log_peaks = np.maximum(log_peaks, -1e30 if dtype == np.float32 else -1e300)
    origin, spread, screen = means[0], np.ones(means.shape[1]), Screen.none(dtype)
    if screened:
        origin = means.mean(axis=0)
        centred = (means - origin).astype(np.float64)
        spread, linear = np.sqrt((centred**2 + variances).mean(axis=0)), centred * precisions
        coefficients = np.hstack([linear * spread, -0.5 * spread**2 * precisions])
        screen = Screen.of(coefficients, log_peaks - 0.5 * (centred * linear).sum(axis=1), dtype)
    # The ignored components hold at most 256 times this together, and about 10 times on SIFT.
    negligible = MIN_POSTERIOR if dtype == np.float32 else 1e-16
    reach = np.float32(math.log(max(1, len(means) / 256) / negligible) + 0.01)
    means, scales, origin, inverse_spread = (
        padded(part.astype(dtype), STEP) for part in (means, np.sqrt(precisions), origin, 1 / spread)
    )
    return Mixture(means, scales, origin, inverse_spread, log_peaks.astype(dtype), reach), screen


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
def score_four(
    rows: np.ndarray,
    row: int,
    width: int,
    mixture: Mixture,
    components: np.ndarray,
    scores: np.ndarray,
    i: int,
) -> None:
    """A row's exact log-densities for the components from place i on."""
    tops = mixture.log_peaks
    k0, k1, k2, k3 = (
        item(components, i),
        item(components, i + 1),
        item(components, i + 2),
        item(components, i + 3),
    )
    s0 = s1 = s2 = s3 = zeros(rows, LANES)
    for d in range(0, width, LANES):
        x = load(rows, row * width + d, LANES)
        s0 = _add_square(s0, x, mixture, k0 * width + d)
        s1 = _add_square(s1, x, mixture, k1 * width + d)
        s2 = _add_square(s2, x, mixture, k2 * width + d)
        s3 = _add_square(s3, x, mixture, k3 * width + d)
    peaks = vector_of((item(tops, k0), item(tops, k1), item(tops, k2), item(tops, k3)))
    store(scores, i, peaks - totals((s0, s1, s2, s3)) * 0.5)


@helper
def _add_square(squares: Any, x: Any, mixture: Mixture, at: int) -> Any:
    z = (x - load(mixture.means, at, LANES)) * load(mixture.inverse_deviations, at, LANES)
    return squares + z * z


@helper
def exp(x: Any, like: np.ndarray) -> Any:
    """exp(x) for x <= 0, as 2ⁿ times a Taylor series; it levels off at 1e-26 to stay clear of subnormals."""
    x = maximum(x, -60.0)
    n = rounded(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    degree = 6 if lanes_in(like, 1) == LANES else 13
    series = r * TAYLOR[degree] + TAYLOR[degree - 1]
    for power in range(degree - 2, -1, -1):
        series = series * r + TAYLOR[power]
    return series * power_of_two(n)
