"""The Numba search for nearest centres against float64, on data that it screens by sketches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import gpuenc as ge
from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies import clusters, neighbors, runtime, sketch


@pytest.fixture(autouse=True)
def _plans_for_few_rows(monkeypatch):
    monkeypatch.setattr(sketch, "worth_planning", lambda N, K, D: True)
    monkeypatch.setattr(neighbors, "_latest", runtime.Latest())


@pytest.fixture(scope="module")
def sift(grey):
    return ge.DenseSIFT(4, (4,)).transform([grey]).values.numpy()


def low_rank(rng, N, D, rank=10, noise=0.02):
    axes = np.linalg.qr(rng.normal(size=(D, rank))).Q.T
    return (rng.normal(size=(N, rank)) @ axes + rng.normal(size=(N, D)) * noise / D**0.5).astype(np.float32)


def last_codebook():
    return neighbors._latest._kept[1]


def search(x, centers, k):
    return neighbors.nearest(torch.from_numpy(x), torch.from_numpy(centers), k).numpy()


def check(x, centers, k):
    """Only distances that float32 cannot tell apart may trade places."""
    found, distances = search(x, centers, k), cdist(x, centers, "sqeuclidean")
    assert len(last_codebook().axes), "the search took no sketches"
    assert (np.diff(np.sort(found), axis=1) > 0).all()
    np.testing.assert_allclose(np.take_along_axis(distances, found, 1), np.sort(distances)[:, :k], rtol=1e-6)
    return found


@pytest.mark.parametrize(("K", "k"), [(1024, 1), (2100, 1), (2100, 5), (4096, 20)])
def test_real_sift(sift, rng, K, k, monkeypatch):
    monkeypatch.setattr(sketch, "_exact_cost", lambda D: 0)  # so even a loose sketch is taken
    check(sift[::41].copy(), rng.permutation(sift)[:K], k)


@pytest.mark.parametrize("k", [1, 5, 20])
@pytest.mark.parametrize(("K", "D"), [(257, 130), (1024, 82), (1025, 82), (4096, 64)])
def test_low_rank_rows_of_any_shape(rng, K, D, k):
    check(*np.split(low_rank(rng, 101 + K, D), [101]), k)


def test_wide_rows_and_more_neighbours_than_a_word_of_marks(rng):
    check(*np.split(low_rank(rng, 50 + 1100, 1536, rank=40), [50]), 70)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1e-12, 0), (1e12, 0)])
@pytest.mark.parametrize("noise", [0, 0.02])
def test_any_scale_and_offset(rng, scale, offset, noise):
    rows = low_rank(rng, 1300, 82, noise=noise) * np.float32(scale) + np.float32(offset)
    check(*np.split(rows, [200]), 5)


@pytest.mark.parametrize("k", [1, 5])
def test_of_equal_centres_the_first_are_taken_for_every_row_of_a_run(rng, k):
    rows = low_rank(rng, 500, 82)
    centers = rows[rng.integers(0, 400, 1500)]
    x = rows[350:].repeat(rng.choice([1, 2, 60], 150, p=[0.6, 0.35, 0.05]), axis=0)
    expected = cdist(x, centers, "sqeuclidean").argsort(kind="stable")[:, :k]
    np.testing.assert_array_equal(check(x, centers, k), expected)


def test_centres_that_differ_only_outside_the_sketch(rng):
    centers = low_rank(rng, 60, 130, noise=0).repeat(20, axis=0)
    centers += rng.normal(0, 1e-3, centers.shape).astype(np.float32)
    check(centers[::7] + rng.normal(0, 1e-3, centers[::7].shape).astype(np.float32), centers, 5)


def test_a_kept_codebook_serves_rows_unlike_those_that_it_was_planned_on(rng):
    x, centers = np.split(low_rank(rng, 1300, 82), [200])
    check(x, centers, 5)
    planned = last_codebook()
    for others in (rng.normal(size=x.shape), 100 * x, 0 * x, centers.mean(axis=0)[None]):
        check(others.astype(np.float32), centers, 5)
        assert last_codebook() is planned


def test_centres_that_change_in_place_get_a_new_codebook(rng):
    x, centers = np.split(low_rank(rng, 700, 82), [200])
    check(x, centers, 1)
    centers[-1] = x[0]
    assert check(x, centers, 1)[0, 0] == len(centers) - 1


def test_threads_with_different_centres_keep_their_own_results(rng):
    x, *codebooks = np.split(low_rank(rng, 1200, 82), 4)
    expected = [check(x, centers, 5) for centers in codebooks]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda centers: search(x, centers, 5), codebooks * 8))
    np.testing.assert_array_equal(found, expected * 8)


def test_autocast_changes_nothing(rng):
    with torch.autocast("cpu"):
        check(*np.split(low_rank(rng, 1300, 82), [200]), 5)


def test_sums_of_residuals_take_the_same_centres(rng):
    x, centers = np.split(low_rank(rng, 1500, 82), [400])
    segments = Segments(torch.arange(0, 401, 4), None)
    sums, counts, _ = clusters.sum_clusters(torch.from_numpy(x), segments, torch.from_numpy(centers), False)
    assert len(last_codebook().axes)
    words = cdist(x, centers).argmin(axis=1)
    np.testing.assert_array_equal(counts.sum(dim=0), np.bincount(words, minlength=len(centers)))
    np.testing.assert_allclose(sums.sum(dim=1), (x - centers[words]).reshape(100, 4, -1).sum(1), atol=1e-5)
