"""MOP and MPP, and the recipes on deep features."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import sklearn.decomposition
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuenc as ge
from gpuenc.io.datasets import Dataset
from gpuenc.jobs.fit import fit_classifier
from gpuenc.jobs.monitor import Monitor
from gpuenc.recipes.catalog import recipe_text
from gpuenc.recipes.recipe import load_recipe
from tests.fixtures.pictures import stripes
from tests.references import SAME, distance

SCALES = np.array([64] + [32] * 6 + [16] * 15, np.float32)
ENCODERS = [ge.MOP(ge.VLAD(3), pca=4, reduce=5), ge.MPP(ge.FisherVector(3, improved=False))]


@pytest.fixture
def sets(rng):
    """Twelve images whose rows are in no order of scale."""
    scales = np.concatenate([rng.permutation(SCALES) for _ in range(12)])
    values = (rng.normal(size=(len(scales), 7)) + np.log(scales)[:, None]).astype(np.float32)
    return ge.Descriptors(values, np.arange(13) * len(SCALES), rng.random((len(scales), 2)), scales)


@pytest.fixture(params=ENCODERS, ids=lambda encoder: type(encoder).__name__)
def unfitted(request, device):
    return clone(request.param).set_params(random_state=0, device=device)


def level(sets, scale):
    return sets.values[sets.scales == scale].view(len(sets), -1, 7).double().numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_mpp_is_the_root_of_the_average_of_unit_fisher_vectors(sets, device):
    encoder = ge.MPP(ge.FisherVector(3, improved=False), random_state=0, device=device).fit(sets)
    model = encoder.encoder_.mixture_
    mixture = model.weights_, model.means_, model.covariances_
    vectors = [
        unit(ge.functional.fisher_vector(level(sets, s), *mixture, improved=False)) for s in (64, 32, 16)
    ]
    average = np.mean(vectors, axis=0)
    assert distance(encoder.transform(sets), unit(np.sign(average) * np.abs(average) ** 0.5)) < SAME


def test_mop_joins_the_whole_image_and_a_vlad_for_each_window(sets, device):
    encoder = ge.MOP(ge.VLAD(3), pca=4, random_state=0, device=device).fit(sets)
    expected = [unit(level(sets, 64)[:, 0])]
    for scale, inner in zip((32, 16), encoder.encoders_[1:], strict=True):
        rows = sklearn.decomposition.PCA(4).fit_transform(level(sets, scale).reshape(-1, 7))
        expected.append(ge.functional.vlad(rows.reshape(12, -1, 4), inner.kmeans_.cluster_centers_))
    assert distance(encoder.transform(sets), np.hstack(expected) / 3**0.5) < SAME


def test_mop_keeps_what_few_images_span(sets):
    whole, reduced = (
        ge.MOP(ge.VLAD(3), reduce=size, random_state=0).fit_transform(sets) for size in (None, 4096)
    )
    assert (whole.shape[1], reduced.shape[1]) == (7 + 2 * 21, 7 + 2 * 11)
    assert_allclose(torch.pdist(reduced), torch.pdist(whole), atol=1e-5)
    assert ge.MOP(ge.VLAD(3), whole_image=False).fit(sets).dimension == 3 * 21


def test_a_vector_depends_on_its_own_rows_alone(unfitted, sets):
    encoder = unfitted.set_params(encoder__pyramid=[(1, 2)]).fit(sets)
    uneven = replace(sets, offsets=[0, 0, 1, 5, 100, len(sets.values)])
    vectors = encoder.transform(uneven)
    assert vectors.shape == (5, encoder.dimension)
    assert vectors.any(dim=1).tolist() == [False, True, True, True, True]
    assert distance(vectors, torch.cat([encoder.transform(uneven[[place]]) for place in range(5)])) < SAME


def test_a_seed_gives_the_same_bytes_and_a_model_that_loads(unfitted, sets, tmp_path, device):
    for name in ("first", "second"):
        ge.save(unfitted.fit(sets), tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert_array_equal(ge.load(tmp_path / "first", device=device).transform(sets), unfitted.transform(sets))


def test_missing_or_strange_scales_are_named(unfitted, sets):
    with pytest.raises(ValueError, match="needs scales"):
        unfitted.fit(list(sets))
    with pytest.raises(ValueError, match="at most 64 distinct scales, not 264"):
        unfitted.fit(replace(sets, scales=np.arange(264)))


def test_mop_refuses_scales_that_it_has_no_level_for(sets):
    with pytest.raises(ValueError, match=r"scales \[8.0\], but the fit saw only"):
        ge.MOP(ge.VLAD(3)).fit(sets).transform(replace(sets, scales=sets.scales / 2))
    with pytest.raises(ValueError, match="needs windows beside the whole image"):
        ge.MOP().fit(replace(sets, scales=sets.scales * 0))


def kdn_swap(name):
    """The override that the recipe's own comment gives."""
    return shlex.split(re.search(r"For KDN-FV: --set (.*)", recipe_text(name))[1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "kdn", "smaller"),
    [
        ("fv-cnn", True, ["features.sizes=[64, 48]", "encoder.n_components=20"]),
        ("mpp-cnn", True, ["features.sizes=[64, 96]", "pca=8", "encoder.encoder.n_components=20"]),
        (
            "mop-cnn",
            True,
            ["features.sizes=[64]", "features.windows=[64, 32]", "encoder.encoder.n_components=20"],
        ),
        (
            "mop-cnn",
            False,
            ["features.sizes=[64]", "features.windows=[64, 32]", "encoder.encoder.n_clusters=2"],
        ),
        ("dino-vlad", False, ["features.sizes=[42]", "encoder.n_clusters=2"]),
    ],
)
def test_recipes_fit_on_a_few_images_and_one_setting_swaps_in_kdn(name, kdn, smaller, tmp_path):
    swap = kdn_swap(name) if kdn else []
    load_recipe(name, swap)
    pictures, labels = [stripes(angle, seed) for angle in (0, 90) for seed in range(3)], list("aaabbb")
    data = Dataset(list("012345"), pictures, labels)
    ge.save(fit_classifier(load_recipe(name, swap + smaller), data, 0, Monitor()), tmp_path / "model")
    model = ge.load(tmp_path / "model")
    assert model.predict(pictures).tolist() == labels
    assert (len(swap), b"directions_" in (tmp_path / "model").read_bytes()) == (kdn, kdn)
