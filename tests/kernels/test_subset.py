"""Every body of KDN's subset against plain loops, and against brute force."""

import math
from itertools import combinations

import numpy as np
import pytest

from gpuenc import kernels
from gpuenc.kernels.torch_bodies.subset import MAX_DEGREE


def peel_and_swap(candidates, angles, keep, pin=None):
    """The subset in rising order. Every degree is summed afresh, in float64."""
    angles = np.asarray(angles, float)
    everyone = {*map(int, candidates), pin} - {None}
    kept = set(everyone)

    def degrees():
        return angles[:, sorted(kept)].sum(axis=1)

    while len(kept) > keep:
        kept.remove(min(sorted(kept - {pin}), key=degrees().__getitem__))
    for _ in range(math.ceil(len(candidates) / 8)):
        degree = degrees()
        swaps = [(degree[j] + angles[i, j] - degree[i], i, j) for i in everyone - kept for j in kept - {pin}]
        loss, entering, leaving = min(swaps, default=(0, 0, 0))
        if loss >= 0:
            break
        kept ^= {entering, leaving}
    return sorted(kept)


def problem(rng, N, K, m, levels=None):
    """Candidates in random order, and angles that take so many values, up to the largest allowed."""
    levels = levels or MAX_DEGREE // m
    upper = np.triu(rng.integers(levels, size=(K, K)) * (MAX_DEGREE // m // max(levels - 1, 1)), 1)
    return rng.random((N, K)).argsort(axis=1)[:, :m], (upper + upper.T).astype(np.int32)


def check(body, candidates, angles, keep, pinned=None):
    subsets = body(kernels.densest_subset, candidates, angles, keep, pinned)
    pins = [None] * len(candidates) if pinned is None else pinned.tolist()
    expected = [peel_and_swap(row, angles, keep, pin) for row, pin in zip(candidates, pins, strict=True)]
    assert subsets.dtype == np.int64
    assert np.sort(subsets, axis=1).tolist() == expected


def skip_slow_interpretation(body):
    if body.interpreted:
        pytest.skip("too slow in Triton's interpreter")


@pytest.mark.parametrize("pinning", [False, True])
@pytest.mark.parametrize(
    ("K", "m", "keep"),
    [(1, 1, 1), (3, 3, 3), (5, 4, 1), (33, 32, 31), (256, 20, 15), (512, 40, 25), (130, 130, 64)],
)
def test_any_shape(body, rng, K, m, keep, pinning):
    if m > 20:
        skip_slow_interpretation(body)
    N = 2 if body.interpreted else 2000 // m + 3
    candidates, angles = problem(rng, N, K, m)
    # Every other pin is a candidate; the rest may be outsiders.
    pinned = np.where(np.arange(N) % 2, candidates[:, -1], rng.integers(K, size=N))
    check(body, candidates, angles, keep, pinned if pinning else None)


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_ties_go_to_the_lowest_component(body, rng, levels):
    candidates, angles = problem(rng, 9 if body.interpreted else 1000, 14, 10, levels)
    check(body, candidates, angles, 4)
    if not body.interpreted:
        check(body, candidates, angles, 4, rng.integers(14, size=len(candidates)))


def test_swap_mends_what_peeling_broke(body):
    # Peeling starts with 0, whose one edge is the heaviest.
    angles = np.array([[0, 5, 0, 0], [5, 0, 4, 4], [0, 4, 0, 3], [0, 4, 3, 0]], np.int32)
    assert sorted(body(kernels.densest_subset, np.array([[3, 0, 2, 1]]), angles, 2)[0]) == [0, 1]


def test_close_to_brute_force(body, rng):
    skip_slow_interpretation(body)
    directions = rng.normal(size=(256, 8)) * 0.7 ** np.arange(8)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    upper = np.triu(np.arccos(np.abs(directions @ directions.T).clip(max=1)), 1)
    angles, (candidates, _) = upper + upper.T, problem(rng, 100, 256, 20)
    subsets = body(kernels.densest_subset, candidates, np.rint(angles * 1e6).astype(np.int32), 15)

    masks = np.array([np.bincount(subset, minlength=20) for subset in combinations(range(20), 15)], float)
    best = [((masks @ angles[np.ix_(row, row)]) * masks).sum(axis=1).max() for row in candidates]
    shares = np.array([angles[np.ix_(row, row)].sum() for row in subsets]) / best
    assert np.mean(shares > 1 - 1e-9) >= 0.9
    assert 0.9999 < shares.mean() < 1 + 1e-9


def test_many_rows_in_any_order_and_again(body, rng):
    skip_slow_interpretation(body)
    distinct, angles = problem(rng, 50, 64, 12, levels=4)
    expected = np.array([peel_and_swap(row, angles, 7) for row in distinct])
    source = rng.integers(50, size=600_001 if body.device == "cuda" else 20_001)
    candidates = rng.permuted(distinct[source], axis=1)
    subsets = body(kernels.densest_subset, candidates, angles, 7)
    assert np.array_equal(np.sort(subsets, axis=1), expected[source])
    assert np.array_equal(subsets, body(kernels.densest_subset, candidates, angles, 7))
