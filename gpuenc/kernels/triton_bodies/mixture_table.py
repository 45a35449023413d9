"""A Gaussian mixture as a table whose product with (z, z²) gives log-densities in base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.product import LOWEST, Table, store_parts, unit_for

LOG2_E = tl.constexpr(1 / math.log(2))
LOG_TWO_PI = tl.constexpr(math.log(2 * math.pi))


class MixtureTable(NamedTuple):
    origin: Tensor
    factors: Tensor  # powers of two; z = (x − origin) * factors
    table: Table


def tabulate(weights: Tensor, means: Tensor, variances: Tensor, columns: int, features: int) -> MixtureTable:
    K, D = means.shape
    origin, factors = means.new_empty(D), means.new_empty(D)
    table = Table.empty(columns, features, means.device)
    _standardize[(triton.cdiv(D, 8),)](means, variances, origin, factors, K, D)
    _tabulate[(columns,)](weights, means, variances, origin, factors, *table, K, D, features)
    return MixtureTable(origin, factors, table)


@triton.jit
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
) -> tuple[tl.tensor, tl.tensor]:
    """One component's interleaved coefficients of z and z², and the terms of its constant."""
    factor, variances = tl.load(factors + d, d < D, 1.0), tl.load(variance + d, d < D, 1.0)
    centre = (tl.load(mean + d, d < D, 0.0) - tl.load(origin + d, d < D, 0.0)) * factor
    precision = tl.where(d < D, tl.div_rn(LOG2_E, variances * factor * factor), 0.0)
    terms = tl.where(d < D, (tl.log(variances) + LOG_TWO_PI) * LOG2_E, 0.0).to(tl.float64)
    terms += centre.to(tl.float64) * centre * precision
    return tl.interleave(centre * precision, -0.5 * precision), -0.5 * terms


@triton.jit
def _tabulate(
    weights: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    origin: tl.tensor,
    factors: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64)
    k = tl.minimum(column, K - 1)
    largest, terms = tl.zeros((256,), tl.float32), tl.zeros((128,), tl.float64)
    for first in range(0, D, 128):
        values, more = _coefficients(
            means + k * D, variances + k * D, origin, factors, first + tl.arange(0, 128), D
        )
        largest, terms = tl.maximum(largest, tl.abs(values)), terms + more
    unit, weight = unit_for(tl.max(largest)), tl.load(weights + k)
    real = (column < K) & (weight > 0)
    tl.store(units + column, tl.where(real, unit, 0.0))
    tl.store(constants + column, tl.where(real, tl.log2(tl.where(real, weight, 1.0)) + tl.sum(terms), LOWEST))
    for first in range(0, F // 2, 128):
        values, _ = _coefficients(
            means + k * D, variances + k * D, origin, factors, first + tl.arange(0, 128), D
        )
        f = 2 * first + tl.arange(0, 256)
        store_parts(parts + column * (2 * F) + f, values / unit, f < F, F)
