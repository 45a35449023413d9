"""The Numba backward pass of the mixture moments against autograd through the torch body in float64."""

import numpy as np
import pytest
import torch

import gpuenc as ge
from gpuenc import kernels
from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies import moments_gradients
from tests.references import SAME, distance, draw, random_mixture

LENGTHS = [5, 0, 1, 700, 0, 94]


@pytest.fixture(autouse=True)
def _numba_body_must_run(monkeypatch):
    body, calls = moments_gradients.mixture_moments_gradients, []
    monkeypatch.setattr(moments_gradients, body.__name__, lambda *args: calls.append(1) or body(*args))
    with ge.use_backend("numba"):
        yield
    assert calls


def gradients(objective, arrays, dtype):
    leaves = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]
    return torch.autograd.grad(objective(*leaves), leaves)


def check(rng, x, mixture, support=None, used=(0, 1), shuffled=True):
    order = torch.from_numpy(rng.permutation(len(x))) if shuffled else None
    segments = Segments(torch.tensor([0, *np.cumsum(LENGTHS)]), order)

    def objective(x, *mixture):
        results = kernels.mixture_moments(x, segments, *mixture, support)
        parts = (results[place].flatten() for place in used)
        return sum(part @ torch.arange(len(part)).double().cos().to(part) for part in parts)

    found, again, expected = (
        gradients(objective, (x, *mixture), dtype) for dtype in (torch.float32, torch.float32, torch.float64)
    )
    assert max(map(distance, found, expected)) < SAME
    assert all(map(torch.equal, found, again))


@pytest.mark.parametrize(("K", "D"), [(2, 1), (3, 3), (40, 82), (257, 3), (256, 80), (70, 130), (3, 200)])
def test_any_shape(rng, K, D):
    mixture = random_mixture(rng, K, D, spread=2 / D**0.5)
    check(rng, draw(rng, mixture, sum(LENGTHS)), mixture)


@pytest.mark.parametrize("used", [[0], [1]])
def test_one_result_alone(rng, used):
    mixture = random_mixture(rng, 7, 5)
    check(rng, draw(rng, mixture, sum(LENGTHS)), mixture, used=used)


def test_support(rng):
    mixture = random_mixture(rng, 70, 5)
    support = torch.from_numpy(rng.random((sum(LENGTHS), 70)).argsort()[:, :15])
    check(rng, draw(rng, mixture, sum(LENGTHS)), mixture, support)


@pytest.mark.parametrize("K", [40, 70])
def test_equal_rows_and_a_weightless_component_far_from_the_origin(rng, K):
    weights, means, _ = mixture = random_mixture(rng, K, 16)
    means += 1e4
    x = draw(rng, mixture, sum(LENGTHS) // 8).repeat(8, axis=0)
    weights[0] = 0
    check(rng, x, mixture, shuffled=False)


def test_improved_fisher_vectors_of_real_descriptors(grey):
    rows = ge.PCA(32).fit_transform(ge.DenseSIFT(device="cpu").transform([grey[:160, :200]]).values).numpy()
    model = ge.GaussianMixture(80, max_iter=3, tol=0, random_state=0, device="cpu").fit(rows)

    def objective(x, *mixture):
        vector = ge.functional.fisher_vector([x], *mixture, power=1)[0]
        return vector @ torch.arange(len(vector)).double().cos().to(vector)

    arrays = rows, model.weights_, model.means_, model.covariances_
    found, expected = (gradients(objective, arrays, dtype) for dtype in (torch.float32, torch.float64))
    assert max(map(distance, found, expected)) < SAME
