"""Float64 data keeps its digits, whichever body takes it."""

import numpy as np
import pytest
from scipy.stats import norm

from gpuenc import kernels
from tests import references
from tests.kernels.test_contract import segments_for
from tests.references import distance, draw, random_mixture

SHAPES = [(1, 1), (5, 19), (257, 3), (256, 80), (70, 170), (1100, 24)]


def wide(rng, *arrays):
    """Values that float32 cannot hold."""
    return [array * (1 + 1e-7 * rng.random(array.shape)) for array in arrays]


@pytest.mark.parametrize(("K", "D"), SHAPES)
@pytest.mark.parametrize("spread", [1, 3])
def test_mixture_moments(body, rng, K, D, spread):
    mixture = wide(rng, *random_mixture(rng, K, D, spread))
    (x,) = wide(rng, draw(rng, mixture, 137))
    segments, groups = segments_for(body, [5, 0, 132], rng.permutation(137))
    found = body(kernels.mixture_moments, x, segments, *mixture)
    for index, rows in enumerate(groups):
        for part, expected in zip(found, references.moments(x[rows], *mixture), strict=True):
            assert distance(part[index], expected) < 1e-12


@pytest.mark.parametrize(("K", "D", "N"), [(6, 19, 60), (256, 80, 60), (1100, 24, 60), (1024, 64, 1700)])
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e12])
def test_nearest_tells_twins_apart(body, rng, K, D, N, k, scale):
    decay = scale * 0.8 ** np.arange(D)  # so that the largest codebook is sketched
    x, centers = (rng.normal(size=(n, D)) * decay for n in (N, K // 2))
    centers = np.vstack([centers, centers + 1e-7 * rng.normal(size=centers.shape) * decay])
    distances = references.squared_distances(x, centers)
    found = np.take_along_axis(distances, body(kernels.nearest, x, centers, k), axis=1)
    np.testing.assert_allclose(np.sort(found), np.sort(distances)[:, :k], rtol=1e-11)


def test_likeliest_tells_twins_apart(body, rng):
    mixture = weights, means, variances = wide(
        rng, *(a.repeat(2, axis=0) for a in random_mixture(rng, 50, 19))
    )
    x = draw(rng, mixture, 60).astype(float)
    scores = np.log(weights) + norm.logpdf(x[:, None], means, np.sqrt(variances)).sum(axis=2)
    assert body(kernels.likeliest, x, *mixture, 1)[:, 0].tolist() == scores.argmax(axis=1).tolist()


def test_a_weightless_component_loses_to_any_other(body):
    x, mixture = np.array([[1e14]]), (np.array([1.0, 0]), np.zeros((2, 1)), np.array([[1e-6], [1]]))
    assert body(kernels.likeliest, x, *mixture, 1).tolist() == [[0]]
    assert body(kernels.mixture_moments, x, segments_for(body, [1])[0], *mixture)[0].tolist() == [[1, 0]]


@pytest.mark.parametrize(("M", "D"), SHAPES)
def test_project(body, rng, M, D):
    x, origin, axes, bias = (rng.normal(size=shape) for shape in ((137, D), D, (M, D), M))
    assert distance(body(kernels.project, x, origin, axes, bias), (x - origin) @ axes.T + bias) < 1e-14


@pytest.mark.parametrize("D", [1, 82])
def test_sum_residuals(body, rng, D):
    x, centers = (rng.normal(size=(n, D)) for n in (600, 3))
    segments, groups = segments_for(body, [5, 0, 595], rng.permutation(600))
    expected = [(x[rows] - center).sum(axis=0) for rows, center in zip(groups, centers, strict=True)]
    assert distance(body(kernels.sum_residuals, x, segments, centers), expected) < 1e-14
