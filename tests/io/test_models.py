import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuenc as ge
from gpuenc.estimator import Estimator
from gpuenc.io import models, schema
from tests.fixtures.pictures import stripes

ROWS = np.random.default_rng(0).normal(size=(30, 6)).astype(np.float32)
CLASSES = np.arange(30) % 3
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(model, path):
    ge.save(model, path)
    return ge.load(path)


def striped_model(device="auto"):
    encoder = ge.ImageEncoder(
        features=ge.DenseSIFT(step=4, bin_sizes=(4,)),
        pca=4,
        encoder=ge.FisherVector(n_components=1, pyramid=[(1, 1), (2, 1)]),
        random_state=0,
        device=device,
    )
    pictures = [stripes(angle, seed) for angle in (0, 90) for seed in range(4)]
    return make_pipeline(encoder, ge.LinearSVC(C=10)).fit(pictures, ["across"] * 4 + ["upright"] * 4)


def test_a_pipeline_comes_back_with_its_parameters_and_results(path):
    model, pictures = striped_model(), [stripes(0, 9), stripes(90, 9)]
    loaded = reloaded(model, path)
    assert_array_equal(loaded.decision_function(pictures), model.decision_function(pictures))
    assert repr(clone(loaded)) == repr(model)
    assert loaded[0].encoder.pyramid == [(1, 1), (2, 1)]


def test_the_same_fit_gives_the_same_bytes_and_so_does_saving_again(path):
    files = []
    for model in (striped_model, striped_model, lambda: ge.load(path)):
        ge.save(model(), path)
        files.append(path.read_bytes())
    assert files[0] == files[1] == files[2]


def test_the_device_is_chosen_on_loading(path):
    assert reloaded(striped_model("cpu"), path)[0].device == "auto"
    assert b"device" not in path.read_bytes()
    assert [step.device for step in ge.load(path, device="cpu")] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    "names",
    [
        np.array(["a", "猫", "=1+1"]),
        np.array(["a", "bb", "c"], object),
        np.array([-1, 5, 2**40]),
        np.array([1.0, 2.0, 3.0]),
        np.array([True, False, True]),
    ],
)
def test_labels_keep_their_type(path, names):
    model = ge.LinearSVC(class_weight={names[0]: 2}).fit(ROWS, names[CLASSES])
    loaded = reloaded(model, path)
    assert_array_equal(loaded.predict(ROWS), model.predict(ROWS), strict=True)
    assert loaded.class_weight == model.class_weight


def test_tensors_and_generators_may_be_parameters(path):
    means = torch.from_numpy(ROWS)[:4:2]
    model = ge.GaussianMixture(2, means_init=means, random_state=np.random.RandomState(3)).fit(ROWS)
    loaded = reloaded(model, path)
    assert_array_equal(loaded.means_init, means)
    assert_equal(loaded.random_state.get_state(), model.random_state.get_state())
    assert loaded.score(ROWS) == model.score(ROWS)


def test_every_public_estimator_is_in_the_class_table():
    public = {name: getattr(ge, name) for name in ge.__all__}
    estimators = {
        name for name, kind in public.items() if isinstance(kind, type) and issubclass(kind, Estimator)
    }
    assert estimators == set(schema.CLASS_NAMES) - {"Pipeline"}


def test_foreign_and_unfitted_estimators_are_not_saved(path):
    with pytest.raises(TypeError, match="StandardScaler, which cannot be saved"):
        ge.save(make_pipeline(StandardScaler(), ge.LinearSVC()).fit(ROWS, CLASSES), path)
    with pytest.raises(NotFittedError):
        ge.save(ge.LinearSVC(), path)
    assert not list(path.parent.iterdir())


def test_a_damaged_file_gives_an_error_or_the_right_model(path):
    model = ge.LinearSVC().fit(ROWS, CLASSES)
    ge.save(model, path)
    good, messages = path.read_bytes(), []
    damaged = [good[:length] for length in (0, 7, 100, len(good) - 1)]
    damaged += [good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :] for place in range(len(good))]
    for content in damaged:
        path.write_bytes(content)
        try:
            assert_array_equal(ge.load(path).decision_function(ROWS), model.decision_function(ROWS))
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith(f"cannot load {path}") for message in messages)


def header(model):
    return {"gpuenc": json.dumps({"format": 1, "model": model, "checksum": models._checksum(model, {})})}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a gpuenc model"),
        ({"gpuenc": '{"format": 2}'}, "format 2"),
        (header({"class": "pathlib.Path"}), "class must be one of"),
        (header({"class": "LinearSVC", "__class__": 1}), "no parameter '__class__'"),
    ],
)
def test_other_safetensors_files_are_refused(path, metadata, message):
    safetensors.numpy.save_file({}, path, metadata)
    with pytest.raises(ValueError, match=message):
        ge.load(path)


def test_a_model_in_format_1_still_opens():
    """The stored file is `striped_model()`. It must never be written again."""
    model, pictures = ge.load(FORMAT_1), [stripes(0, 9), stripes(90, 9)]
    assert model.predict(pictures).tolist() == ["across", "upright"]
    assert_allclose(model.decision_function(pictures), [-0.9591, 1.1085], atol=1e-3)
