import numpy as np
import pytest
import torch
from scipy.optimize import nnls

import gpuenc as ge
from gpuenc.functional import llc
from tests.encoders.words import PYRAMID, check_gradients, placed_sets, random_words
from tests.references import SAME, distance, regions, squared_distances, unit


def dense_codes(x, atoms, k, nonnegative=False):
    codes = np.zeros((len(x), len(atoms)))
    for code, row, distances in zip(codes, x.astype(float), squared_distances(x, atoms), strict=True):
        words = distances.argsort()[:k]
        z = atoms[words] - row
        system = z @ z.T + 1e-4 * (z**2).sum() * np.eye(k)
        if nonnegative:  # ½ vᵀAv − Σ v as least squares
            factor = np.linalg.cholesky(system)
            w, _ = nnls(factor.T, np.linalg.solve(factor, np.ones(k)), maxiter=100 * k)
        else:
            w = np.linalg.solve(system, np.ones(k))
        code[words] = w / w.sum()
    return codes


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize(("D", "k"), [(6, 1), (1, 5), (3, 5), (128, 5), (6, 20)])
def test_definition(rng, device, D, k, nonnegative):
    (sets, positions, batch), atoms = placed_sets(rng, D, device=device), random_words(rng, 20, D)
    vectors = llc(batch, atoms, k, nonnegative=nonnegative, pyramid=PYRAMID)
    for vector, x, places in zip(vectors, sets, positions, strict=True):
        codes = dense_codes(x, atoms, k, nonnegative)
        pooled = [
            codes[rows].max(axis=0) if rows.any() else np.zeros(20) for rows in regions(places, PYRAMID)
        ]
        assert distance(vector, unit(np.concatenate(pooled))) < SAME


def test_a_negative_weight_survives_only_where_no_row_has_a_zero():
    atoms, outside, far = np.array([[0.0], [1], [10], [11]]), [-1.0], [10.5]
    alone, together = llc([np.array([outside]), np.array([outside, far])], atoms, 2)
    np.testing.assert_allclose(alone, unit(np.array([2, -1, 0, 0])), atol=1e-3)
    np.testing.assert_allclose(together, unit(np.array([2, 0, 0.5, 0.5])), atol=1e-3)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_row_that_equals_all_its_atoms_weighs_them_equally(nonnegative):
    np.testing.assert_allclose(llc(np.ones((1, 1, 3)), np.ones((4, 3)), 4, nonnegative=nonnegative), 0.5)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_gradients(rng, nonnegative):
    check_gradients(rng, lambda *given: llc(*given, 3, nonnegative=nonnegative, pyramid=PYRAMID))


def test_repeats_bit_for_bit_under_autocast(rng, device):
    (*_, batch), atoms = placed_sets(rng, 16, (5000, 3000), device), random_words(rng, 40, 16)
    expected = llc(batch, atoms, pyramid=PYRAMID)
    with torch.autocast(device):
        assert torch.equal(llc(batch, atoms, pyramid=PYRAMID), expected)


def test_estimator_is_the_function_on_its_atoms(rng):
    *_, batch = placed_sets(rng)
    settings = {"neighbors": 3, "nonnegative": True, "pyramid": PYRAMID}
    model = ge.LLC(8, random_state=0, **settings).fit(batch)
    assert distance(model.transform(batch), llc(batch, model.kmeans_.cluster_centers_, **settings)) < SAME


def test_more_neighbours_than_atoms(rng):
    with pytest.raises(ValueError, match=r"neighbors=5 .* n_clusters=4"):
        ge.LLC(4).fit(None)
    with pytest.raises(ValueError, match=r"neighbors=5 .* len\(atoms\)=4"):
        llc(placed_sets(rng)[0], random_words(rng, 4))
