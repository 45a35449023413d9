from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

import gpuenc as ge
from gpuenc.codebooks import graphs
from tests.references import SAME, distance
from tests.sparse import GRAPHS, converged_codes, hessian, laplacian, objective, unit_rows


def assembled(graph):
    Q = np.zeros((len(graph.members),) * 2)
    for members, block in zip(graph.members.cpu().numpy(), graph.blocks.cpu().numpy(), strict=True):
        np.add.at(Q, np.ix_(members, members), block)
    return Q


def one_set(x):
    return ge.Descriptors.from_list([x])


def test_the_objective_is_scikit_learns_on_real_sift(grey, device):
    x = ge.DenseSIFT(12, (4,), root=False).transform([grey]).values.numpy()
    atoms = ge.DictionaryLearning(200, max_iter=3, random_state=0, device=device).fit(x).components_
    rows = x[::20].astype(float)
    exact = Lasso(0.15 / 128, fit_intercept=False, tol=1e-10, max_iter=10**5).fit(
        atoms.T.astype(float), rows.T
    )
    codes = ge.functional.sparse_codes(torch.tensor(x[::20], device=device), atoms, 0.15).cpu()
    assert objective(rows, atoms, codes, 0.15) == pytest.approx(
        objective(rows, atoms, exact.coef_, 0.15), rel=1e-6
    )
    assert distance(codes, exact.coef_) < SAME


@given(seed=st.integers(0, 999), K=st.integers(1, 70), D=st.integers(1, 20), alpha=st.floats(1e-3, 2))
def test_no_correlation_with_the_residual_exceeds_alpha(seed, K, D, alpha):
    rng = np.random.default_rng(seed)
    x, atoms = unit_rows(rng, 9, D), unit_rows(rng, K, D) * rng.uniform(0.1, 2, (K, 1)).astype(np.float32)
    codes = ge.functional.sparse_codes(x, atoms, alpha).astype(float)
    correlations = (x - codes @ atoms) @ atoms.T
    assert np.abs(correlations).max() <= alpha + 1e-5
    np.testing.assert_allclose(correlations[codes != 0], alpha * np.sign(codes[codes != 0]), atol=1e-5)


def test_gradients_reach_rows_and_atoms(rng):
    x, atoms = (torch.tensor(unit_rows(rng, n, 4), dtype=torch.float64, requires_grad=True) for n in (3, 6))
    assert torch.autograd.gradcheck(lambda *both: ge.functional.sparse_codes(*both, 0.1), (x, atoms))
    assert (
        distance(ge.functional.sparse_codes(x, atoms, 0.1), converged_codes(x.detach(), atoms.detach(), 0.1))
        < 1e-6
    )


def test_graphs_match_their_definitions_within_each_set(rng, device):
    parts = [unit_rows(rng, n, 7) for n in (30, 120)]
    sets = ge.Descriptors.from_list(parts).to(device)
    assert distance(assembled(graphs.laplacian_graph(sets, 5)), block_diag(*map(laplacian, parts))) < 1e-5
    assert (
        distance(assembled(graphs.hessian_graph(sets, 10, 2, True)), block_diag(*map(hessian, parts))) < SAME
    )


@pytest.mark.parametrize(("neighbors", "scaled"), [(10, True), (10, False), (3, False)])
def test_graphs_are_positive_semidefinite_among_copies_and_zeros(rng, neighbors, scaled):
    x = unit_rows(rng, 40, 6)
    sets = ge.Descriptors.from_list([np.vstack([x, x[:9], 0 * x[:15]]), x[:2]])
    for graph in (graphs.laplacian_graph(sets, neighbors), graphs.hessian_graph(sets, neighbors, 2, scaled)):
        spectrum = np.linalg.eigvalsh(assembled(graph))
        assert spectrum[0] > -1e-6 * spectrum[-1] < 0


def test_on_a_plane_linear_functions_are_free_and_a_quadratic_costs_its_hessian(rng):
    u, H = rng.normal(size=(80, 2)), np.array([[2.0, 0.5], [0.5, -1]])
    plane = one_set(3 + u @ np.linalg.qr(rng.normal(size=(5, 2))).Q.T)
    linear, quadratic = 1 + u @ [2, -3], np.einsum("nr,rs,ns->n", u, H, u) / 2
    assert abs(linear @ assembled(graphs.hessian_graph(plane, 10, 2, True)) @ linear) < 1e-8
    Q = assembled(graphs.hessian_graph(plane, 10, 2, False))
    assert quadratic @ Q @ quadratic == pytest.approx(len(u) * (H**2).sum(), rel=1e-5)


@pytest.mark.parametrize("smoothness", [0.03, 0.3, 3])
@pytest.mark.parametrize("regularizer", ["laplacian", "hessian"])
def test_regularised_codes_come_within_tol_of_the_least_objective(grey, device, regularizer, smoothness):
    x = ge.DenseSIFT(8, (4,), root=False).transform([grey[250:370, 100:220]]).values.numpy()
    model = ge.DictionaryLearning(
        40, alpha=0.075, regularizer=regularizer, smoothness=smoothness, device=device
    )
    atoms, Q = (
        model.set_params(max_iter=2, random_state=0).fit(x).components_,
        smoothness * GRAPHS[regularizer](x),
    )
    best = converged_codes(x, atoms, 0.075, Q, steps=2000)
    assert objective(x, atoms, model.transform(x), 0.075, Q) < objective(x, atoms, best, 0.075, Q) * (
        1 + 1e-3
    )
    assert distance(model.set_params(tol=1e-8).transform(x), best) < 5e-3


@pytest.mark.parametrize("regularizer", GRAPHS)
def test_each_round_lowers_the_objective_and_atoms_stay_in_the_ball(rng, device, regularizer, monkeypatch):
    from gpuenc.codebooks import dictionary

    parts, states, update = (
        [unit_rows(rng, 60, 8, positive=True) for _ in range(2)],
        [],
        dictionary._better_atoms,
    )

    def recorded(x, atoms, codes, errors):
        better = update(x, atoms, codes, errors)
        states.extend((B.cpu().numpy(), codes.dense(len(B)).cpu().numpy()) for B in (atoms, better))
        return better

    monkeypatch.setattr(dictionary, "_better_atoms", recorded)
    model = ge.DictionaryLearning(
        20, regularizer=regularizer, smoothness=0.5, max_iter=8, tol=0, random_state=0
    )
    model.set_params(device=device).fit(ge.Descriptors.from_list(parts))
    Q = 0.5 * block_diag(*map(GRAPHS[regularizer], parts))
    objectives = [objective(np.vstack(parts), *state, 0.15, Q) for state in states]
    assert len(objectives) == 16
    assert all(later < earlier for earlier, later in pairwise(objectives))
    assert np.linalg.norm(model.components_, axis=1).max() < 1 + 1e-6


def test_planted_atoms_are_found(rng, device):
    atoms = unit_rows(rng, 12, 20)
    x = (rng.normal(size=(1500, 12)) * (rng.random((1500, 12)) < 0.15)) @ atoms
    model = ge.DictionaryLearning(16, max_iter=60, random_state=0, device=device).fit(x.astype(np.float32))
    assert np.abs(atoms @ model.components_.T).max(axis=1).min() > 0.98  # spare atoms split some
    assert distance(model.inverse_transform(model.transform(x)), x) < 0.2


def test_a_smoothness_that_cannot_converge_is_reported(rng, monkeypatch):
    monkeypatch.setattr("gpuenc.codebooks.lasso.MAX_SWEEPS", 2)
    model = ge.DictionaryLearning(8, regularizer="laplacian", smoothness=5, max_iter=1, tol=0)
    with pytest.warns(ConvergenceWarning, match="smoothness"):
        model.fit_transform(unit_rows(rng, 50, 4))


@pytest.mark.filterwarnings("error")
def test_dense_codes_are_announced_before_the_long_work(grey, monkeypatch):
    x = ge.DenseSIFT(8, (4,), root=False).transform([grey[200:400, 100:300]]).values.numpy()
    model = ge.DictionaryLearning(400, alpha=0.075, regularizer="hessian", max_iter=1, random_state=0).fit(x)
    model.transform(x)
    monkeypatch.setattr("gpuenc.codebooks.lasso.Codes.replaced", None)  # every turn of the solver ends there
    with pytest.raises(ConvergenceWarning, match="over 256 atoms"):
        model.transform(512 * x)
    model.set_params(neighbors=3, scale_blocks=False, smoothness=0.3)
    for work in (model.transform, model.fit):
        with pytest.raises(ConvergenceWarning, match="over 256 atoms"):
            work(x)


@pytest.mark.parametrize("regularizer", GRAPHS)
def test_the_callers_default_type_changes_nothing(rng, regularizer):
    x, model = unit_rows(rng, 150, 16), ge.DictionaryLearning(8, regularizer=regularizer, max_iter=2)
    expected = model.set_params(random_state=0).fit_transform(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert distance(model.fit_transform(x), expected) < SAME
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 0}, "alpha"),
        ({"regularizer": "hesian"}, "regularizer.*'hessian'"),
        (
            {"regularizer": "hessian", "neighbors": 2, "tangent_dimensions": 3},
            "tangent_dimensions=3.*neighbors, not 2",
        ),
        ({"neighbors": 1000}, "neighbors may be at most 64"),
        ({"regularizer": "hessian", "neighbors": 64, "tangent_dimensions": 64}, "tangent_dimensions.*most 9"),
        ({"n_components": 10**6}, "n_components may be at most"),
    ],
)
def test_impossible_settings_are_named_before_the_data_is_read(settings, message):
    for estimator in (ge.DictionaryLearning, ge.SparseCoding):
        with pytest.raises(ValueError, match=message):
            estimator(**settings).fit(None)


def test_bad_arguments_and_huge_sets_are_refused(rng):
    with pytest.raises(ValueError, match=r"atoms.*\(3, 4\).*\(4, 5\)"):
        ge.functional.sparse_codes(np.ones((3, 4)), np.ones((4, 5)), 0.1)
    with pytest.raises(ValueError, match="alpha"):
        ge.functional.sparse_codes(np.ones((3, 4)), np.ones((5, 4)), -1)
    with pytest.raises(ValueError, match="at most 200,000, not 200,001"):
        ge.DictionaryLearning(2, regularizer="hessian").fit(rng.random((200_001, 2)))
    assert ge.functional.sparse_codes(np.ones((0, 4)), np.ones((5, 4)), 0.1).shape == (0, 5)
