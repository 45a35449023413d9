"""`LinearSVC` on rows that fit neither in memory nor in a Gram matrix."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from benchmarks import large_svm
from gpuenc.classifiers import dual_blocks, linear_svc
from gpuenc.classifiers.linear_svc import LinearSVC
from tests.classifiers.test_linear_svc import assert_same_weights, blobs, liblinear, objectives, weights_of
from tests.fixtures.rows import LazyRows, mapped, stream_everything

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    stream_everything(monkeypatch, 5000)
    monkeypatch.setattr(dual_blocks, "_BLOCK_ROWS", {"cpu": 64, "cuda": 64})


@pytest.fixture
def dual(monkeypatch):
    """No Gram matrix or Hessian is small enough."""
    monkeypatch.setattr(linear_svc, "_MAX_SIDE", 0)


@pytest.mark.usefixtures("dual")
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize(
    "parameters",
    [{}, {"C": 0.01}, {"C": 10}, {"fit_intercept": False}, {"class_weight": {0: 5.0, 1: 0.2}}],
    ids=str,
)
def test_sweeps_match_newton_and_scikit_learn(n_classes, parameters, device):
    X, y = blobs((300, 120), n_classes, np.float16)
    model = LinearSVC(device=device, **parameters).fit(lazy := LazyRows(X), y)
    assert max(lazy.reads) < len(X)
    assert_same_weights(model, liblinear(X.astype(float), y, **parameters))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(linear_svc, "_MAX_SIDE", 1000)
        expected = LinearSVC(device=device, **parameters).fit(X.astype(np.float32), y)
    assert_same_weights(model, expected)
    np.testing.assert_allclose(model.decision_function(lazy), expected.decision_function(X), atol=2e-3)
    assert model.score(lazy, y) == pytest.approx(expected.score(X, y), abs=0.005)


@pytest.mark.usefixtures("dual")
@pytest.mark.parametrize(("scale", "tol"), [(1, 1e-2), (1, 1e-4), (1, 1e-6), (30, 1e-4)])
def test_tol_bounds_the_objective(scale, tol, device):
    X, y = blobs((200, 400))
    X[-10:] = X[:10] * (scale == 1)  # copies under other labels, or zeros
    X *= scale
    model = LinearSVC(tol=tol, device=device).fit(LazyRows(X), y)
    best = objectives(liblinear(X.astype(float), y), X, y)
    assert (objectives(model, X, y) <= best * (1 + tol**2 + 1e-7 * scale)).all()  # `coef_` is float32


@pytest.mark.usefixtures("dual")
def test_a_class_without_weight(monkeypatch, device):
    X, y = blobs((200, 400))
    model = LinearSVC(class_weight={0: 0.0}, device=device).fit(LazyRows(X), y)
    monkeypatch.setattr(linear_svc, "_MAX_SIDE", 1000)
    assert_same_weights(model, LinearSVC(class_weight={0: 0.0}, device=device).fit(X, y))


def test_wide_rows_sorted_by_class_take_few_passes(device, tmp_path):
    X, y = large_svm.Vectors(1050, 4).write(tmp_path / "rows", 1100, "float16")
    model = LinearSVC(device=device).fit(lazy := LazyRows(X), y)
    assert lazy.passes < 25
    assert large_svm.relative_gradient(model, X, y) < 1e-5
    np.testing.assert_array_equal(weights_of(LinearSVC(device=device).fit(X, y)), weights_of(model))


@pytest.mark.usefixtures("dual")
def test_rows_far_from_the_margin_are_seldom_read(rng, device):
    y = np.arange(2000) % 2
    X = rng.normal(size=(2000, 30)) / 5 + np.outer(2 * y - 1, np.eye(30)[0]) * rng.uniform(0.3, 3, (2000, 1))
    model = LinearSVC(device=device).fit(lazy := LazyRows(X), y)
    assert lazy.passes < model.n_iter_ / 2
    assert_same_weights(model, liblinear(X, y))


@pytest.mark.parametrize("shape", [(60, 2000), (1500, 12)], ids=["Gram matrix", "features"])
def test_newton_reads_a_memory_map_in_parts(shape, device, tmp_path):
    X, y = blobs(shape, dtype=np.float16)
    model = LinearSVC(device=device).fit(mapped(X, tmp_path), y)
    assert_same_weights(model, LinearSVC(device=device).fit(X.astype(np.float32), y), 1e-6)


def test_badly_scaled_lazy_rows_are_left_to_newton(monkeypatch, device):
    monkeypatch.setattr(linear_svc, "_NARROW", 0)
    X, y = blobs((400, 12))
    X *= np.logspace(-3, 3, 12, dtype=np.float32)
    model = LinearSVC(device=device).fit(LazyRows(X), y)
    assert_same_weights(model, LinearSVC(device=device).fit(X, y), 1e-6)


@pytest.mark.usefixtures("dual")
def test_groups_of_classes_do_not_change_the_result(monkeypatch, device):
    X, y = blobs((200, 400), 5)
    expected = LinearSVC(device=device).fit(X, y)
    monkeypatch.setattr(linear_svc, "_DUAL_GROUP_VALUES", 400)
    assert_same_weights(LinearSVC(device=device).fit(X, y), expected)


@pytest.mark.usefixtures("dual")
def test_faults_are_reported():
    X, y = blobs((200, 400))
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 steps"):
        LinearSVC(max_iter=2).fit(LazyRows(X), y)
    X[171, 5] = np.inf
    with pytest.raises(ValueError, match="row 171 holds NaN or infinity"):
        LinearSVC().fit(LazyRows(X), y)
