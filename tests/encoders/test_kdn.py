"""KDN-FV and the other local Fisher vectors against float64 loops."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.base import clone

import gpuenc as ge
from gpuenc.codebooks import directions as directions_module
from gpuenc.codebooks.directions import principal_directions
from gpuenc.codebooks.mixture import Mixture
from tests import references
from tests.kernels.test_subset import peel_and_swap
from tests.references import SAME, distance, draw, random_mixture, squared_distances, unit

LOCAL_ENCODERS = [
    ge.KDNFisherVector(8, candidates=5, keep=3, keep_best=True),
    ge.SparseFisherVector(8, neighbors=3),
    ge.LocalGaussians(8, neighbors=3),
]


def log_joints(x, weights, means, variances):
    x, weights, means, variances = (np.asarray(a, float) for a in (x, weights, means, variances))
    squares = np.array([((row - means) ** 2 / variances).sum(axis=1) for row in x])
    return np.log(weights) - 0.5 * (squares + np.log(variances).sum(axis=1))


def confined_fisher_vector(x, mixture, supports):
    """The improved Fisher vector where each row sees the mixture of its own components alone."""
    sums = np.zeros((2, *mixture[1].shape))
    for row, support in zip(x, supports, strict=True):
        sums[:, support] += references.moments(row[None], *(part[support] for part in mixture))[1]
    vector = (sums / np.sqrt([mixture[0], 2 * mixture[0]])[..., None]).ravel()
    return unit(np.sign(vector) * np.sqrt(np.abs(vector)))


def neighborhoods(x, mixture, directions, m, k, keep_best=False):
    units = np.array([unit(row) for row in directions.astype(float)])
    upper = np.triu(np.arccos(np.abs(units @ units.T).clip(max=1)), 1)
    candidates = squared_distances(x, mixture[1]).argsort(axis=1)[:, :m]
    pins = log_joints(x, *mixture).argmax(axis=1).tolist() if keep_best else [None] * len(x)
    return [peel_and_swap(row, upper + upper.T, k, pin) for row, pin in zip(candidates, pins, strict=True)]


def top_eigenvectors(x, mixture):
    posteriors = softmax(log_joints(x, *mixture), axis=1)
    covariances = [np.cov(x.T.astype(float), aweights=q * (q >= 1e-6), bias=True) for q in posteriors.T]
    return np.array([np.linalg.eigh(covariance)[1][:, -1] for covariance in covariances])


def alignments(directions, others):
    return np.abs((directions.astype(float) * others).sum(axis=1))


def mixture_of(encoder):
    return encoder.mixture_.weights_, encoder.mixture_.means_, encoder.mixture_.covariances_


@pytest.fixture
def sets(rng):
    mixture = random_mixture(rng, 8, 6, spread=2)
    shear = np.eye(6) + 0.3 * rng.normal(size=(6, 6))
    return [(draw(rng, mixture, count) @ shear).astype(np.float32) for count in (90, 700)]


class TestFunction:
    @pytest.mark.parametrize("keep_best", [False, True])
    @pytest.mark.parametrize(("K", "D", "m", "k"), [(7, 3, 4, 2), (256, 80, 20, 15), (512, 24, 40, 25)])
    def test_follows_the_definition(self, rng, device, K, D, m, k, keep_best):
        mixture, directions = random_mixture(rng, K, D), rng.normal(size=(K, D)).astype(np.float32)
        sets = [draw(rng, mixture, count) for count in (60, 1)]
        tensors = [torch.as_tensor(x, device=device) for x in sets]
        vectors = ge.functional.kdn_fisher_vector(tensors, *mixture, directions, m, k, keep_best=keep_best)
        for x, vector in zip(sets, vectors, strict=True):
            supports = neighborhoods(x, mixture, directions, m, k, keep_best)
            assert distance(vector, confined_fisher_vector(x, mixture, supports)) < SAME

    @pytest.mark.parametrize("keep_best", [False, True])
    def test_keeping_everything_is_the_fisher_vector(self, rng, device, keep_best):
        mixture, directions = random_mixture(rng, 24, 5), rng.normal(size=(24, 5))
        x = draw(rng, mixture, 200)
        options = {"power": 0.3, "weight_block": True}
        vectors = ge.functional.kdn_fisher_vector(
            torch.as_tensor(x[None], device=device),
            *mixture,
            directions,
            24,
            24,
            keep_best=keep_best,
            **options,
        )
        assert distance(vectors[0], references.fisher_vector(x, *mixture, **options)) < SAME

    def test_best_component_is_kept_although_no_candidate(self):
        # The row lies between two narrow components, but a far, wide one explains it.
        mixture = np.full(3, 1 / 3), np.array([[-1.0], [1], [5]]), np.array([[0.01], [0.01], [25]])
        x = np.zeros((1, 1), np.float32)
        vectors = ge.functional.kdn_fisher_vector([x], *mixture, np.ones((3, 1)), 2, 1, keep_best=True)
        assert distance(vectors[0], confined_fisher_vector(x, mixture, [[2]])) < SAME

    def test_signs_and_lengths_of_directions_do_not_matter(self, rng):
        mixture, directions = random_mixture(rng, 30, 4), rng.normal(size=(30, 4))
        sets, factors = [draw(rng, mixture, 100)], rng.choice([-8, -1, 0.25], size=(30, 1))
        first, second = (
            ge.functional.kdn_fisher_vector(sets, *mixture, p) for p in (directions, directions * factors)
        )
        assert np.array_equal(first, second)

    def test_gradients(self, rng):
        mixture, directions = random_mixture(rng, 5, 2), rng.normal(size=(5, 2))
        inputs = [torch.tensor(a).double().requires_grad_() for a in (draw(rng, mixture, 6)[None], *mixture)]
        assert torch.autograd.gradcheck(
            lambda *a: ge.functional.kdn_fisher_vector(*a, directions, 4, 2, keep_best=True, improved=False),
            inputs,
        )

    @pytest.mark.parametrize(
        ("directions", "message"),
        [
            (np.ones((3, 20)), r"directions must have shape \(20, 3\).*\(3, 20\)"),
            (np.full((20, 3), np.nan), "directions holds NaN"),
            (np.eye(20, 3), "directions must not have a row of zeros"),
        ],
    )
    def test_bad_directions(self, rng, directions, message):
        with pytest.raises(ValueError, match=message):
            ge.functional.kdn_fisher_vector(np.ones((1, 2, 3)), *random_mixture(rng, 20, 3), directions)


class TestDirections:
    @pytest.mark.parametrize("budget", [2**24, 2000], ids=["at once", "in blocks and groups"])
    @pytest.mark.parametrize("shift", [0, 1e4])
    def test_top_eigenvectors_of_full_covariances(self, rng, device, monkeypatch, budget, shift):
        monkeypatch.setattr(directions_module, "batch_budget", lambda device: budget)
        weights, means, variances = random_mixture(rng, 7, 12)
        x = (draw(rng, (weights, means, variances), 400) @ rng.normal(size=(12, 12)) / 3).astype(np.float32)
        x, mixture = x + np.float32(shift), (weights, means + np.float32(shift), variances)
        rows = torch.as_tensor(x, device=device)
        directions = principal_directions(rows, Mixture.checked(*mixture, rows)).cpu().numpy()
        assert alignments(directions, top_eigenvectors(x, mixture)) == pytest.approx(1, abs=1e-6)

    def test_component_without_rows_gets_a_unit_direction(self):
        rows = torch.ones(10, 3)
        mixture = Mixture.checked([0.5, 0.5], [[1, 1, 1], [90, 90, 90]], np.ones((2, 3)), rows)
        assert principal_directions(rows, mixture).norm(dim=1).tolist() == pytest.approx([1, 1])


class TestEstimators:
    @pytest.mark.parametrize("keep_best", [False, True])
    def test_kdn(self, sets, device, keep_best):
        encoder = ge.KDNFisherVector(
            8, candidates=5, keep=3, keep_best=keep_best, random_state=0, device=device
        )
        vector, mixture = encoder.fit_transform(sets)[0], mixture_of(encoder)
        directions = top_eigenvectors(np.concatenate(sets), mixture)
        assert alignments(encoder.directions_, directions) == pytest.approx(1, abs=1e-6)
        supports = neighborhoods(sets[0], mixture, directions, 5, 3, keep_best)
        assert distance(vector, confined_fisher_vector(sets[0], mixture, supports)) < SAME

    @pytest.mark.parametrize("k", [1, 3, 8])
    def test_sparse_keeps_the_largest_posteriors(self, sets, device, k):
        encoder = ge.SparseFisherVector(8, neighbors=k, random_state=0, device=device)
        vector, mixture = encoder.fit_transform(sets)[0], mixture_of(encoder)
        supports = log_joints(sets[0], *mixture).argsort(axis=1)[:, -k:]
        assert distance(vector, confined_fisher_vector(sets[0], mixture, supports)) < SAME
        assert distance(ge.functional.sparse_fisher_vector(sets, *mixture, k)[0], vector) < SAME

    def test_local_gaussians_describe_the_cells(self, sets, device):
        encoder = ge.LocalGaussians(8, neighbors=3, tol=0, max_iter=200, random_state=0, device=device)
        vector, x = encoder.fit_transform(sets)[0], np.concatenate(sets).astype(float)
        distances = squared_distances(x, encoder.mixture_.means_)
        cells = [x[distances.argmin(axis=1) == cell] for cell in range(8)]
        described = [(len(cell) / len(x), cell.mean(axis=0), cell.var(axis=0)) for cell in cells]
        mixture = [np.array(part) for part in zip(*described, strict=True)]
        supports = distances[: len(sets[0])].argsort(axis=1)[:, :3]
        assert distance(vector, confined_fisher_vector(sets[0], mixture, supports)) < SAME
        assert distance(ge.functional.local_gaussians(sets, *mixture, 3)[0], vector) < SAME

    @pytest.mark.parametrize("encoder", LOCAL_ENCODERS, ids=lambda encoder: type(encoder).__name__)
    def test_saved_model_gives_the_same_vectors(self, sets, tmp_path, encoder):
        encoder = clone(encoder).fit(sets)
        ge.save(encoder, tmp_path / "model.safetensors")
        assert np.array_equal(
            ge.load(tmp_path / "model.safetensors").transform(sets), encoder.transform(sets)
        )


class TestImpossibleSettings:
    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"candidates": 5, "keep": 6}, "keep=6 .* candidates=5"),
            ({"candidates": 21}, "candidates=21 .* n_components=20"),
            ({"keep": 0}, "keep must be a whole number"),
            ({"candidates": 17.5}, "candidates must be a whole number"),
            ({"keep_best": "false"}, "keep_best must be one of"),
        ],
    )
    def test_kdn(self, rng, settings, message):
        with pytest.raises(ValueError, match=message):
            ge.KDNFisherVector(20, **settings).fit("never read")
        with pytest.raises(ValueError, match=message):
            ge.functional.kdn_fisher_vector(
                np.ones((1, 2, 3)), *random_mixture(rng, 20, 3), np.ones((20, 3)), **settings
            )

    @pytest.mark.parametrize("kind", [ge.SparseFisherVector, ge.LocalGaussians])
    def test_more_neighbors_than_components(self, kind):
        with pytest.raises(ValueError, match=r"neighbors=5 .* n_components=4"):
            kind(4).fit("never read")

    @pytest.mark.parametrize("function", [ge.functional.sparse_fisher_vector, ge.functional.local_gaussians])
    def test_more_neighbors_than_weights(self, rng, function):
        with pytest.raises(ValueError, match=r"neighbors=5 .* len\(weights\)=4"):
            function(np.ones((1, 2, 3)), *random_mixture(rng, 4, 3))

    @pytest.mark.parametrize("encoder", LOCAL_ENCODERS, ids=lambda encoder: type(encoder).__name__)
    def test_changed_after_the_fit(self, sets, encoder):
        name = "candidates" if isinstance(encoder, ge.KDNFisherVector) else "neighbors"
        encoder = clone(encoder).fit(sets).set_params(n_components=16, **{name: 9})
        with pytest.raises(ValueError, match=rf"{name}=9 .* fitted n_components=8"):
            encoder.transform(sets)
