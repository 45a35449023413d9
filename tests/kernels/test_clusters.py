import numpy as np
import pytest
import torch

from gpuenc import kernels, use_backend
from tests.kernels.test_contract import segments_for, skip_slow_interpretation
from tests.references import distance, squared_distances, unit

SHORT = [0, 5, 0, 1, *[50] * 20, 0]  # enough for many threads to share


def check_clusters(body, x, lengths, centers, unit_rows, order=None):
    segments, groups = segments_for(body, lengths, order)
    with use_backend(body.backend):
        sums, counts, words = kernels.sum_clusters(body.tensor(x), segments, body.tensor(centers), unit_rows)
    rows = np.array([unit(row) if unit_rows else row for row in x.astype(float)])
    members = np.eye(len(centers))[squared_distances(rows, centers).argmin(axis=1)]
    assert words.tolist() == members.argmax(axis=1).tolist()
    assert counts.tolist() == [members[group].sum(axis=0).tolist() for group in groups]
    expected = [members[g].T @ rows[g] - members[g].sum(axis=0)[:, None] * centers for g in groups]
    assert distance(sums, expected) < 1e-5


@pytest.mark.parametrize(("K", "D"), [(1, 1), (3, 130), (32, 384), (257, 3), (1100, 16)])
@pytest.mark.parametrize("unit_rows", [False, True])
def test_any_shape(body, rng, K, D, unit_rows):
    skip_slow_interpretation(body, 100 * K, D)
    x, centers = (rng.normal(size=(n, D)).astype(np.float32) for n in (sum(SHORT), K))
    x[7] = 0
    check_clusters(body, x, SHORT, centers, unit_rows, rng.permutation(len(x)))
    if body.backend == "numba" and torch.get_num_threads() <= 20:
        assert body.ran == ["gpuenc.kernels.numba_bodies.clusters"]


@pytest.mark.parametrize("lengths", [SHORT, [30_000, 1]], ids=["short", "long"])
def test_equal_rows_far_from_the_origin_keep_their_digits(body, rng, lengths):
    if body.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    x, centers = (rng.normal(1e4, size=(n, 5)).astype(np.float32) for n in (1, 3))
    check_clusters(body, x.repeat(sum(lengths), axis=0), lengths, centers, False)


@pytest.mark.parametrize(("K", "D"), [(3, 5), (40, 130)])
def test_segments_that_threads_share(body, rng, K, D):
    if body.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    lengths = [7000, 0, 255, 256, 257, 1, 9000]
    x, centers = (rng.normal(size=(n, D)).astype(np.float32) for n in (sum(lengths), K))
    check_clusters(body, x, lengths, centers, False, rng.permutation(len(x)))


@pytest.mark.parametrize("K", [5, 40, 65])
@pytest.mark.parametrize("shuffled", [False, True])
def test_segments_that_end_around_the_ends_of_pieces(body, rng, K, shuffled):
    lengths = [512, 0, 513, 3, 1025, 511, 0]
    x, centers = (rng.normal(size=(n, 3)).astype(np.float32) for n in (sum(lengths), K))
    check_clusters(body, x, lengths, centers, shuffled, rng.permutation(len(x)) if shuffled else None)


def test_a_triton_program_completes_several_long_segments(body, rng, monkeypatch):
    if body.backend != "triton":
        pytest.skip("only the Triton body has such programs")
    monkeypatch.setattr("gpuenc.kernels.triton_bodies.spares.ADD_PROGRAMS", 30)
    lengths = [600, 2, 1100, 0, 530]
    x, centers = (rng.normal(size=(n, 70)).astype(np.float32) for n in (sum(lengths), 5))
    check_clusters(body, x, lengths, centers, False)
