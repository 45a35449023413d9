import sys

import numpy as np
import pytest
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import gpuenc as ge
from tests.references import distance, squared_distances


@pytest.fixture(params=["torch", "faiss"])
def make(request, device):
    if request.param == "faiss":
        pytest.importorskip("faiss")
    return lambda *arguments, **settings: ge.KMeans(
        *arguments, engine=request.param, device=device, **settings
    )


def test_steps_match_scikit_learn(make, rng):
    x = rng.normal(size=(600, 7)).astype(np.float32)
    expected = cluster.KMeans(12, init=x[:12], n_init=1, max_iter=6, tol=0).fit(x.astype(float))
    kmeans = make(12, init=x[:12], max_iter=np.int64(6), tol=0).fit(x)
    assert distance(kmeans.transform(x), expected.transform(x.astype(float))) < 1e-5
    assert distance(kmeans.cluster_centers_, expected.cluster_centers_) < 1e-5
    assert kmeans.labels_.tolist() == kmeans.predict(x).tolist() == expected.labels_.tolist()
    assert kmeans.inertia_ == pytest.approx(expected.inertia_, rel=1e-5) == -kmeans.score(x)
    assert kmeans.n_iter_ == 6


def test_far_from_the_origin(make, rng):
    x = (rng.normal(size=(600, 7)) + 6 * rng.integers(2, size=(600, 7)) * [1, 1, 0, 0, 0, 0, 0] + 1e4).astype(
        "f"
    )
    kmeans = make(4, random_state=0).fit(x)
    assert kmeans.labels_.tolist() == squared_distances(x, kmeans.cluster_centers_).argmin(axis=1).tolist()
    means = [x[kmeans.labels_ == k].mean(axis=0, dtype=float) for k in range(4)]
    np.testing.assert_allclose(kmeans.cluster_centers_, means, atol=2e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_each_far_blob_gets_a_centre(make, seed):
    rng = np.random.default_rng(seed)
    blobs, sizes = rng.normal(size=(50, 8)) * 100, rng.integers(5, 200, 50)
    blobs[:3] *= 30
    x = (blobs.repeat(sizes, axis=0) + rng.normal(size=(sizes.sum(), 8))).astype(np.float32)
    centers = make(50, random_state=seed).fit(x).cluster_centers_
    assert squared_distances(blobs, centers).min(axis=1).max() < 25


def test_seeding_of_heavy_tails_is_close_to_scikit_learns_greedy_one(rng):
    x = rng.normal(size=(4000, 6)) * rng.gamma(2, size=(4000, 1))
    ours, theirs = (
        np.mean([kind(300, max_iter=1, random_state=seed).fit(x).inertia_ for seed in range(3)])
        for kind in (ge.KMeans, cluster.KMeans)
    )
    random = ge.KMeans(300, init="random", max_iter=1, random_state=0).fit(x).inertia_
    assert ours < 1.05 * theirs < 0.7 * random


def test_inertia_never_rises_and_more_starts_never_hurt(rng, device):
    x = rng.normal(size=(300, 3))
    inertias = [ge.KMeans(9, max_iter=n, random_state=0, device=device).fit(x).inertia_ for n in range(1, 8)]
    assert inertias == sorted(inertias, reverse=True)
    assert ge.KMeans(9, max_iter=7, n_init=5, random_state=0, device=device).fit(x).inertia_ < inertias[-1]


def test_tolerance_stops_early(rng):
    x = rng.normal(size=(3000, 3))
    steps = [
        ge.KMeans(9, max_iter=500, tol=tol, init="random", random_state=0).fit(x).n_iter_ for tol in (1e-2, 0)
    ]
    assert steps[0] < steps[1] < 500


def test_empty_clusters_are_restarted(make, rng):
    x = rng.normal(size=(200, 3)).astype(np.float32).repeat(2, axis=0)
    assert len(set(make(8, init=np.vstack([x[:1], np.full((7, 3), 100)])).fit(x).labels_)) == 8


def test_too_few_distinct_rows_warn(make):
    x = np.array([[0.1, 0.7], [0.3, -2]], np.float32).repeat(20, axis=0)
    with pytest.warns(ConvergenceWarning, match="14 of 16 clusters"):
        kmeans = make(16, random_state=0).fit(x)
    assert np.isfinite(kmeans.cluster_centers_).all()
    assert kmeans.inertia_ < 1e-3


def test_cosine_ignores_length(make, rng):
    truth = rng.integers(4, size=300)
    x = (np.eye(5)[truth] + rng.normal(size=(300, 5)) / 20) * rng.uniform(0.01, 100, (300, 1))
    kmeans = make(4, metric="cosine", random_state=0).fit(x)
    np.testing.assert_allclose(np.linalg.norm(kmeans.cluster_centers_, axis=1), 1, 1e-5)
    assert kmeans.cluster_centers_.argmax(axis=1)[kmeans.predict(x)].tolist() == truth.tolist()


def test_a_seed_repeats(make, rng):
    x = rng.normal(size=(3000, 5)).astype(np.float32)
    first, second, other = (make(20, max_iter=5, random_state=s).fit(x).cluster_centers_ for s in (1, 1, 2))
    assert first.tobytes() == second.tobytes() != other.tobytes()


def test_errors_name_their_cause(rng, monkeypatch):
    x = rng.normal(size=(10, 3))
    with pytest.raises(NotFittedError):
        ge.KMeans().predict(x)
    with pytest.raises(ValueError, match=r"n_clusters=16.*only 10"):
        ge.KMeans(16).fit(x)
    with pytest.raises(ValueError, match=r"init.*\(2, 3\).*\(3, 2\)"):
        ge.KMeans(2, init=x[:2].T).fit(x)
    with pytest.raises(ValueError, match=r"metric.*'cosine'"):
        ge.KMeans(2, metric="manhattan").fit(x)
    with pytest.raises(ValueError, match="cuda:99"):
        ge.KMeans(2, device="cuda:99").fit(x)
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ImportError, match="pip install faiss-cpu"):
        ge.FisherVector(engine="faiss").check_parameters()
