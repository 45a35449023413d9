import numpy as np
import pytest

import gpuenc as ge
from tests.references import SAME, distance, unit
from tests.sparse import GRAPHS, converged_codes


@pytest.mark.parametrize("regularizer", GRAPHS)
def test_vectors_are_the_pooled_magnitudes_of_each_sets_own_codes(rng, device, regularizer):
    parts = [7 * rng.normal(size=(n, 10)).astype(np.float32) for n in (45, 0, 30)]
    places = [rng.random((len(part), 2)) for part in parts]
    encoder = ge.SparseCoding(8, regularizer=regularizer, pyramid=[(1, 1), (2, 1)], tol=1e-10, max_iter=2)
    vectors = encoder.set_params(random_state=0, device=device).fit_transform(
        ge.Descriptors.from_list(parts, places)
    )
    assert not vectors[1].any()
    for vector, part, place in list(zip(vectors, parts, places, strict=True))[::2]:
        x = np.array([unit(row) for row in part.astype(float)])
        codes = np.abs(
            converged_codes(x, encoder.dictionary_.components_, 0.15, 0.03 * GRAPHS[regularizer](x))
        )
        regions = codes, codes[place[:, 1] < 0.5], codes[place[:, 1] >= 0.5]
        assert distance(vector, unit(np.concatenate([region.max(axis=0) for region in regions]))) < SAME


@pytest.mark.parametrize("regularizer", GRAPHS)
def test_back_ends_agree_at_the_default_tolerance_with_flat_areas(grey, regularizer):
    sets = ge.FusedFeatures().transform([grey[:150, 150:330], grey[300:400, :120]])
    assert not sets.values.any(dim=1).all()
    encoder = ge.SparseCoding(50, alpha=0.075, regularizer=regularizer, max_iter=2, random_state=0).fit(sets)
    with ge.use_backend("torch"):
        expected = encoder.transform(sets)
    assert distance(encoder.transform(sets), expected) < SAME
    assert distance(encoder.transform(sets[1:]), expected[1:]) < SAME


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_papers_hessian_setting_gives_finite_vectors(grey):
    sets = ge.FusedFeatures().transform([grey[250:350, 100:200]])
    encoder = ge.SparseCoding(20, alpha=0.075, regularizer="hessian", smoothness=0.3, neighbors=3, max_iter=2)
    vector = encoder.set_params(scale_blocks=False, random_state=0).fit_transform(sets)
    assert np.linalg.norm(vector) == pytest.approx(1)
