"""Every body of every primitive against float64 loops."""

import numpy as np
import pytest
import torch

from gpuenc import kernels
from gpuenc.kernels.layout import Segments, SiftFrames, SiftScale
from tests import references
from tests.features.hog import dense_hog
from tests.references import SAME, distance, draw, random_mixture

SHAPES = [
    (1, 1),
    (3, 3),
    (257, 3),
    (40, 82),
    (3, 130),
    (256, 80),
    (100, 128),
    (257, 130),
    (3, 1536),
    (5, 2560),
    (4096, 16),
]


def segments_for(body, lengths, order=None):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    rows = np.split(np.arange(offsets[-1]) if order is None else order, offsets[1:-1])
    return Segments(body.tensor(offsets), None if order is None else body.tensor(order)), rows


def skip_slow_interpretation(body, K, D):
    if body.interpreted and (K * D > 5000 or D > 130):
        pytest.skip("too slow in Triton's interpreter")


def signed_root(values):
    return np.sign(values) * np.sqrt(np.abs(values))


def check_moments(body, x, lengths, mixture, order=None):
    segments, groups = segments_for(body, lengths, order)
    mass, deviations, likelihood = body(kernels.mixture_moments, x, segments, *mixture)
    for index, rows in enumerate(groups):
        expected = references.moments(x[rows], *mixture)
        assert distance(mass[index], expected[0]) < SAME
        assert distance(deviations[index], expected[1]) < SAME
        # The Fisher vector's root magnifies the errors of small sums.
        assert distance(signed_root(deviations[index]), signed_root(expected[1])) < SAME
        assert likelihood[index] == pytest.approx(expected[2], rel=2e-5)


@pytest.fixture(params=[40, 70])
def hard_mixture(request, body, rng):
    """On a CPU, one that is measured whole and one that is screened."""
    return random_mixture(rng, request.param, 16 if body.interpreted else 82)


class TestMixtureMoments:
    @pytest.mark.parametrize(("K", "D"), SHAPES)
    def test_any_shape(self, body, rng, K, D):
        skip_slow_interpretation(body, K, D)
        mixture = random_mixture(rng, K, D, spread=1 if D < 1000 else 5)
        check_moments(body, draw(rng, mixture, 137), [5, 0, 1, 131, 0], mixture, rng.permutation(137))

    def test_segments_longer_than_any_tile(self, body, rng):
        mixture = random_mixture(rng, 7, 5)
        lengths = [1, 1100] if body.interpreted else [0, 2500, 1, 1024, 3475]
        check_moments(body, draw(rng, mixture, sum(lengths)), lengths, mixture)

    def test_rows_that_all_components_share_between_rows_that_few_do(self, body, rng):
        skip_slow_interpretation(body, 101, 82)
        mixture = weights, means, variances = random_mixture(rng, 101, 82, spread=0.3)
        x = draw(rng, mixture, 800)
        x[150:400] *= 30
        assert (references.moments(x[:1], *mixture)[0] > 0).mean() > 0.9
        assert (references.moments(x[150:151], *mixture)[0] > 0).mean() < 0.1
        check_moments(body, x, [487, 313], (weights, means, variances))

    @pytest.mark.parametrize("takers", [[0, 1], [68, 69]])
    @pytest.mark.parametrize("offset", [3, 20, 2000])
    def test_two_components_that_take_every_row(self, body, rng, takers, offset):
        _, means, _ = mixture = random_mixture(rng, 70, 16)
        means[takers] = offset + means[takers] / 4
        rows = 30 if body.interpreted else 700
        check_moments(body, draw(rng, [part[takers] for part in mixture], rows), [rows], mixture)

    def test_a_segment_does_not_depend_on_the_one_before(self, body, rng):
        if body.backend != "numba":
            pytest.skip("the other bodies size their tiles by the batch")
        mixture = random_mixture(rng, 100, 8, spread=0.3)
        x = draw(rng, mixture, 100)
        after = body(kernels.mixture_moments, x, segments_for(body, [60, 40])[0], *mixture)
        alone = body(kernels.mixture_moments, x[60:], segments_for(body, [40])[0], *mixture)
        np.testing.assert_array_equal(after[1][1], alone[1][0])

    def test_far_from_the_origin(self, body, rng, hard_mixture):
        weights, means, variances = hard_mixture
        mixture = weights, means + np.float32(1e4), variances
        check_moments(body, draw(rng, mixture, 300), [300], mixture)

    @pytest.mark.parametrize("variance", [1e-4, 1e-9])
    def test_narrow_component_that_takes_identical_rows(self, body, rng, hard_mixture, variance):
        weights, means, variances = mixture = hard_mixture
        means[3], variances[3] = means[3] + 2, variance
        n = 10 if body.interpreted else 100
        x = np.concatenate([draw(rng, mixture, 2 * n), np.tile(means[3], (2 * n, 1))])
        check_moments(body, x, [3 * n, n], (weights, means, variances))

    @pytest.mark.parametrize(("D", "variance"), [(2, 1e-3), (16, 2e-5), (64, 1e-3), (128, 1e-7)])
    def test_narrow_component_that_comes_second(self, body, rng, D, variance):
        means, variances = (np.outer(column, np.ones(D)) for column in ([2, 2, -4], [variance, 1, 1]))
        mixture = [part.astype(np.float32) for part in (np.full(3, 1 / 3), means, variances)]
        directions, lags = rng.normal(size=(40, D)), rng.uniform(0.1, 4, (40, 1))
        radii = np.sqrt((2 * lags - D * np.log(variance)) / (1 / variance - 1))
        x = 2 + directions * radii / np.linalg.norm(directions, axis=1, keepdims=True)
        check_moments(body, x.astype(np.float32), [40], mixture)

    @pytest.mark.parametrize("far", [1e3, 1e6])
    def test_outlier_among_ordinary_rows(self, body, rng, hard_mixture, far):
        x = draw(rng, hard_mixture, 100)
        x[7] = far
        check_moments(body, x, [50, 50], hard_mixture)

    def test_component_without_weight_gets_nothing(self, body, rng):
        weights, means, variances = mixture = random_mixture(rng, 7, 5)
        x = draw(rng, mixture, 50)
        weights[0] = 0
        mass, deviations, _ = body(kernels.mixture_moments, x, segments_for(body, [50])[0], *mixture)
        assert mass[0, 0] == 0
        assert (
            distance(deviations[0, :, 1:], references.moments(x, weights[1:], means[1:], variances[1:])[1])
            < SAME
        )

    @pytest.mark.parametrize(("K", "D", "k"), [(70, 5, 1), (70, 5, 15), (256, 80, 15), (300, 256, 25)])
    @pytest.mark.parametrize("offset", [0, 30])
    def test_support(self, body, rng, K, D, k, offset):
        skip_slow_interpretation(body, K, D)
        mixture = random_mixture(rng, K, D)
        mixture[1][::2] += offset
        x, support = draw(rng, mixture, 60), rng.random((60, K)).argsort()[:, :k]
        segments, groups = segments_for(body, [20, 40], rng.permutation(60))
        _, deviations, _ = body(kernels.mixture_moments, x, segments, *mixture, support)
        expected = np.zeros((2, 2, K, D))
        for index, rows in enumerate(groups):
            for row in rows:
                kept = support[row]
                expected[index][:, kept] += references.moments(x[[row]], *(a[kept] for a in mixture))[1]
        assert distance(signed_root(deviations), signed_root(expected)) < SAME

    def test_mixture_that_changes_in_place(self, body, rng):
        mixture = random_mixture(rng, 7, 5)
        x = draw(rng, mixture, 50)
        for part in mixture:
            check_moments(body, x, [50], mixture)
            part[-1] *= 1.5
        check_moments(body, x, [50], mixture)

    def test_repeats_bit_for_bit(self, body, rng):
        mixture, rows = random_mixture(rng, 7, 5), 100 if body.interpreted else 50_000
        arguments = draw(rng, mixture, rows), segments_for(body, [rows])[0], *mixture
        first, second = (body(kernels.mixture_moments, *arguments) for _ in range(2))
        assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def check_nearest(body, x, centers, k):
    indices, distances = body(kernels.nearest, x, centers, k), references.squared_distances(x, centers)
    assert indices.dtype == np.int64
    assert all(len(set(row)) == k for row in indices)
    found = np.sort(np.take_along_axis(distances, indices, axis=1))
    np.testing.assert_allclose(found, np.sort(distances)[:, :k], rtol=1e-5)


class TestNearest:
    @pytest.mark.parametrize(("K", "D"), SHAPES)
    def test_any_shape(self, body, rng, K, D):
        skip_slow_interpretation(body, K, D)
        check_nearest(body, *(rng.normal(size=(n, D)).astype(np.float32) for n in (137, K)), 1)

    @pytest.mark.parametrize(("K", "k"), [(5, 5), (300, 5), (300, 20), (1100, 40)])
    def test_several_neighbors(self, body, rng, K, k):
        skip_slow_interpretation(body, K, 16)
        check_nearest(body, *(rng.normal(size=(n, 16)).astype(np.float32) for n in (70, K)), k)

    @pytest.mark.parametrize(("k", "D"), [(1, 16), (1, 32), (5, 16)])  # a CPU screens all but the first
    def test_centres_in_two_far_groups(self, body, rng, k, D):
        x, centers = (rng.normal(size=(n, D)) + rng.choice([0, 1e4], (n, 1)) for n in (20, 300))
        check_nearest(body, x.astype(np.float32), centers.astype(np.float32), k)

    @pytest.mark.parametrize("D", [16, 32])
    @pytest.mark.parametrize("scale", [1e-8, 1e8])
    def test_any_scale(self, body, rng, scale, D):
        check_nearest(
            body, *(np.float32(scale) * rng.normal(size=(n, D)).astype(np.float32) for n in (70, 300)), 1
        )

    @pytest.mark.parametrize(("K", "D"), [(1, 3), (70, 16), (300, 80), (1100, 128)])
    def test_a_rough_first_pass_changes_nothing(self, body, rng, monkeypatch, K, D):
        if body.backend != "triton":
            pytest.skip("only the Triton body has a threshold for it")
        skip_slow_interpretation(body, K, D)
        monkeypatch.setattr("gpuenc.kernels.triton_bodies.neighbors.MIN_ROUGH_PAIRS", 0)
        monkeypatch.setattr("gpuenc.kernels.triton_bodies.neighbors.PROGRAMS", 2)
        centers, N = rng.normal(size=(K, D)), 600 if body.interpreted else 5000
        shares = 0.5 + rng.normal(size=(N, 1)) * 10 ** rng.uniform(-6, -1, (N, 1))  # near ties of all sizes
        x = shares * rng.choice(centers, N) + (1 - shares) * rng.choice(centers, N)
        check_nearest(body, x.astype(np.float32), centers.astype(np.float32), 1)

    def test_centres_that_change_in_place(self, body, rng):
        x, centers = (rng.normal(size=(n, 16)).astype(np.float32) for n in (70, 30))
        check_nearest(body, x, centers, 1)
        centers[-1] = x[0]
        check_nearest(body, x, centers, 1)

    def test_repeated_centres(self, body, rng):
        centers = rng.normal(size=(3, 16)).astype(np.float32).repeat(100, axis=0)
        check_nearest(body, centers[::50], centers, 5)


@pytest.mark.parametrize(("M", "D"), SHAPES[:-1])
def test_project(body, rng, M, D):
    skip_slow_interpretation(body, M, D)
    x, origin, axes, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((137, D), D, (M, D), M))
    x, origin = x + np.float32(1e4), origin + np.float32(1e4)
    x[5] = origin
    coordinates = body(kernels.project, x, origin, axes, bias)
    assert distance(coordinates, (x.astype(float) - origin) @ axes.T + bias) < 1e-5
    np.testing.assert_array_equal(coordinates[5], bias)


@pytest.mark.parametrize(
    ("N", "M", "D"), [(1, 70, 15_001), (2, 70, 15_001), (200, 1003, 1100), (7, 30_001, 37)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_project_on_large_axes(body, rng, N, M, D, dtype):
    skip_slow_interpretation(body, M, D)
    x, origin, axes, bias = (rng.normal(size=shape).astype(dtype) for shape in ((N, D), D, (M, D), M))
    x, origin = x + dtype(1e4), origin + dtype(1e4)
    expected = (x.astype(float) - origin) @ axes.T + bias
    assert distance(body(kernels.project, x, origin, axes, bias), expected) < 20 * np.finfo(dtype).eps


@pytest.mark.parametrize(("N", "D"), [(1, 1), (47, 16), (9000, 82), (700, 300), (20, 2049)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scatter_about(body, rng, N, D, dtype):
    x, origin = rng.normal(1e4, size=(N, D)).astype(dtype), rng.normal(1e4, size=D)
    sums, products = body(kernels.scatter_about, x, origin)
    assert distance(sums, (x - origin).sum(axis=0)) < 1e-13
    assert distance(products, np.einsum("ni,nj->ij", x - origin, x - origin)) < 1e-13


@pytest.mark.parametrize(
    ("N", "Q", "D"), [(1, 1, 1), (7, 3, 47), (3001, 2, 1003), (5, 1, 9000), (601, 11, 3), (290, 250, 530)]
)
@pytest.mark.parametrize("lists", [1, 3])
def test_match_rows(body, rng, N, Q, D, lists):
    rows, queries = (rng.normal(size=(n, D)).astype(np.float32) for n in (N, Q))
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    lengths, top = np.linalg.norm(rows.astype(float), axis=1), min(N, 6)
    cosines = queries.astype(float) @ rows.T / lengths
    scores, kept = (body.tensor(np.full((lists, Q, top), fill)) for fill in (np.float32(-np.inf), 0))
    for part in np.array_split(np.arange(N), min(N, 2)):
        squares = body(kernels.match_rows, rows[part], part, queries, scores, kept)
        assert distance(squares, lengths[part] ** 2) < 1e-6
    for expected, found, places in zip(
        cosines, *(np.hstack(list(a.cpu())) for a in (scores, kept)), strict=True
    ):
        best = np.argsort(-found)[:top]
        np.testing.assert_allclose(found[best], -np.sort(-expected)[:top], atol=1e-6)
        np.testing.assert_allclose(found[best], expected[places[best]], atol=1e-6)


@pytest.mark.parametrize("D", [1, 82, 300])
@pytest.mark.parametrize("shuffled", [False, True])
def test_sum_residuals(body, rng, D, shuffled):
    x, centers = (rng.normal(1e4, size=(n, D)).astype(np.float32) for n in (1306, 3))
    segments, groups = segments_for(body, [5, 0, 1, 1300, 0, 0], rng.permutation(1306) if shuffled else None)
    expected = [(x[rows].astype(float) - centers[index % 3]).sum(axis=0) for index, rows in enumerate(groups)]
    assert distance(body(kernels.sum_residuals, x, segments, centers), expected) < 1e-5


@pytest.mark.parametrize(
    ("scales", "min_contrast", "root", "hog"),
    [
        ([(4, 4)], 0, False, False),
        ([(3, 5)], 0, False, False),
        ([(9, 2), (5, 1)], 0, True, False),
        ([(4, 4, 6, 4 / 6), (4, 6, 3, 1), (4, 8, 0, 8 / 6)], 0.005, True, False),
        ([(8, 4)], 0, False, True),
        ([(6, 2, 6), (9, 6)], 0.005, False, True),
    ],
)
def test_orientation_cells(body, grey, scales, min_contrast, root, hog):
    images = [grey[200:247, 100:161], grey[:1, :1], grey[300:317, :90], grey[:8, :8], grey[20:60, 200:233]]
    images += [
        np.full((30, 26), 0.3, np.float32),
        grey[:, 300:326].repeat(2, axis=0)[: 60 if body.interpreted else None],
    ]
    frames = SiftFrames(
        np.array([image.shape for image in images]), tuple(SiftScale(*scale) for scale in scales)
    )
    pixels = np.concatenate([image.ravel() for image in images])
    values, positions = body(kernels.orientation_cells, pixels, frames, min_contrast, root, hog)
    expected = [
        dense_hog(image, scale.step, 2 * scale.bin_size, scale.start, min_contrast)
        if hog
        else references.dense_sift(image, *scale, min_contrast, root)
        for image in images
        for scale in frames.scales
    ]
    assert distance(values, np.concatenate([pair[0] for pair in expected])) < SAME
    np.testing.assert_array_equal(
        positions, np.concatenate([pair[1] for pair in expected]).astype(np.float32)
    )


def test_rows_are_grouped_by_key_in_their_own_order(device, rng):
    for count in (5, 40_000):
        keys = rng.integers(count - 1, size=3000)
        offsets, order = Segments.by_key(torch.tensor(keys, device=device), count)
        assert order.tolist() == sorted(range(3000), key=keys.__getitem__)
        assert offsets.diff().tolist() == np.bincount(keys, minlength=count).tolist()
