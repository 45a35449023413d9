import numpy as np
import pytest
import torch
from sklearn import decomposition
from sklearn.exceptions import NotFittedError

import gpuenc as ge
from tests.references import SAME, distance


def stretched(rng, N, D):
    rotation = np.linalg.qr(rng.normal(size=(D, min(N, D)))).Q
    return (rng.normal(size=(N, min(N, D))) * 0.8 ** np.arange(min(N, D)) @ rotation.T).astype(np.float32)


@pytest.mark.parametrize("shape", [(500, 20), (30, 200)])
@pytest.mark.parametrize("shift", [0, 1e4])
@pytest.mark.parametrize("whiten", [False, True])
def test_matches_scikit_learn_in_float64(rng, device, shape, shift, whiten):
    x = stretched(rng, *shape) + np.float32(shift)
    expected = decomposition.PCA(8, whiten=whiten, svd_solver="full").fit(x.astype(float))
    pca = ge.PCA(8, whiten=whiten, device=device).fit(x)
    for name in ("components_", "mean_", "explained_variance_", "explained_variance_ratio_"):
        assert distance(getattr(pca, name), getattr(expected, name)) < 1e-5
    assert distance(pca.transform(x), expected.transform(x.astype(float))) < SAME / 10
    y = rng.normal(size=(5, 8))
    assert distance(pca.inverse_transform(y) - shift, expected.inverse_transform(y) - shift) < 1e-5


def test_regularization_damps_whitening(rng):
    x = stretched(rng, 500, 20)
    pca = ge.PCA(8, whiten=True, regularization=0.1).fit(x)
    variances = pca.explained_variance_
    np.testing.assert_allclose(
        pca.transform(x).var(axis=0, ddof=1), variances / (variances + variances[0] / 10), 1e-4
    )


@pytest.mark.parametrize("shift", [0, 1e4])
def test_whitening_data_of_low_rank_is_bounded(rng, device, shift):
    x = (rng.normal(size=(300, 4)) @ rng.normal(size=(4, 8)) + shift).astype(np.float32)
    pca = ge.PCA(whiten=True, device=device).fit(x)
    np.testing.assert_allclose(pca.transform(x).std(axis=0, ddof=1), [1] * 4 + [0] * 4, atol=1e-4)
    assert np.abs(pca.transform(rng.normal(shift, size=(50, 8)))).max() < 100
    assert not ge.PCA(whiten=True, device=device).fit_transform(np.ones((5, 3))).any()


def test_wide_data_needs_no_square_matrix_of_its_width(rng, device):
    x = rng.normal(size=(20, 400_000)).astype(np.float32)  # that matrix would take 1.3 TB
    axes = ge.PCA(device=device).fit(x).components_
    np.testing.assert_allclose(axes @ axes.T, np.eye(20), atol=1e-4)


def test_tensors_give_tensors(rng, device):
    x = torch.tensor(stretched(rng, 50, 6), device=device)
    assert ge.PCA(2).fit_transform(x).device == x.device
    assert ge.PCA(2).fit_transform(x.double()).dtype == torch.float64


def test_errors_name_their_cause(rng):
    x = stretched(rng, 50, 6)
    with pytest.raises(NotFittedError):
        ge.PCA(2).transform(x)
    with pytest.raises(ValueError, match="7 components in 50 rows of width 6"):
        ge.PCA(7).fit(x)
    with pytest.raises(ValueError, match=r"\(50, 5\).*\(N, 6\)"):
        ge.PCA(2).fit(x).transform(x[:, :5])
    x[17, 2] = np.inf
    with pytest.raises(ValueError, match="row 17"):
        ge.PCA(2).fit(x)


def test_whitening_keeps_small_but_real_directions(rng):
    y = ge.PCA(whiten=True).fit_transform(rng.normal(size=(300, 3)) * [1e6, 1, 1])
    np.testing.assert_allclose(y.std(axis=0, ddof=1), 1, rtol=1e-3)


def test_descriptors_keep_their_positions(rng):
    sets = ge.Descriptors(stretched(rng, 50, 6), [0, 20, 50], rng.random((50, 2)))
    reduced = ge.PCA(2).fit_transform(sets)
    assert torch.equal(reduced[1], ge.PCA(2).fit_transform(sets.values)[20:])
    assert torch.equal(reduced.positions, sets.positions)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("offset", [1, 1e4])
def test_axes_too_large_to_pack(rng, device, whiten, offset):
    x = rng.normal(offset, size=(60, 30_000)).astype(np.float32)
    model = ge.PCA(40, whiten=whiten, device=device).fit(x)
    deviations = np.sqrt(model.explained_variance_) if whiten else 1
    assert distance(model.transform(x), (x - model.mean_) @ model.components_.T / deviations) < 1e-5
