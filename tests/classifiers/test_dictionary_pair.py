import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.linear_model import Lasso

import gpuenc as ge
from gpuenc import chunks
from gpuenc.classifiers import dictionary_pair, dictionary_pair_training
from gpuenc.recipes.recipe import load_recipe
from tests.references import SAME, distance, unit

UNEQUAL = (40, 23, 9, 7, 1)


def subspaces(sizes, width, seed=0):
    """Shuffled classes that lie near planes of their own, with rows of any length."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    planes = rng.normal(size=(len(sizes), 2, width))
    X = np.einsum("ni,nid->nd", rng.normal(1, size=(len(y), 2)), planes[y])
    return (X + 0.2 * rng.normal(size=X.shape)) * rng.uniform(0.1, 10, (len(y), 1)), y


def plain_round(model, X, y, dictionaries, projections):
    """One round from these pairs, with samples as columns: the new pairs, and their objective."""
    X = np.array([unit(row) for row in X]).T
    tau, lam, gamma, mu = model.tau, model.lam, model.gamma, model.mu
    m, objective, pairs = model.n_components, 0, []
    all_codes = np.zeros((len(dictionaries) * m, len(y)))
    for k, (D, P) in enumerate(zip(dictionaries.mT.copy(), projections, strict=True)):
        own, others = X[:, y == k], X[:, y != k]
        G, R = D.T @ D + tau * np.eye(m), D.T @ own + tau * P @ own
        r = R.mean(axis=1, keepdims=True)
        A = np.linalg.solve(G + 2 * mu * np.eye(m), R - r)
        A += np.linalg.solve(G + mu * np.mean(y == k) * np.eye(m), r)
        bracket = tau * own @ own.T + lam * others @ others.T + gamma * np.eye(len(X))
        P = tau * A @ own.T @ np.linalg.inv(bracket)
        for j in range(m):
            u = D[:, j] + (own @ A.T - D @ A @ A.T)[:, j] / (A @ A.T)[j, j]
            D[:, j] = u / max(1, np.linalg.norm(u))
        terms = own - D @ A, P @ own - A, P @ others, P
        objective += np.dot([1, tau, lam, gamma], [np.square(term).sum() for term in terms])
        all_codes[k * m : (k + 1) * m, y == k] = A
        pairs.append((D.T, P))
    means = np.array([all_codes[:, y == label].mean(axis=1) for label in y]).T
    within, between = all_codes - means, means - all_codes.mean(axis=1, keepdims=True)
    objective += mu * (np.square(within).sum() - np.square(between).sum() + np.square(all_codes).sum())
    return *map(np.array, zip(*pairs, strict=True)), objective


def plain_errors(model, X):
    atoms, errors = model.dictionaries_.reshape(-1, X.shape[1]), np.zeros((len(X), len(model.classes_)))
    lasso = Lasso(model.alpha / X.shape[1], fit_intercept=False, tol=1e-12, max_iter=10**6)
    for i, sample in enumerate(map(unit, X)):
        for k, (D, P) in enumerate(zip(model.dictionaries_.mT, model.projections_, strict=True)):
            errors[i, k] = np.square(sample - D @ P @ sample).sum()
        if model.rule == 2:
            codes = lasso.fit(atoms.T, sample).coef_.reshape(len(model.classes_), -1)
            errors[i] += model.code_weight * np.square(codes - model.projections_ @ sample).sum(axis=1)
    return errors


@pytest.mark.parametrize("width", [6, 30, 150], ids=["long classes", "tall", "wide"])
@pytest.mark.parametrize(
    "settings", [{}, {"mu": 0.1}, {"lam": 0.5, "gamma": 0.01}], ids=["DPL", "FDPL", "lam over tau"]
)
def test_rounds_follow_the_definition(device, width, settings):
    X, y = subspaces(UNEQUAL, width)
    first, last = (
        ge.DictionaryPairClassifier(4, max_iter=rounds, device=device, **settings).fit(X, y)
        for rounds in (1, 8)
    )
    pairs = first.dictionaries_, first.projections_
    for objective in last.objectives_[1:]:
        *pairs, expected = plain_round(last, X, y, *pairs)
        assert objective == pytest.approx(expected, rel=1e-8)
    assert distance(last.dictionaries_, pairs[0]) < 1e-7
    assert distance(last.projections_, pairs[1]) < 1e-7


@given(
    st.lists(st.integers(1, 25), min_size=2, max_size=5),
    st.integers(1, 60),
    st.integers(1, 12),
    st.sampled_from([0, 1e-3, 1]),
    st.sampled_from([0, 3e-3, 1]),
)
def test_the_objective_never_rises_and_atoms_stay_short(sizes, width, atoms, mu, lam):
    model = ge.DictionaryPairClassifier(atoms, mu=mu, lam=lam).fit(*subspaces(sizes, width))
    assert len(model.objectives_) == model.n_iter_ == 20
    assert np.diff(model.objectives_).max() < 1e-9
    assert np.linalg.norm(model.dictionaries_, axis=2).max() < 1 + 1e-9


@pytest.mark.parametrize("sizes", [(20, 11), (20, 11, 9)])
@pytest.mark.parametrize("rule", [1, 2])
def test_scores_follow_the_rules(device, rule, sizes):
    X, y = subspaces(sizes, 25)
    model = ge.DictionaryPairClassifier(2, rule=rule, code_weight=0.5, alpha=0.05, device=device).fit(X, y)
    errors = plain_errors(model, X)
    expected = errors[:, 0] - errors[:, 1] if len(sizes) == 2 else -errors
    assert distance(model.decision_function(X), expected) < (1e-9 if rule == 1 else SAME)
    assert np.array_equal(model.predict(X), errors.argmin(axis=1))


@pytest.mark.parametrize("width", [6, 150])
def test_chunks_change_nothing(monkeypatch, width):
    X, y = subspaces((70, *UNEQUAL), width)
    whole = ge.DictionaryPairClassifier(1, max_iter=100).fit(X, y).decision_function(X)
    for module in (chunks, dictionary_pair_training):
        monkeypatch.setattr(module, "budget", lambda device: 1)
    monkeypatch.setattr(dictionary_pair_training, "_PRODUCT_VALUES", 1)
    monkeypatch.setattr(dictionary_pair, "_SCORING_VALUES", 1)
    assert distance(ge.DictionaryPairClassifier(1, max_iter=100).fit(X, y).decision_function(X), whole) < 1e-6


@pytest.mark.parametrize("settings", [{}, {"mu": 0.01}, {"rule": 2}])
def test_digits_are_recognised(settings):
    X, y = load_digits(return_X_y=True)
    model = ge.DictionaryPairClassifier(10, **settings).fit(X[::2], y[::2])
    assert model.score(X[1::6], y[1::6]) > 0.93


@pytest.mark.parametrize("rule", [1, 2])
def test_zero_and_repeated_samples_give_finite_scores(device, rule):
    X, y = subspaces((12, 10, 8, 3), 20)
    X[y == 3], X[y == 2], X[np.argmax(y == 0)] = 0, X[y == 2][0], 0
    model = ge.DictionaryPairClassifier(5, rule=rule, device=device).fit(X, y)
    assert np.isfinite(model.decision_function(X)).all()
    assert not model.decision_function(X[y == 3]).any()
    assert model.score(X[X.any(axis=1)], y[X.any(axis=1)]) == 1
    assert model.decision_function(X[:0]).shape == (0, 4)


def test_float32_tensors_of_any_scale_give_the_same_scores_even_under_autocast(device):
    X, y = subspaces(UNEQUAL, 30)
    expected = ge.DictionaryPairClassifier().fit(X, y).decision_function(X)
    for scale in (1e-25, 1, 1e12):
        rows = torch.tensor(X * scale, dtype=torch.float32, device=device)
        with torch.autocast(device):
            scores = ge.DictionaryPairClassifier().fit(rows, y).decision_function(rows)
        assert (scores.dtype, scores.device) == (rows.dtype, rows.device)
        assert distance(scores, expected) < SAME


def test_a_recipes_classifier_saves_to_the_same_bytes_each_time(tmp_path):
    (tmp_path / "pairs.toml").write_text('classifier = { class = "DictionaryPairClassifier", mu = 0.01 }')
    X, y = subspaces((12, 10, 8), 20)
    names, paths = np.array(["coast", "forest", "street"])[y], [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        model = load_recipe(str(tmp_path / "pairs.toml")).classifier.fit(X, names)
        ge.save(model, path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert np.array_equal(ge.load(paths[0]).decision_function(X), model.decision_function(X))
    assert ge.load(paths[0]).score(X, names) == 1


@pytest.mark.parametrize(
    ("name", "value"), [("n_components", 0), ("tau", 0), ("gamma", 0), ("mu", -1), ("rule", 3), ("alpha", 0)]
)
def test_impossible_settings_are_named_before_the_data_is_read(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ge.DictionaryPairClassifier(**{name: value}).fit(None, None)


def test_a_ridge_lost_in_rounding_is_named():
    X, y = subspaces((30, 30), 3)
    with pytest.raises(ValueError, match="gamma=1e-30 is too small"):
        ge.DictionaryPairClassifier(gamma=1e-30).fit(np.tile(X, 10), y)
