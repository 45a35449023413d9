"""A Gaussian mixture as a table whose product with (z, z²) gives log-densities in base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.layout import MIN_POSTERIOR
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.product import LOWEST, Table, store_parts, unit_for
from gpuenc.kernels.triton_bodies.tiling import ceil_div

LOG2_E = tl.constexpr(1 / math.log(2))
LOG_TWO_PI = tl.constexpr(math.log(2 * math.pi))
# Strain is the size of the terms that cancel in a score. The tolerable amount grows with D, up to a limit.
MAX_STRAIN, MAX_STRAIN_PER_VALUE = tl.constexpr(8192), tl.constexpr(16)
ROUNDING = tl.constexpr(1e-5)  # of a score, relative to its strain, with room to spare
NEGLIGIBLE = tl.constexpr(1 - math.log2(MIN_POSTERIOR))  # a lead that leaves the other component nothing


class MixtureTable(NamedTuple):
    origin: Tensor
    factors: Tensor  # powers of two; z = (x − origin) * factors
    peaks: Tensor  # weighted log-density at each mean
    margins: Tensor  # how far behind a strained component may be and still take part of a row; else LOWEST
    table: Table


def tabulate(weights: Tensor, means: Tensor, variances: Tensor, columns: int, features: int) -> MixtureTable:
    K, D = means.shape
    origin, factors, peaks, margins = (means.new_empty(size) for size in (D, D, columns, columns))
    table = Table.empty(columns, features, means.device)
    _standardize[(ceil_div(D, 8),)](means, variances, origin, factors, K, D)
    _tabulate[(columns,)](weights, means, variances, origin, factors, peaks, margins, *table, K, D, features)
    return MixtureTable(origin, factors, peaks, margins, table)


@triton.jit
def too_much(strain: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return strain > min(MAX_STRAIN, MAX_STRAIN_PER_VALUE * D)


@kernel()
def _standardize(
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Centre on the mean of the means, and scale so that no standardised mean exceeds √K."""
    d, rank = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, 256)[:, None]
    sums = tl.zeros((256, 8), tl.float32)
    for first in range(0, K, 256):
        sums += tl.load(means + (first + rank) * D + d[None, :], (first + rank < K) & (d < D)[None, :], 0.0)
    centre = tl.sum(sums, 0) / K
    sums = tl.zeros((256, 8), tl.float32)
    for first in range(0, K, 256):
        at, live = (first + rank) * D + d[None, :], (first + rank < K) & (d < D)[None, :]
        offset = tl.load(means + at, live) - centre[None, :]
        sums += tl.where(live, offset * offset + tl.load(variances + at, live), 0.0)
    tl.store(origin + d, centre, d < D)
    tl.store(factors + d, 1 / (32768 * unit_for(tl.sqrt(tl.sum(sums, 0) / K))), d < D)


@triton.jit
def _coefficients(
    mean: tl.tensor, variance: tl.tensor, origin: tl.tensor, factors: tl.tensor, d: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A component's interleaved coefficients of z and z², and the terms of its log-width and offset."""
    factor, variances = tl.load(factors + d, d < D, 1.0), tl.load(variance + d, d < D, 1.0)
    centre = (tl.load(mean + d, d < D, 0.0) - tl.load(origin + d, d < D, 0.0)) * factor
    precision = tl.where(d < D, tl.div_rn(LOG2_E, variances * factor * factor), 0.0)
    widths = tl.where(d < D, (tl.log(variances) + LOG_TWO_PI) * LOG2_E, 0.0).to(tl.float64)
    return (
        tl.interleave(centre * precision, -0.5 * precision),
        widths,
        centre.to(tl.float64) * centre * precision,
    )


@kernel()
def _tabulate(
    weights: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    peaks: tl.tensor,
    margins: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64)
    k = tl.minimum(column, K - 1)
    mean, variance, strip = means + k * D, variances + k * D, tl.arange(0, 128)
    largest, widths, offsets = (
        tl.zeros((256,), tl.float32),
        tl.zeros((128,), tl.float64),
        tl.zeros((128,), tl.float64),
    )
    for first in range(0, D, 128):
        values, width, offset = _coefficients(mean, variance, origin, factors, first + strip, D)
        largest, widths, offsets = tl.maximum(largest, tl.abs(values)), widths + width, offsets + offset
    unit, weight = unit_for(tl.max(largest)), tl.load(weights + k)
    real = (column < K) & (weight > 0)
    peak = tl.where(real, tl.log2(tl.where(real, weight, 1.0)) - 0.5 * tl.sum(widths), LOWEST)
    tl.store(peaks + column, peak)
    tl.store(units + column, tl.where(real, unit, 0.0))
    strain = 0.5 * tl.sum(offsets)
    tl.store(constants + column, peak - strain)
    tl.store(margins + column, tl.where(real & too_much(strain, D), NEGLIGIBLE + ROUNDING * strain, LOWEST))
    for first in range(0, F // 2, 128):
        coefficients = _coefficients(mean, variance, origin, factors, first + strip, D)[0]
        f = 2 * first + tl.arange(0, 256)
        store_parts(parts + column * (2 * F) + f, coefficients / unit, f < F, F)
