import numpy as np
import pytest
from scipy.stats import norm

from gpuenc import kernels
from tests.references import draw, random_mixture


def check_likeliest(body, x, mixture, k):
    weights, means, variances = (part.astype(float) for part in mixture)
    with np.errstate(divide="ignore"):
        scores = np.log(weights) + norm.logpdf(x[:, None], means, np.sqrt(variances)).sum(axis=2)
    components = body(kernels.likeliest, x, *mixture, k)
    assert all(len(set(row)) == k for row in components)
    found = np.sort(np.take_along_axis(scores, components, axis=1))
    np.testing.assert_allclose(found, np.sort(scores)[:, -k:], rtol=1e-5)


@pytest.mark.parametrize(
    ("K", "D", "k"), [(1, 1, 1), (3, 130, 3), (257, 3, 5), (256, 80, 1), (256, 80, 15), (300, 16, 70)]
)
def test_any_shape(body, rng, K, D, k):
    mixture = random_mixture(rng, K, D)
    check_likeliest(body, draw(rng, mixture, 53), mixture, k)


@pytest.mark.parametrize("k", [1, 5, 70])
def test_narrow_and_weightless_components_far_from_the_origin(body, rng, k):
    weights, means, variances = mixture = random_mixture(rng, 70, 16)
    means += 1e4
    weights[:3], variances[3] = 0, 1e-4
    x = draw(rng, mixture, 60)
    x[0], x[1], x[2] = means[0], means[3], 1e6
    check_likeliest(body, x, mixture, k)
