import numpy as np
import pytest

import gpuenc as ge
from gpuenc.functional import bag_of_words, intersection_kernel
from tests.encoders.words import PYRAMID, assignments, check_gradients, placed_sets, random_words
from tests.references import SAME, distance, regions


def histograms(x, positions, centers, grids, sigma=None):
    """(regions, K) counts over the number of rows."""
    q = assignments(x, centers, sigma)
    return np.array([q[inside].sum(axis=0) for inside in regions(positions, grids)]) / max(len(x), 1)


@pytest.mark.parametrize("pyramid", [None, PYRAMID])
@pytest.mark.parametrize(("assignment", "sigma"), [("hard", None), ("soft", 0.8)])
def test_definition(rng, device, pyramid, assignment, sigma):
    (sets, positions, batch), centers = placed_sets(rng, device=device), random_words(rng)
    vectors = bag_of_words(batch, centers, pyramid=pyramid, assignment=assignment, sigma=sigma)
    grids = pyramid or [(1, 1)]
    for vector, x, places in zip(vectors, sets, positions, strict=True):
        assert distance(vector, histograms(x, places, centers, grids, sigma).ravel() / len(grids)) < SAME
    assert vectors.sum(dim=1).tolist() == pytest.approx([1, 0, 1, 1], abs=1e-5)


@pytest.mark.parametrize("L", [0, 1, 2, 3])
def test_intersection_of_weighted_histograms_is_the_pyramid_match_kernel(rng, device, L):
    (sets, positions, batch), centers = placed_sets(rng, 6, (300, 200, 40), device), random_words(rng)
    vectors = bag_of_words(batch, centers, levels=L)
    assert vectors.shape == (3, 9 * (4 ** (L + 1) - 1) // 3)

    matches = []
    for level in range(L + 1):
        h = [histograms(*pair, centers, [(2**level, 2**level)]) for pair in zip(sets, positions, strict=True)]
        matches.append(np.array([[np.minimum(a, b).sum() for b in h] for a in h]))
    # The matches that are new at a coarser level count half as much.
    expected = matches[L] + sum(
        (matches[level] - matches[level + 1]) / 2 ** (L - level) for level in range(L)
    )
    assert distance(intersection_kernel(vectors, vectors), expected) < 1e-6


def test_soft_assignment_has_gradients(rng):
    check_gradients(rng, lambda *given: bag_of_words(*given, levels=1, assignment="soft", sigma=1.5))


@pytest.mark.parametrize(("assignment", "sigma"), [("hard", None), ("soft", None), ("soft", 2.0)])
def test_estimator_is_the_function_on_its_words(rng, tmp_path, assignment, sigma):
    *_, batch = placed_sets(rng)
    model = ge.BagOfWords(5, levels=2, assignment=assignment, sigma=sigma, random_state=0).fit(batch)
    centers = model.kmeans_.cluster_centers_
    residuals = batch.values.numpy() - assignments(batch.values, centers) @ centers
    assert model.sigma_ == pytest.approx(np.sqrt((residuals**2).mean()), rel=1e-5)
    sigma = sigma or (model.sigma_ if assignment == "soft" else None)
    ge.save(model, tmp_path / "model.safetensors")
    vectors = ge.load(tmp_path / "model.safetensors").transform(batch)
    assert vectors.shape == (4, model.dimension)
    assert (
        distance(vectors, bag_of_words(batch, centers, levels=2, assignment=assignment, sigma=sigma)) < SAME
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"levels": -1}, "levels must be"),
        ({"levels": 6}, "levels may be at most 5"),
        ({"levels": 2, "pyramid": PYRAMID}, "levels=2 and pyramid="),
        ({"assignment": "cosine"}, "assignment must be"),
        ({"sigma": 1.0}, "sigma=1.0 needs assignment='soft'"),
        ({"assignment": "soft", "sigma": 0}, "sigma must be"),
    ],
)
def test_impossible_settings_are_named_before_the_data_is_read(settings, message):
    with pytest.raises(ValueError, match=message):
        ge.BagOfWords(**settings).fit(None)
    with pytest.raises(ValueError, match=message):
        bag_of_words(None, None, **settings)


def test_the_function_cannot_learn_sigma():
    with pytest.raises(ValueError, match="sigma must be"):
        bag_of_words(None, None, assignment="soft")


def test_mismatched_shapes_are_named(rng):
    with pytest.raises(ValueError, match=r"centers must .* \(98, 6\), not \(6, 9\)"):
        bag_of_words(placed_sets(rng)[0], random_words(rng).T)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(4, 5\)"):
        intersection_kernel(np.ones((2, 3)), np.ones((4, 5)))
