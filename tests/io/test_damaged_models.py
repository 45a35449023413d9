"""Files with a right checksum and wrong contents, files past the limits, and seeded mutations."""

import copy
import json
import sys
from functools import cache, reduce
from operator import getitem

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.io import models, schema
from tests.fixtures.networks import small_cnn
from tests.fixtures.pictures import stripes

PICTURES = [stripes(angle, seed, 24) for angle in (0, 45, 90) for seed in range(2)]
SIFT = ge.DenseSIFT(bin_sizes=(3,), append_xy=True)
NETWORK = small_cnn()
DEEP = ge.DeepFeatures(NETWORK, "second", sizes=[24], windows=[24, 8], window_step=8)
SETTINGS = {
    "kdn": (SIFT, 4, ge.KDNFisherVector(4, candidates=3, keep=2, pyramid=[(1, 2)]), ge.LinearSVC()),
    "words": (SIFT, None, ge.BagOfWords(4, assignment="soft"), ge.KernelSVC()),
    "llc": (SIFT, ge.PCA(4, whiten=True), ge.LLC(4, neighbors=2), ge.LinearSVC()),
    "mop": (DEEP, None, ge.MOP(ge.VLAD(2), pca=3, reduce=3), ge.LinearSVC()),
    "mpp": (DEEP, 3, ge.MPP(ge.SparseFisherVector(3, neighbors=2)), ge.LinearSVC()),
}
ENCODER = ("steps", 0, "tuple", 1)
ODD_VALUES = [
    None,
    True,
    0,
    1,
    -1,
    5,
    10**9,
    10**30,
    1e-300,
    0.5,
    np.nan,
    "",
    "x",
    [],
    [1],
    {},
    {"class": "PCA"},
]
ARRAY_FAULTS = [
    lambda array: array[:1],
    lambda array: array[:0],
    lambda array: array[..., :-1],
    lambda array: np.concatenate([array, array]),
    lambda array: array[None],
    lambda array: array.ravel()[0],
    lambda array: array.astype(np.int8),
    lambda array: array.astype(np.float16),
    lambda array: array * 0,
    lambda array: -array,
    lambda array: array * 1e-38,
    lambda array: array * 1e14,
    lambda array: array * 1e37,
    lambda array: array * np.nan,
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::gpuenc.errors.SmallImageWarning")


@cache
def fitted(name):
    features, pca, encoder, classifier = copy.deepcopy(SETTINGS[name])
    images = ge.ImageEncoder(features, pca=pca, encoder=encoder, random_state=np.random.RandomState(0))
    return make_pipeline(images, classifier).fit(PICTURES, [0, 0, 1, 1, 2, 2])


def contents(name):
    arrays = {}
    return schema.describe(fitted(name), arrays), arrays


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write(path, description, arrays):
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    header = {"format": 1, "model": description, "checksum": models._checksum(description, arrays)}
    safetensors.numpy.save_file(arrays, path, {"gpuenc": json.dumps(header)})


def load(path, name):
    return ge.load(path, device="cpu", backbone=NETWORK if SETTINGS[name][0] is DEEP else None)


def places_in(data, place=()):
    members = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    return [inner for key, part in members for inner in [(*place, key), *places_in(part, (*place, key))]]


def is_refused(path, name):
    """An edit may leave another sound model. That one must run on the bounds-checked torch bodies too."""
    try:
        model = load(path, name)
        apply = getattr(model, "decision_function", None) or model.transform
        result = apply(PICTURES[:2])
    except ValueError:
        return True
    with ge.use_backend("torch"):
        assert apply(PICTURES[:2]).shape == result.shape
    assert not np.isnan(result).any()
    return False


@pytest.mark.parametrize("name", SETTINGS)
def test_changed_bytes_and_cut_files_give_an_error_or_the_right_scores(name, path, rng):
    ge.save(fitted(name), path)
    good, expected, refused = path.read_bytes(), fitted(name).decision_function(PICTURES), 0
    for trial in range(40):
        place = rng.integers(len(good))
        patch = rng.bytes(rng.integers(1, 5))
        edits = [
            good[:place],
            good[:place] + patch + good[place:],
            good[:place] + patch + good[place + len(patch) :],
        ]
        path.write_bytes(edits[trial % 3] if trial else good)
        try:
            model = load(path, name)
        except ValueError as error:
            refused += str(error).startswith(f"cannot load {path}")
        else:
            assert_array_equal(model.decision_function(PICTURES), expected)
    assert 37 <= refused < 40


@pytest.mark.parametrize("name", SETTINGS)
def test_header_edits_give_an_error_or_a_working_model(name, path, rng):
    original, arrays = contents(name)
    places, outcomes = places_in(original), set()
    for _ in range(80):
        description = copy.deepcopy(original)
        (*parents, key), donor = (places[place] for place in rng.integers(len(places), size=2))
        holder, kind = reduce(getitem, parents, description), rng.integers(4)
        if kind == 0:
            del holder[key]
        else:
            holder[key] = (
                reduce(getitem, donor, original) if kind == 1 else ODD_VALUES[rng.integers(len(ODD_VALUES))]
            )
        write(path, description, arrays)
        outcomes.add(is_refused(path, name))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", SETTINGS)
def test_array_edits_give_an_error_or_a_working_model(name, path, rng):
    description, arrays = contents(name)
    unused = ("random_state", "explained_variance_ratio_")
    for key in (key for key in arrays if not any(word in key for word in unused)):
        for fault in rng.choice(ARRAY_FAULTS, 4, replace=False):
            write(path, description, arrays | {key: (changed := fault(arrays[key]))})
            assert is_refused(path, name) or changed.shape == arrays[key].shape, key


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("encoder_", "n_features_in_"), 5, r"encoder_ is not .*\(4, 6\), which does not fit .* = 5"),
        (("encoder_", "mixture_", "n_features_in_"), 7, r"mixture_ is not .*means_ has shape \(4, 6\)"),
        (("encoder_", "candidates"), 9, "candidates=9 must not be more than n_components=4"),
        (
            ("features_", "append_xy"),
            False,
            "pca_ gives rows of width 4, but the KDNFisherVector after it takes 6",
        ),
        (("features_", "color"), True, "features_ gives rows of width 384, but the PCA after it takes 128"),
        (("pca_",), {"class": "KMeans"}, "pca_ must hold a PCA, not a KMeans"),
        (("random_state", "generator", "tuple", 2), 10**9, "position must be between"),
        (("random_state", "generator", "tuple", 2), -1, "position must be between"),
    ],
)
def test_the_part_at_fault_is_named(place, value, message, path):
    description, arrays = contents("kdn")
    reduce(getitem, ENCODER + place[:-1], description)[place[-1]] = value
    write(path, description, arrays)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        ge.load(path)


def test_limits_are_checked_before_the_contents(path):
    path.write_bytes((models.MAX_HEADER + 1).to_bytes(8, "little") + b"{")
    with pytest.raises(ValueError, match=r"header is too large.*limit is 16,777,216"):
        ge.load(path)
    for shape, message in (((1,) * 5, "5 axes"), ((0, 2**40), "limit is 17,179,869,184 values")):
        write(path, None, {"big": np.empty(shape)})
        with pytest.raises(ValueError, match=f"array big has .*{message}"):
            ge.load(path)
    write(path, {"objects": [{"array": "a"}] * 2}, {"a": np.ones(3)})
    with pytest.raises(ValueError, match="damaged"):
        ge.load(path)


def test_a_model_that_could_not_be_loaded_is_not_saved(path, monkeypatch):
    model = copy.deepcopy(fitted("kdn"))
    model[0].encoder_.directions_ = np.ones((4, 5))
    with pytest.raises(ValueError, match=r"cannot save .*directions_ has shape \(4, 5\)"):
        ge.save(model, path)
    monkeypatch.setattr(models, "MAX_HEADER", 100)
    with pytest.raises(ValueError, match=r"cannot save .*header is too large"):
        ge.save(fitted("kdn"), path)
    assert not path.exists()


def test_settings_that_only_the_next_fit_reads_do_not_keep_a_model_shut(path, rng, monkeypatch):
    sets = rng.normal(size=(2, 30, 3))
    model = ge.VLAD(2).fit(sets).set_params(n_clusters=9, engine="faiss")
    monkeypatch.setitem(sys.modules, "faiss", None)
    ge.save(model, path)
    assert ge.load(path).engine == "faiss"
    assert_array_equal(ge.load(path).transform(sets), model.transform(sets))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (ge.VLAD(2, assignment="soft", sigma=1.0), {"assignment": "hard"}),
        (ge.VLAD(2, power=8, n_samples=10**20), {}),
        (ge.BagOfWords(2, assignment="soft", sigma=1e16), {}),
        (ge.LLC(6), {"n_clusters": 2}),
        (ge.KDNFisherVector(4, candidates=3, keep=2), {"n_components": 2, "n_samples": None}),
        (ge.PCA(2, whiten=True, regularization=1e20), {"n_components": 0.9}),
        (ge.LinearSVC(C=1e20, random_state=2**64 - 1), {"max_iter": 1e4}),
        (ge.KernelSVC(tol=10), {}),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_model_that_works_is_saved_and_opened_whatever_its_settings(model, changes, path, rng):
    X = rng.random((12, 10, 3) if hasattr(model, "encode") else (12, 3))
    ge.save(model.fit(X, np.arange(12) % 3).set_params(**changes), path)
    loaded, method = ge.load(path), "transform" if hasattr(model, "transform") else "decision_function"
    assert loaded.get_params() == model.get_params()
    assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))


def test_the_parts_for_the_next_fit_do_not_keep_a_model_shut(path):
    model = copy.deepcopy(fitted("kdn")[0]).set_params(encoder__n_components=2)
    model.encoder_.set_params(n_components=7)
    ge.save(model, path)
    assert ge.load(path).encoder.n_components == 2
    assert_array_equal(ge.load(path).transform(PICTURES), model.transform(PICTURES))
