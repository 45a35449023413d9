"""A mixture as the tables that the kernels read, and the exact log-densities of a row's candidates."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuenc.kernels.layout import MIN_POSTERIOR
from gpuenc.kernels.numba_bodies.runtime import Float, Latest, blank, helper, padded, view
from gpuenc.kernels.numba_bodies.screening import Screen
from gpuenc.kernels.numba_bodies.simd import LANES, STEP, item, load, store, total, totals, vector_of, zeros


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

    @classmethod
    def blank(cls, mixture: Mixture) -> "Candidates":
        room = len(mixture.means) + STEP
        return cls(blank(room, dtype=np.int32), blank(room, dtype=mixture.means.dtype))


_latest: Latest[tuple[Mixture, Screen]] = Latest()


def prepare(weights: Tensor, means: Tensor, variances: Tensor) -> tuple[Mixture, Screen]:
    arrays = view(weights), view(means), view(variances)
    return _latest.get(partial(_tables, *arrays), arrays)


def _tables(weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> tuple[Mixture, Screen]:
    origin, dtype = means.mean(axis=0), means.dtype
    centred, precisions = (means - origin).astype(np.float64), 1 / variances.astype(np.float64)
    spread = np.sqrt((centred**2 + variances).mean(axis=0))
    with np.errstate(divide="ignore"):
        log_peaks = np.log(weights) + 0.5 * np.log(precisions / (2 * math.pi)).sum(axis=1)
    log_peaks = log_peaks.clip(min=-1e30)
    linear = centred * precisions
    coefficients = np.hstack([linear * spread, -0.5 * spread**2 * precisions])
    screen = Screen.of(coefficients, log_peaks - 0.5 * (centred * linear).sum(axis=1), dtype)

    def rows(array: np.ndarray) -> np.ndarray:
        return padded(array.astype(dtype), STEP)

    # The ignored components hold at most 256 times this together, and about 10 times on SIFT.
    negligible = MIN_POSTERIOR if dtype == np.float32 else 1e-16
    reach = np.float32(math.log(max(1, len(means) / 256) / negligible) + 0.01)
    tables = (
        rows(means),
        rows(np.sqrt(precisions)),
        log_peaks.astype(dtype),
        rows(origin),
        rows(1 / spread),
    )
    return Mixture(*tables, reach), screen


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
    width, components, tops = rows.shape[1], candidates.components, mixture.log_peaks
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
        peaks = vector_of((item(tops, k0), item(tops, k1), item(tops, k2), item(tops, k3)))
        store(candidates.scores, i, peaks - totals((s0, s1, s2, s3)) * 0.5)


@helper
def _add_square(squares: Any, x: Any, mixture: Mixture, at: int) -> Any:
    z = (x - load(mixture.means, at, LANES)) * load(mixture.inverse_deviations, at, LANES)
    return squares + z * z
