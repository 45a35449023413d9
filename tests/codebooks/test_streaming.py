"""Rows on disk give the models that they give in memory."""

import numpy as np
import pytest
from sklearn import cluster
from sklearn.base import clone

import gpuenc as ge
from tests.fixtures.rows import LazyRows, mapped, stream_everything
from tests.references import SAME, distance

BLOCK_VALUES = 900


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    stream_everything(monkeypatch, BLOCK_VALUES)


@pytest.fixture
def x(rng):
    """Sorted by blob, so that no block stands for the whole."""
    return (rng.uniform(60, 200, (5, 6)).repeat(401, axis=0) + rng.normal(0, 15, (2005, 6))).astype(np.uint8)


@pytest.mark.parametrize("stored", ["uint8 map", "float32 map", "float16 lazy"])
@pytest.mark.parametrize(
    ("model", "attributes", "methods"),
    [
        (
            ge.KMeans(7, random_state=0),
            "cluster_centers_ labels_ inertia_ n_iter_",
            "predict transform score",
        ),
        (ge.KMeans(4, metric="cosine", init="random", random_state=0), "cluster_centers_", "predict"),
        (
            ge.GaussianMixture(6, random_state=0),
            "weights_ means_ covariances_ lower_bound_ n_iter_",
            "predict predict_proba score_samples score",
        ),
        (ge.PCA(3, whiten=True), "mean_ components_ explained_variance_", "transform"),
    ],
    ids=["k-means", "cosine", "mixture", "PCA"],
)
def test_results_agree(model, attributes, methods, stored, x, device, tmp_path):
    dtype, kind = stored.split()
    source = LazyRows(x.astype(dtype)) if kind == "lazy" else mapped(x.astype(dtype), tmp_path)
    x = x.astype(np.float32)
    expected, streamed = (clone(model).set_params(device=device).fit(rows) for rows in (x, source))
    for name in attributes.split():
        assert distance(getattr(streamed, name), getattr(expected, name)) < SAME, name
    for name in methods.split():
        assert distance(getattr(streamed, name)(source), getattr(expected, name)(x)) < SAME, name


@pytest.mark.parametrize("engine", ["torch", "faiss"])
def test_each_step_is_one_exact_pass(x, device, engine):
    pytest.importorskip(engine)
    lazy, start = LazyRows(x), x[::250] + 0.1 * np.arange(9)[:, None]
    model = ge.KMeans(9, init=start, max_iter=4, tol=0, engine=engine, device=device).fit(lazy)
    expected = cluster.KMeans(9, init=start, n_init=1, max_iter=4, tol=0).fit(x.astype(float))
    assert distance(model.cluster_centers_, expected.cluster_centers_) < 1e-5
    assert lazy.passes == 4 + 1  # the last gives the labels
    assert max(lazy.reads) <= 4 * BLOCK_VALUES / 6


def test_empty_clusters_restart_at_the_same_rows(x, device):
    x = np.tile(x, (2, 1))  # each far row has a copy in another block
    model = ge.KMeans(8, init=np.vstack([x[:1], np.full((7, 6), 1e4)]), max_iter=1, device=device)
    centers = model.fit(LazyRows(x)).cluster_centers_
    assert len(np.unique(centers, axis=0)) == 8
    assert distance(centers, model.fit(x.astype(np.float32)).cluster_centers_) < 1e-6


def test_the_variance_floor_counts_the_spread_between_blocks(device):
    x = (1e4 + np.arange(3000) // 1000).astype(np.float32)[:, None]
    model = ge.GaussianMixture(3, random_state=0, device=device).fit(LazyRows(x))
    np.testing.assert_allclose(model.covariances_, 1e-4 * 2 / 3, rtol=2e-3)


def test_pca_of_wide_lazy_rows(rng, device):
    x = rng.normal(size=(20, 300)).astype(np.float16)
    streamed, expected = (ge.PCA(5, device=device).fit(rows) for rows in (LazyRows(x), x))
    assert distance(streamed.components_, expected.components_) < SAME
