"""What holds for every encoder."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.encoders.base import Encoder
from tests.references import SAME, distance

ENCODERS = [
    ge.FisherVector(6),
    ge.KDNFisherVector(6, candidates=4, keep=3),
    ge.SparseFisherVector(6, neighbors=2),
    ge.LocalGaussians(6, neighbors=2),
    ge.BagOfWords(6),
    ge.VLAD(6),
    ge.LLC(6, neighbors=3),
    ge.SparseCoding(6, max_iter=3),
    ge.SparseCoding(6, regularizer="laplacian", max_iter=3, tol=1e-9),
    ge.SparseCoding(6, regularizer="hessian", max_iter=3, tol=1e-9),
]


@pytest.fixture(params=ENCODERS, ids=lambda encoder: type(encoder).__name__)
def unfitted(request, device):
    return clone(request.param).set_params(pyramid=None, random_state=0, device=device)


@pytest.fixture
def sets(rng):
    """Whole numbers like SIFT's, in rows of norm about 512, which every type holds exactly."""
    return rng.integers(0, 222, size=(3, 80, 16)).astype(np.float32)


@pytest.fixture
def encoder(unfitted, sets):
    return unfitted.fit(sets)


def test_every_public_encoder_is_listed():
    public = {
        kind
        for name in ge.__all__
        if isinstance(kind := getattr(ge, name), type) and issubclass(kind, Encoder)
    }
    assert public == {type(encoder) for encoder in ENCODERS} | {
        ge.MOP,
        ge.MPP,
    }


def test_every_form_of_the_sets_agrees(encoder, sets, tmp_path):
    np.save(tmp_path / "sets.npy", sets)
    forms = [
        list(sets),
        ge.Descriptors.from_list(sets),
        torch.tensor(sets),
        sets.astype(np.uint8),
        sets.astype(np.float16),
        sets.astype(np.float64),
        sets.astype(">f4"),
        torch.tensor(sets).bfloat16(),
        np.asfortranarray(sets),
        sets.repeat(2, axis=2)[..., ::2],
        sets[:, ::-1],
        [torch.tensor(x.T.copy()).T for x in sets],
        np.load(tmp_path / "sets.npy", mmap_mode="r"),
    ]
    expected = encoder.transform(sets)
    assert expected.shape == (3, encoder.dimension)
    assert [distance(encoder.transform(form), expected) < SAME for form in forms] == [True] * len(forms)


def test_tensors_give_tensors_on_their_device(encoder, sets, device):
    assert isinstance(encoder.transform(list(sets)), np.ndarray)
    for home in {"cpu", device}:
        assert encoder.transform([torch.tensor(x, device=home) for x in sets]).device.type == home
        assert encoder.transform(ge.Descriptors.from_list(sets).to(home)).device.type == home


def test_iterators_and_empty_lists(unfitted, sets):
    np.testing.assert_array_equal(unfitted.fit_transform(iter(sets)), unfitted.transform(sets))
    assert unfitted.transform([]).shape == (0, unfitted.dimension)


def test_sets_of_five_none_and_one_rows(encoder, sets):
    parts = [sets[0, :5], sets[0, :0], sets[1, :1]]
    vectors = encoder.transform(parts)
    assert vectors.any(axis=1).tolist() == [True, False, True]
    assert distance(vectors, np.vstack([encoder.transform([x]) for x in parts])) < SAME


def test_a_set_among_70_000_gets_its_own_vector(encoder, rng):
    many = rng.integers(0, 222, size=(70_000, 2, 16)).astype(np.float32)
    places = [0, 65_535, 65_536, 69_999]
    assert distance(encoder.transform(many)[places], encoder.transform(many[places])) < SAME


def test_small_batches_give_the_same_vectors(encoder, sets, monkeypatch):
    expected = encoder.transform(sets)
    monkeypatch.setattr("gpuenc.encoders.base.batch_budget", lambda device: 1)
    assert distance(encoder.transform(sets), expected) < SAME


def test_far_from_the_origin_float32_agrees_with_float64(unfitted, rng):
    sets = rng.normal(1e4, size=(3, 80, 16)).astype(np.float32)
    assert distance(unfitted.fit(sets).transform(sets), unfitted.transform(sets.astype(float))) < SAME


def test_a_far_descriptor_gives_a_finite_vector(encoder, sets):
    sets[0, 0] += 1000 * sets.std()
    assert np.isfinite(encoder.transform(sets)).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_degenerate_data_gives_finite_vectors(unfitted, sets):
    sets[:, ::4] = 0
    for data in (sets, sets[:, :2].repeat(10, axis=1)[:1]):
        assert np.isfinite(unfitted.fit(data).transform(sets)).all()


@pytest.mark.parametrize("backend", ["torch", None])
def test_the_callers_precision_settings_change_nothing(encoder, sets, device, backend, monkeypatch):
    expected = encoder.transform(sets)
    monkeypatch.setenv("GPUENC_BACKEND", backend or "")
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            assert distance(encoder.transform(sets), expected) < SAME
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_seed_gives_the_same_bytes_and_a_model_that_loads(unfitted, sets, tmp_path, device):
    for name in ("first", "second"):
        ge.save(unfitted.set_params(n_samples=200).fit(sets), tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    for copy in (ge.load(tmp_path / "first", device=device), pickle.loads(pickle.dumps(unfitted))):
        np.testing.assert_array_equal(copy.transform(sets), unfitted.transform(sets))


def test_cross_validation_keeps_positions(unfitted, rng):
    labels, positions = np.arange(20) % 2, rng.random((20, 60, 2))
    sets = rng.normal(size=(20, 60, 4))
    model = make_pipeline(unfitted.set_params(pyramid=[(1, 2)]), ge.LinearSVC())
    scores = cross_val_predict(
        model, ge.Descriptors.from_list(sets, positions), labels, cv=2, method="decision_function"
    )
    first, second = (
        ge.Descriptors.from_list(sets[half], positions[half]) for half in (slice(10), slice(10, 20))
    )
    assert distance(scores[:10], model.fit(second, labels[10:]).decision_function(first)) < SAME


def test_errors_name_their_cause(unfitted, sets):
    with pytest.raises(NotFittedError):
        unfitted.transform(sets)
    with pytest.raises(ValueError, match=r"6.*only 4"):
        unfitted.fit(sets[:1, :4])
    with pytest.raises(ValueError, match=r"\(240, 15\).*\(N, 16\)"):
        unfitted.fit(sets).transform(sets[..., :15])
    for bad in (np.nan, -np.inf):
        spoilt = sets.copy()
        spoilt[2, 7, 3] = bad
        for method in (unfitted.fit, unfitted.transform):
            with pytest.raises(ValueError, match=r"item 2.*row 7"):
                method(spoilt)
    unfitted.set_params(pyramid=[(2, 2)])
    with pytest.raises(ValueError, match="pyramid needs positions"):
        unfitted.fit(sets)
    with pytest.raises(ValueError, match=r"\[0, 1\].*item 0"):
        unfitted.fit(ge.Descriptors.from_list(sets, sets[..., :2]))
