import numpy as np
import pytest
import torch
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

import gpuenc as ge
from gpuenc.classifiers import kernel_svc

TERMS = {
    "intersection": np.minimum,
    "chi2": lambda a, b: 2 * a * b / np.where(a + b > 0, a + b, 1),
    "hellinger": lambda a, b: np.sqrt(a * b),
}


def histograms(rng, classes, count=90):
    labels = np.arange(count) % classes
    counts = rng.poisson(rng.uniform(0.2, 3, (classes, 20))[labels])
    return (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32), labels


@pytest.mark.parametrize("min_threaded", [0, 1000], ids=["threads", "serial"])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kernel", TERMS)
def test_scores_are_those_of_one_svc_for_each_class(rng, device, kernel, classes, min_threaded, monkeypatch):
    monkeypatch.setattr(kernel_svc, "_MIN_THREADED", min_threaded)
    x, y = histograms(rng, classes)
    gram = np.array([TERMS[kernel](row, x[:60]).sum(axis=1) for row in x.astype(float)])
    reference = OneVsRestClassifier(SVC(C=10, kernel="precomputed", tol=1e-6)).fit(gram[:60], y[:60])
    model = ge.KernelSVC(10, kernel=kernel, tol=1e-6, device=device).fit(x[:60], y[:60])
    np.testing.assert_allclose(model.decision_function(x), reference.decision_function(gram), atol=1e-4)
    assert np.array_equal(model.predict(x), reference.predict(gram))
    assert len(model.support_vectors_) == len({i for svc in reference.estimators_ for i in svc.support_})


def test_a_saved_model_keeps_its_text_labels(rng, tmp_path):
    x, y = histograms(rng, 3)
    names = np.array(["coast", "forest", "street"])[y]
    model = ge.KernelSVC(10).fit(x, names)
    ge.save(model, tmp_path / "model.safetensors")
    loaded = ge.load(tmp_path / "model.safetensors")
    assert np.array_equal(loaded.decision_function(x), model.decision_function(x))
    assert loaded.score(x, names) > 0.9


def test_tensors_give_tensors_even_under_autocast(rng, device):
    x, y = (torch.tensor(array, device=device) for array in histograms(rng, 3))
    model = ge.KernelSVC(10, kernel="hellinger").fit(x, y)
    with torch.autocast(device):
        scores = model.decision_function(x)
    assert torch.equal(scores, model.decision_function(x))
    assert torch.equal(model.predict(x), scores.argmax(dim=1))
    assert model.decision_function(x[:0]).shape == (0, 3)


def test_chi2_names_a_negative_row(rng):
    x, y = histograms(rng, 2)
    model = ge.KernelSVC(kernel="chi2").fit(x, y)
    x[7, 3] = -1
    for call in (model.score, model.fit):
        with pytest.raises(ValueError, match="row 7"):
            call(x, y)


@pytest.mark.parametrize(("name", "value"), [("kernel", "rbf"), ("C", 0), ("tol", -1)])
def test_impossible_settings_are_named_before_the_data_is_read(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ge.KernelSVC(**{name: value}).fit(None, None)
