import errno
import io
import os
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuenc as ge
from gpuenc.io.datasets import read_dataset
from gpuenc.jobs.evaluate import evaluate
from gpuenc.jobs.fit import fit
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.splits import plan
from gpuenc.recipes.recipe import load_recipe
from tests.fixtures.pictures import TINY, write_classes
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
