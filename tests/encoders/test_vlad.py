import numpy as np
import pytest

import gpuenc as ge
from gpuenc.functional import vlad
from tests.encoders.words import PYRAMID, assignments, check_gradients, placed_sets, random_words
from tests.references import SAME, distance, regions, unit

ASSIGNMENTS = [{}, {"assignment": "soft", "sigma": 1.5}, {"assignment": "cosine"}]


def reference(x, centers, assignment="hard", sigma=None, by_mass=False, power=1, per_block=True):
    x, centers = x.astype(float), centers.astype(float)
    if assignment == "cosine":
        x, centers = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (x, centers))
    blocks = []
    for q, center in zip(assignments(x, centers, sigma).T, centers, strict=True):
        block = q @ (x - center) / (q.sum() if by_mass and q.any() else 1)
        block = np.sign(block) * np.abs(block) ** power
        blocks.append(unit(block) if per_block else block)
    return unit(np.concatenate(blocks))


@pytest.mark.parametrize("normalization", [{}, {"by_mass": True, "power": 0.5, "per_block": False}])
@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_definition(rng, device, assignment, normalization):
    (sets, positions, batch), centers = placed_sets(rng, device=device), random_words(rng)
    settings = assignment | normalization
    vectors = vlad(batch, centers, pyramid=PYRAMID, **settings)
    for vector, x, places in zip(vectors, sets, positions, strict=True):
        parts = [reference(x[inside], centers, **settings) for inside in regions(places, PYRAMID)]
        assert distance(vector, unit(np.concatenate(parts))) < SAME


@pytest.mark.parametrize("per_block", [False, True])
@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("mass", [False, True])
@pytest.mark.parametrize(("assignment", "sigma"), [("hard", None), ("soft", 1.5)])
def test_agrees_with_vlfeat(rng, vlfeat, assignment, sigma, mass, root, per_block):
    x, centers = random_words(rng, 200), random_words(rng)
    q = assignments(x, centers, sigma)
    expected = vlfeat.vlad(x.astype(float), centers, q, mass=mass, root=root, per_block=per_block)
    settings = {"by_mass": mass, "power": 0.5 if root else 1, "per_block": per_block}
    assert distance(vlad([x], centers, assignment=assignment, sigma=sigma, **settings)[0], expected) < SAME


@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_gradients(rng, assignment):
    check_gradients(rng, lambda *given: vlad(*given, pyramid=PYRAMID, by_mass=True, power=0.5, **assignment))


@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_estimator_is_the_function_on_its_centres(rng, assignment):
    sets, *_ = placed_sets(rng)
    model = ge.VLAD(5, power=0.5, random_state=0, **assignment).fit(sets)
    centers = model.kmeans_.cluster_centers_
    assert np.allclose(np.linalg.norm(centers, axis=1), 1) == (model.assignment == "cosine")
    assert distance(model.transform(sets), vlad(sets, centers, power=0.5, **assignment)) < SAME


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"assignment": "fuzzy"}, "assignment must be"),
        ({"assignment": "cosine", "sigma": 1}, "sigma=1 needs assignment='soft'"),
        ({"power": 0}, "power must be"),
        ({"per_block": "false"}, "per_block must be"),
    ],
)
def test_impossible_settings_are_named_before_the_data_is_read(settings, message):
    with pytest.raises(ValueError, match=message):
        ge.VLAD(**settings).fit(None)
    with pytest.raises(ValueError, match=message):
        vlad(None, None, **settings)
