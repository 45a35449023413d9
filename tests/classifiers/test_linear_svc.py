import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

from gpuenc.classifiers import linear_svc, spaces
from gpuenc.classifiers.linear_svc import LinearSVC

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

shapes = pytest.mark.parametrize("shape", [(60, 200), (400, 12)], ids=["wide", "tall"])


def blobs(shape, n_classes=4, dtype=np.float32):
    """Overlapping classes of unequal sizes, with rows of about unit length."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(shape[0]) % (n_classes + 1) % n_classes)
    X = rng.normal(size=shape) + 0.5 * rng.normal(size=(n_classes, shape[1]))[y] + 0.3
    return (X / np.sqrt(shape[1])).astype(dtype), y


def weights_of(model):
    intercepts = np.broadcast_to(model.intercept_, len(model.coef_))
    return np.column_stack([model.coef_, intercepts]).astype(np.float64)


def objectives(model, X, y):
    signs = np.where(y[:, None] == model.classes_[-len(model.coef_) :], 1, -1)
    weights = weights_of(model)
    slack = np.maximum(1 - signs * (X @ weights[:, :-1].T + weights[:, -1]), 0)
    return (weights**2).sum(axis=1) / 2 + model.C * (slack**2).sum(axis=0)


def liblinear(X, y, **parameters):
    return svm.LinearSVC(tol=1e-9, max_iter=100_000, random_state=0, **parameters).fit(X, y)


def assert_same_weights(model, expected, tolerance=5e-4):
    assert model.coef_.shape == expected.coef_.shape
    difference = weights_of(model) - weights_of(expected)
    assert np.linalg.norm(difference) <= tolerance * np.linalg.norm(weights_of(expected))


class PeakTensor(torch.overrides.TorchFunctionMode):
    """Records the most values in any tensor that is not a view of the given arrays."""

    def __init__(self, *arrays):
        self.given, self.values = {array.ctypes.data for array in arrays}, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in self.given:
            self.values = max(self.values, result.numel())
        return result


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(spaces, "_LARGE_CHUNK_VALUES", 1000)
    monkeypatch.setattr(spaces, "_ROW_CHUNK_VALUES", 1000)
    monkeypatch.setattr(linear_svc, "_GROUP_VALUES", 200)
    monkeypatch.setattr(linear_svc, "_SCORING_VALUES", 1000)


@shapes
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"C": 0.01},
        {"C": 30.0},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 5.0, 1: 0.2}},
    ],
    ids=str,
)
def test_matches_scikit_learn(shape, n_classes, parameters, device):
    X, y = blobs(shape, n_classes)
    model, expected = LinearSVC(device=device, **parameters).fit(X, y), liblinear(X, y, **parameters)
    assert_same_weights(model, expected)
    assert model.intercept_.shape == (len(expected.coef_),)
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=2e-3)
    assert model.score(X, y) == pytest.approx(expected.score(X, y), abs=0.005)


@shapes
@pytest.mark.parametrize("rounds", [None, 0, 1000], ids=["batched", "factorised", "conjugate gradients"])
def test_each_newton_step_reaches_the_minimum_within_tol(shape, rounds, monkeypatch, device):
    for space in (spaces.FeatureSpace, spaces.SampleSpace):
        monkeypatch.setattr(space, "rounds_per_factorization", lambda self, n_active: rounds or 0)
    if rounds is not None:
        monkeypatch.setattr(spaces, "_SMALL_WORK", 0)
    X, y = blobs(shape, dtype=np.float64)
    X[-10:] = X[:10]  # under other labels, and the Gram matrix is singular
    model = LinearSVC(C=10, tol=1e-5, device=device).fit(X, y)
    assert (objectives(model, X, y) <= objectives(liblinear(X, y, C=10), X, y) * (1 + 1e-10)).all()
    assert model.n_iter_ < 20


def test_a_batch_lifts_only_the_matrix_that_is_not_definite(device):
    matrices = np.array([[[1, 1], [1, 1 - 1e-9]], [[1, 1], [1, 1 + 1e-9]]])
    vectors = np.array([[2.0, 2.0], [1.0, 0.0]])
    found = spaces._solve_positive_definite(*(torch.tensor(x, device=device) for x in (matrices, vectors)))
    np.testing.assert_allclose(matrices[0] @ found[0].cpu().numpy(), vectors[0], rtol=1e-6)
    np.testing.assert_allclose(found[1].cpu(), np.linalg.solve(matrices[1], vectors[1]), rtol=1e-6)


@shapes
@pytest.mark.parametrize("fault", ["scaled", "offset", "large C"])
def test_awkward_features_reach_the_minimum(shape, fault, device):
    X, y = blobs(shape)
    X = {"scaled": X * np.logspace(-3, 3, shape[1], dtype=np.float32), "offset": X + 1e3}.get(fault, X)
    C = 1e5 if fault == "large C" else 1.0
    model = LinearSVC(C=C, device=device).fit(X.astype(np.float64), y)

    # liblinear does not converge here. The minimum is the ridge fit to the samples inside its own margin.
    extended = np.column_stack([X, np.ones(len(X))])
    for label, weights in enumerate(weights_of(model)):
        signs = np.where(y == label, 1.0, -1.0)
        inside = signs * (extended @ weights) < 1
        system = np.vstack([extended[inside], np.eye(len(weights)) / np.sqrt(2 * C)])
        ridge = np.linalg.lstsq(system, np.append(signs[inside], np.zeros(len(weights))))[0]
        assert np.linalg.norm(weights - ridge) <= 1e-3 * np.linalg.norm(ridge)
    assert_same_weights(LinearSVC(C=C, device=device).fit(X, y), model, 1e-6)


@shapes
def test_chunks_and_groups_do_not_change_the_result(shape, request, device):
    X, y = blobs(shape)
    whole = LinearSVC(device=device).fit(X, y)
    scores = whole.decision_function(X)
    request.getfixturevalue("small_chunks")
    assert_same_weights(LinearSVC(device=device).fit(X, y), whole)
    np.testing.assert_allclose(whole.decision_function(X), scores, atol=1e-5)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("shape", [(40, 5000), (5000, 40)], ids=["wide", "tall"])
def test_training_makes_nothing_as_large_as_the_samples(shape):
    X, y = blobs(shape)
    with PeakTensor(X) as peak:
        LinearSVC(device="cpu").fit(X, y)
    assert 0 < peak.values <= X.size / 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scoring_does_not_copy_the_coefficients(dtype):
    X, y = blobs((20, 20_000), n_classes=10)
    model, row = LinearSVC(device="cpu").fit(X, y), X[:1].astype(dtype)
    tracemalloc.start()
    with PeakTensor(model.coef_) as peak:
        model.decision_function(row)
    numpy_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak.values <= row.size
    assert numpy_bytes < model.coef_.nbytes / 2


@shapes
def test_repeats_exactly_whatever_the_callers_precision_settings(shape, device):
    X, y = blobs(shape)
    first, precision = LinearSVC(device=device).fit(X, y), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            second = LinearSVC(device=device).fit(X, y)
            scores = second.decision_function(X)
    finally:
        torch.set_float32_matmul_precision(precision)
    np.testing.assert_array_equal(weights_of(second), weights_of(first))
    np.testing.assert_array_equal(scores, first.decision_function(X))


def test_a_refit_scores_with_its_new_coefficients(device):
    X, y = blobs((60, 200), n_classes=2)
    model = LinearSVC(device=device).fit(X, y)
    before = model.decision_function(X)
    np.testing.assert_allclose(model.fit(X, 1 - y).decision_function(X), -before, atol=1e-5)


def test_tensors_give_tensors(device):
    X, y = blobs((60, 200))
    samples, labels = torch.tensor(X, device=device, requires_grad=True), torch.tensor(y, device=device)
    model = LinearSVC(device=device).fit(samples, labels)
    assert isinstance(model.coef_, np.ndarray)
    assert model.decision_function(samples).device == samples.device
    assert torch.equal(model.predict(samples), labels)
    assert model.score(samples, labels) == 1


def test_text_labels():
    X, y = blobs((60, 200))
    names = np.array(["office", "coast", "=1+1", "forest"])[y].tolist()
    model = LinearSVC().fit(X, names)
    assert model.classes_.tolist() == sorted(set(names))
    assert model.predict(X).tolist() == model.predict(torch.tensor(X)).tolist() == names


@shapes
def test_every_layout_and_type_gives_the_same_model(shape, tmp_path):
    X, y = blobs(shape)
    X = np.round(np.abs(X) * 100).clip(0, 255)
    np.save(tmp_path / "X.npy", X)
    expected = LinearSVC(C=0.01).fit(X, y)
    for variant in (
        X.astype(np.uint8),
        X.astype(np.float16),
        X.tolist(),
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
    ):
        model = LinearSVC(C=0.01).fit(variant, y)
        assert_same_weights(model, expected, 1e-6)
        np.testing.assert_allclose(model.decision_function(variant), expected.decision_function(X), atol=1e-5)


def test_too_few_steps_warn():
    with pytest.warns(ConvergenceWarning, match="did not converge in 1 steps"):
        model = LinearSVC(C=100, max_iter=1).fit(*blobs((400, 12)))
    assert model.n_iter_ == 1


def test_bad_input_is_named():
    X, y = blobs((60, 200))
    spoilt = X.copy()
    spoilt[17, 3] = np.nan
    with pytest.raises(NotFittedError):
        LinearSVC().predict(X)
    with pytest.raises(ValueError, match="row 17 holds NaN"):
        LinearSVC().fit(spoilt, y)
    with pytest.raises(ValueError, match="60 samples, but 59 labels"):
        LinearSVC().fit(X, y[1:])
    with pytest.raises(ValueError, match=r"1 class.*coast"):
        LinearSVC().fit(X, ["coast"] * 60)
    model = LinearSVC().fit(X, y)
    with pytest.raises(ValueError, match="row 17 holds NaN"):
        model.predict(spoilt)
    with pytest.raises(ValueError, match=r"\(60, 199\).*\(N, 200\)"):
        model.decision_function(X[:, 1:])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("C", 0),
        ("tol", -1.0),
        ("max_iter", 0),
        ("fit_intercept", "false"),
        ("class_weight", "equal"),
        ("class_weight", {0: -1}),
        ("device", "tpu"),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        LinearSVC(**{name: value}).fit(*blobs((60, 200)))


def test_works_inside_scikit_learn():
    X, y = blobs((60, 200))
    search = GridSearchCV(make_pipeline(Normalizer(), LinearSVC()), {"linearsvc__C": [1e-4, 10]}, cv=3)
    search = pickle.loads(pickle.dumps(clone(search).fit(X, y)))
    assert search.best_params_ == {"linearsvc__C": 10}
    assert search.score(X, y) == 1
