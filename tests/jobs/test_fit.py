import errno
import io
import os
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.base import clone

import gpuenc as ge
from gpuenc.io.datasets import read_dataset
from gpuenc.jobs.evaluate import evaluate
from gpuenc.jobs.fit import fit
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.splits import plan
from gpuenc.recipes.recipe import load_recipe
from tests.fixtures.pictures import TINY, stripes, write_classes
from tests.jobs.test_evaluate import spy


def recipe(*overrides):
    return load_recipe("fisher", (*TINY, *overrides))


@pytest.fixture
def data(tmp_path):
    return read_dataset(write_classes(tmp_path))


@pytest.fixture
def spill(monkeypatch):
    return lambda: monkeypatch.setattr("gpuenc.jobs.fit.VALUES_IN_MEMORY", 0)


@pytest.mark.parametrize("overrides", [[], ["reduce=5"], ["reduce=5", "classifier=none"]])
def test_vectors_on_disk_give_the_same_model_despite_skipped_items(data, spill, monkeypatch, overrides):
    for place in (0, 7, 17):
        os.truncate(data.items[place], 20)
    expected = fit(recipe(*overrides), data, 0, Monitor())
    spill()
    maps = []
    monkeypatch.setattr(np, "memmap", lambda *given, real=np.memmap: maps.append(1) or real(*given))
    model = fit(recipe(*overrides), data, 0, monitor := Monitor())
    assert (len(maps), len(monitor.skipped)) == (1, 3)
    method = "decision_function" if hasattr(model, "classes_") else "transform"
    assert_allclose(*(getattr(each, method)(data.items[1:7]) for each in (model, expected)), atol=1e-4)


def test_too_little_disk_is_refused_before_encoding(data, spill, monkeypatch):
    spill()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    monkeypatch.delattr(ge.ImageEncoder, "_encode")
    with pytest.raises(ValueError, match="GB free; set TMPDIR"):
        fit(recipe(), data, 0, Monitor())


def test_a_disk_that_fills_up_later_is_named_too(data, spill, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left")

    spill()
    monkeypatch.setattr("tempfile.TemporaryFile", Full)
    with pytest.raises(ValueError, match=r"took no more \(no space left\); set TMPDIR"):
        fit(recipe(), data, 0, Monitor())


@pytest.mark.parametrize("overrides", [[], ["classifier=none"]])
def test_the_reduction_is_fitted_on_a_sample_and_says_what_that_costs(data, monkeypatch, capsys, overrides):
    monkeypatch.setattr("gpuenc.jobs.fit.VECTORS_TO_REDUCE", 8)
    shapes = []
    spy(monkeypatch, ge.PCA, "fit", lambda rows: shapes.append(rows.shape))
    model = fit(recipe("reduce=12", *overrides), data, 0, Monitor())
    assert (shapes[-1], model[:2].transform(data.items).shape) == ((8, 16), (18, 7))
    assert "reduce keeps 7 components, not 12" in capsys.readouterr().err


def test_a_misspelt_class_weight_is_refused_before_any_recipe_is_fitted(data, monkeypatch):
    monkeypatch.delattr(ge.ImageEncoder, "fit")
    wrong = recipe("classifier.class_weight.acros=2")
    with pytest.raises(ValueError, match="class_weight names 'acros'"):
        fit(wrong, data, 0, Monitor())
    with pytest.raises(ValueError, match="class_weight names 'acros'"):
        evaluate([recipe(), wrong], plan(data, None, 2, range(1), Monitor()), Monitor())


def test_the_weight_of_a_class_that_could_not_be_read_is_dropped(data):
    for item in data.items[:6]:
        os.truncate(item, 0)
    model = fit(recipe("classifier.class_weight={across=2, upright=3}"), data, 0, Monitor())
    assert (list(model.classes_), model[-1].class_weight) == (["slanted", "upright"], {"upright": 3})


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_picture_without_descriptors_does_not_shift_the_classifier(data, spill, on_disk):
    Image.fromarray(stripes(0, 0, side=8)).save(data.items[2])
    if on_disk:
        spill()
    with pytest.warns(ge.errors.SmallImageWarning):
        model = fit(recipe(), data, 0, monitor := Monitor())
    others = data.take(place for place in range(len(data)) if place != 2)
    expected = clone(model[-1]).fit(model[0].transform(others.items), others.labels)
    assert_allclose(model[-1].intercept_, expected.intercept_, atol=1e-2)
    assert list(monitor.warnings) == ["vectors of zeros are not trained on: across/2.png"]


def test_classes_without_a_usable_image_are_named_if_only_one_is_left(data):
    for item, label in zip(data.items, data.labels, strict=True):
        if label != "upright":
            os.truncate(item, 0)
    with pytest.raises(ValueError, match=r"unreadable or has a vector of zeros: across, slanted$"):
        fit(recipe(), data, 0, Monitor())
