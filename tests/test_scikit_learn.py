"""Row estimators behave as scikit-learn's own do."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuenc as ge

# Each estimator, with one of its parameters, a poor value for it, and a good one.
ESTIMATORS = [
    (ge.PCA(), "n_components", 1, 4),
    (ge.KMeans(random_state=0), "n_clusters", 1, 5),
    (ge.GaussianMixture(2, random_state=0), "n_components", 1, 5),
    (ge.LinearSVC(), "C", 1e-6, 10),
    (ge.KernelSVC(), "C", 1e-6, 10),
]
VARIANTS = [
    ge.DictionaryLearning(2, max_iter=3),
    ge.DictionaryPairClassifier(1, max_iter=5),
    ge.PCA(whiten=True),
    ge.KernelSVC(kernel="chi2"),
    ge.KernelSVC(kernel="hellinger"),
]


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@parametrize_with_checks([row[0] for row in ESTIMATORS] + VARIANTS)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("estimator", "name", "poor", "good"), ESTIMATORS, ids=str)
def test_a_grid_search_over_a_pipeline_survives_pickling_and_cloning(estimator, name, poor, good):
    X, y = make_blobs([90, 30, 15, 15, 15], n_features=6, cluster_std=2.5, random_state=0)
    needs_head = hasattr(estimator, "transform") and not is_classifier(estimator)
    pipeline = make_pipeline(MinMaxScaler(clip=True), estimator, *[ge.LinearSVC(C=10)] * needs_head)
    key = f"{pipeline.steps[1][0]}__{name}"
    search = GridSearchCV(pipeline, {key: [poor, good]}, cv=3, error_score="raise").fit(X, y)
    assert search.best_params_ == {key: good}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))

    fresh = clone(search.best_estimator_)
    with pytest.raises(NotFittedError):
        fresh[-1].predict(X)
    np.testing.assert_array_equal(fresh.fit(X, y).predict(X), search.predict(X))
