"""Bounds on the scores `features @ coefficients.T + constants`, from an int16 product.

That product is twice as fast as one in float32. Only the few columns that the bounds cannot rule out
are then computed exactly, from differences, so no expanded square ever reaches a result.

Each row and column is scaled to length RADIUS and rounded. A rounding error is at most √F / 2 long, so
by the Cauchy-Schwarz inequality a product of F terms is off by at most RADIUS √F + F / 4.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH, pack
from gpuenc.kernels.numba_bodies.runtime import Float, blank, helper, padded
from gpuenc.kernels.numba_bodies.simd import (
    LANES,
    STEP,
    bits_at_least,
    count_bits,
    int16_pairs,
    item,
    largest,
    load,
    lowest_bit,
    maximum,
    places_of_bits,
    store,
    to_float,
    zeros,
)

RADIUS = np.float32(32_000)
SHORTEST = np.float32(1e-18)
WORD = 64  # columns whose marks fit one integer
MANY_GROUPS = 3 * WORD // LANES  # past these, testing all columns in whole registers is quicker
ROUNDING = 4e-6  # relative allowance for the float32 arithmetic around the product


class Bounds(NamedTuple):
    """A row's bounds. Columns that are WORD apart form a group, and most groups are ruled out as a whole."""

    upper: np.ndarray
    group_upper: np.ndarray  # both on each group's best score
    group_lower: np.ndarray


class Screen(NamedTuple):
    panels: np.ndarray  # int16 pairs: feature d with feature d + F / 2
    scales: np.ndarray
    constants: np.ndarray  # −inf in the padding
    error: np.float32

    @classmethod
    def of(cls, coefficients: np.ndarray, constants: np.ndarray, dtype: np.dtype) -> "Screen":
        columns = padded(coefficients, 2)
        count, depth = columns.shape
        scales = np.sqrt(np.einsum("kd,kd->k", columns, columns)).clip(min=1e-30) / RADIUS
        whole = np.rint(columns / scales[:, None]).astype(np.int16)
        pairs = np.stack(np.hsplit(whole, 2), axis=2).view(np.int32).reshape(count, -1)
        return cls(
            pack(pairs),
            padded(scales.astype(dtype), WORD),
            padded((constants + ROUNDING * np.abs(constants).clip(max=1e30)).astype(dtype), WORD, -np.inf),
            np.float32(RADIUS * math.sqrt(depth) + depth / 4 + 3 * ROUNDING * RADIUS**2),
        )

    @staticmethod
    @cache
    def none(dtype: np.dtype) -> "Screen":
        """One without columns, of the types that the kernels are compiled for."""
        return Screen(np.empty((0, 0, 0), np.int32), np.empty(0, dtype), np.empty(0, dtype), np.float32(0))

    def scratch(self, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Bounds]:
        """Features, their int16 block, its lengths, its products with `columns`, and one row's bounds."""
        depth, dtype = self.panels.shape[1] + 2 * STEP, self.scales.dtype
        return (
            blank(2 * depth, dtype=dtype),
            blank(BLOCK, depth - depth % STEP, dtype=np.int32),
            blank(BLOCK, dtype=dtype),
            blank(BLOCK, columns + WIDTH, dtype=np.int32),  # an odd stride uses all of the cache's sets
            Bounds(blank(columns, dtype=dtype), *blank(2, WORD, dtype=dtype)),
        )


@helper
def quantize(screen: Screen, features: np.ndarray, length: Float, block: np.ndarray, row: int) -> None:
    """Write `features`, whose Euclidean length is given, into a row of the int16 block."""
    half, factor = screen.panels.shape[1], RADIUS / max(length, SHORTEST)
    for d in range(0, half, STEP):
        pairs = int16_pairs(load(features, d, STEP) * factor, load(features, half + d, STEP) * factor)
        store(block, row * block.shape[1] + d, pairs)


@helper
def bound(
    screen: Screen, first: int, count: int, products: np.ndarray, row: int, length: Float, bounds: Bounds
) -> Float:
    """Turn a row's products with `count` columns, from `first` on, into upper bounds on its scores.

    Returns a lower bound on the best of those scores.
    """
    factor, nothing = _unit(length), zeros(bounds.upper, STEP) - np.inf
    best = nothing
    for group in range(0, WORD, STEP):
        highest = lower = nothing
        for k in range(group, count, WORD):
            scale = load(screen.scales, first + k, STEP) * factor
            product = to_float(load(products, row * products.shape[1] + k, STEP), scale)
            upper = (product + screen.error) * scale + load(screen.constants, first + k, STEP)
            store(bounds.upper, k, upper)
            highest = maximum(upper, highest)
            lower = maximum(upper - scale * (screen.error + screen.error), lower)
        store(bounds.group_upper, group, highest)
        store(bounds.group_lower, group, lower)
        best = maximum(lower, best)
    return _allowing_for_rounding(largest(best))


@helper
def kth_best(bounds: Bounds, count: int, k: int) -> Float:
    """A lower bound on the k-th best score of `count` columns: a level that k groups reach."""
    if count < WORD or k > WORD:
        return np.float32(-np.inf)
    groups = load(bounds.group_lower, 0, WORD)
    low, high = -largest(groups * -1), largest(groups)
    for _ in range(7):
        middle = np.float32(0.5) * (low + high)
        reached = count_bits(bits_at_least(groups, middle)) >= k
        low, high = middle if reached else low, high if reached else middle
    return _allowing_for_rounding(low)


@helper
def _unit(length: Float) -> Float:
    """What one step of int16 is worth in a row of this length."""
    return max(length, SHORTEST) * (np.float32(1) / RADIUS)


@helper
def _allowing_for_rounding(lower_bound: Float) -> Float:
    return lower_bound - np.float32(3 * ROUNDING) * abs(lower_bound)


@helper
def _reaching(bounds: np.ndarray, first: int, count: int, cutoff: Float) -> int:
    """One bit for each of the WORD columns from `first` on that is under `count` and may reach `cutoff`."""
    bits = bits_at_least(load(bounds, first, WORD), cutoff)
    return bits if count - first >= WORD else bits & ((1 << (count - first)) - 1)


@helper
def list_reaching(bounds: Bounds, count: int, cutoff: Float, columns: np.ndarray) -> int:
    """List the columns that may reach `cutoff`, in any order, and count them. LANES more are written."""
    cutoff = bounds.upper.dtype.type(cutoff)
    found, groups = 0, _reaching(bounds.group_upper, 0, count, cutoff)
    if count_bits(groups) > MANY_GROUPS:
        return list_many_reaching(bounds, count, cutoff, columns, 0)
    while groups:
        for column in range(lowest_bit(groups), count, WORD):
            store(columns, found, column)  # without a branch, which would be mispredicted
            found += not item(bounds.upper, column) < cutoff
        groups &= groups - 1
    return found


@helper
def list_many_reaching(bounds: Bounds, count: int, cutoff: Float, columns: np.ndarray, found: int) -> int:
    """`list_reaching` from place `found` on, for when a tenth of the columns do."""
    for word in range(0, count, WORD):
        bits = _reaching(bounds.upper, word, count, cutoff)
        for shift in range(0, WORD, LANES):
            store(columns, found, places_of_bits(bits >> shift, word + shift))
            found += count_bits(bits >> shift & (1 << LANES) - 1)
    return found
