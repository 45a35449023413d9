"""Every body of the additive Gram matrix against float64 loops."""

import numpy as np
import pytest

from gpuenc import kernels


def histograms(rng, count, D):
    return (rng.exponential(size=(count, D)) * (rng.random((count, D)) < 0.6)).astype(np.float32)


def additive_gram(a, b, chi2):
    b = b.astype(float)
    if chi2:
        return np.array([(2 * row * b / np.where(row + b > 0, row + b, 1)).sum(axis=1) for row in a])
    return np.array([np.minimum(row, b).sum(axis=1) for row in a])


@pytest.mark.parametrize("chi2", [False, True])
@pytest.mark.parametrize(
    ("M", "N", "D"),
    [(1, 1, 1), (3, 50, 77), (67, 130, 5), (64, 3, 11), (3, 0, 4), (131, 70, 4200), (2, 70_000, 3)],
)
def test_any_shape(body, rng, M, N, D, chi2):
    if body.interpreted and max(N, D) > 1000:
        pytest.skip("too slow in Triton's interpreter")
    a, b = histograms(rng, M, D), histograms(rng, N, D)
    gram = body(kernels.additive_gram, a, b, chi2)
    np.testing.assert_allclose(gram, additive_gram(a, b, chi2), rtol=2e-5)
    assert np.array_equal(gram, body(kernels.additive_gram, a, b, chi2))


def test_intersection_of_negative_values(body, rng):
    a, b = (-histograms(rng, count, 7) for count in (5, 9))
    np.testing.assert_allclose(
        body(kernels.additive_gram, a, b, False), additive_gram(a, b, False), rtol=2e-5
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_chi2_at_any_scale(body, rng, scale):
    a = histograms(rng, 5, 7) * np.float32(scale)
    expected = additive_gram(a.astype(float), a, True)
    np.testing.assert_allclose(body(kernels.additive_gram, a, a, True), expected, rtol=2e-5)
