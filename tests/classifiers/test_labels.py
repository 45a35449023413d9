"""Several labels for a sample, and choosing C."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier

import gpuenc as ge
from gpuenc.classifiers.labels import Labels
from gpuenc.classifiers.selection import folds_of
from gpuenc.classifiers.spaces import FeatureSpace, SampleSpace


def problem(classes=4, width=12):
    X, Y = make_multilabel_classification(60, width, n_classes=classes, random_state=0)
    return X / np.linalg.norm(X, axis=1, keepdims=True), Y


@pytest.mark.parametrize(("classes", "width", "weight"), [(4, 12, None), (2, 90, None), (3, 12, "balanced")])
def test_several_labels_give_scikit_learns_model_and_mean_average_precision(classes, width, weight, device):
    X, Y = problem(classes, width)
    theirs = OneVsRestClassifier(svm.LinearSVC(C=3, tol=1e-10, class_weight=weight, dual=False)).fit(X, Y)
    ours = ge.LinearSVC(C=3, tol=1e-7, class_weight=weight, device=device).fit(X, Y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-5)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert ours.score(X, Y) == pytest.approx(average_precision_score(Y, theirs.decision_function(X)))


@pytest.mark.parametrize("kind", [ge.LinearSVC, ge.KernelSVC])
@pytest.mark.parametrize("names", ["ab", "abcd"])
def test_sets_of_names_equal_the_matrix_and_survive_saving(kind, names, tmp_path):
    X, Y = problem(len(names))
    Y[:, 0] = 1  # a label without any negative
    sets = [{name for name, mark in zip(names, row, strict=True) if mark} for row in Y]
    ge.save(kind().fit(X, sets), tmp_path / "m")
    model, expected = ge.load(tmp_path / "m"), kind().fit(torch.tensor(X), torch.tensor(Y))
    assert (list(model.classes_), model.predict(X)[:, 0].all()) == (list(names), True)
    assert_array_equal(model.decision_function(X), expected.decision_function(X))
    assert model.score(X, sets) == model.score(X, Y) == expected.score(X, Y)
    with_unknown = [*sets[:-1], sets[-1] | {"z"}]
    assert model.score(X, with_unknown) == pytest.approx(model.score(X, Y) * len(names) / (len(names) + 1))


def test_dictionary_pairs_refuse_several_labels():
    with pytest.raises(ValueError, match="takes one label for each sample"):
        ge.DictionaryPairClassifier().fit(*problem())


@pytest.mark.parametrize(
    ("model", "width", "classes"),
    [
        *((ge.LinearSVC(tol=1e-7), width, classes) for width, classes in [(8, 3), (80, 2), (80, None)]),
        (ge.KernelSVC(), 8, 3),
        (ge.KernelSVC(), 8, None),
    ],
)
def test_choosing_c_equals_a_grid_search_on_the_same_folds(model, width, classes):
    if classes:
        X, y = make_classification(60, width, n_informative=4, n_classes=classes, flip_y=0.2, random_state=1)
    else:
        X, y = problem(3, width)
    costs, folds = [1e-3, 0.3, 30], folds_of(Labels.of(y))
    search = GridSearchCV(
        model,
        {"C": costs},
        cv=[(np.flatnonzero(~fold), np.flatnonzero(fold)) for fold in folds],
        scoring="balanced_accuracy" if classes else "average_precision",
    ).fit(X, y)
    ours = clone(model).set_params(C=costs).fit(X, y)
    assert_allclose(ours.cv_scores_, search.cv_results_["mean_test_score"])
    assert ours.cv_scores_[costs.index(ours.C_)] == ours.cv_scores_.max() > ours.cv_scores_.min()
    plain = clone(model).set_params(C=ours.C_).fit(X, y)
    assert_allclose(ours.decision_function(X), plain.decision_function(X), atol=1e-6)


def test_one_gram_matrix_serves_all_folds_and_values(monkeypatch, tmp_path):
    grams, build = [], SampleSpace.__init__
    monkeypatch.setattr(SampleSpace, "__init__", lambda *given: grams.append(build(*given)))
    model = ge.LinearSVC(C=(10, 100, 1)).fit(np.repeat(np.eye(2, 20), 5, axis=0), [0] * 5 + [1] * 5)
    ge.save(model, tmp_path / "m")
    assert (len(grams), ge.load(tmp_path / "m").C_, model.cv_scores_.tolist()) == (1, 100, [1, 1, 1])


def test_the_dual_solver_scores_the_folds_as_newtons_method_does(monkeypatch):
    X, Y = problem()
    expected = ge.LinearSVC(C=[0.1, 3]).fit(X, Y).cv_scores_
    monkeypatch.setattr(ge.LinearSVC, "_space_for", lambda *_: None)
    assert_allclose(ge.LinearSVC(C=[0.1, 3]).fit(X, Y).cv_scores_, expected, atol=2e-3)


def test_folds_are_scored_a_bounded_group_of_classes_at_a_time(monkeypatch):
    X, Y = problem()
    expected, sizes, scores = ge.LinearSVC(C=[0.1, 3]).fit(X, Y).cv_scores_, set(), FeatureSpace.scores
    for limit in ("_GROUP_VALUES", "_DUAL_GROUP_VALUES"):
        monkeypatch.setattr(f"gpuenc.classifiers.linear_svc.{limit}", 2 * len(X))
    monkeypatch.setattr(FeatureSpace, "scores", lambda space, w: sizes.add(len(w)) or scores(space, w))
    assert_allclose(ge.LinearSVC(C=[0.1, 3]).fit(X, Y).cv_scores_, expected, atol=2e-3)
    assert max(sizes) == 2


def test_folds_share_out_each_class_but_for_a_lone_sample():
    y = np.repeat([0, 1, 2], [10, 1, 5])
    folds = folds_of(Labels.of(y))
    assert [np.bincount(y[fold]).tolist() for fold in folds] == [[2, 0, 1]] * 5
    assert_array_equal(np.sum(folds, axis=0), y != 1)
    with pytest.raises(ValueError, match="no class has two samples"):
        ge.LinearSVC(C=[1, 2]).fit(np.eye(3), [0, 1, 2])
