import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuenc as ge
from gpuenc.functional import fisher_vector
from tests import references
from tests.references import SAME, distance, draw, random_mixture, unit


@pytest.mark.parametrize("improved", [False, True])
def test_matches_vlfeat_on_real_sift(vlfeat, grey, device, improved):
    sets = ge.DenseSIFT().transform([grey[:200, :300], grey[200:, 300:], grey[:100, 400:]])
    sets = sets.with_values(ge.PCA(80).fit_transform(sets.values))
    fitted = ge.GaussianMixture(64, max_iter=5, tol=0, random_state=0).fit(sets.values)
    mixture = fitted.weights_, fitted.means_, fitted.covariances_
    for vector, x in zip(fisher_vector(sets.to(device), *mixture, improved), sets, strict=True):
        expected = vlfeat.fisher(x.double().numpy(), *(array.astype(float) for array in mixture), improved)
        assert distance(vector, expected) < SAME


@pytest.mark.parametrize(
    "settings",
    [{}, {"improved": False}, {"power": 0.3}, {"power": 0.25}, {"power": 1}, {"weight_block": True}],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, SAME), (torch.float64, 1e-9)])
def test_matches_the_definition(rng, device, settings, dtype, tolerance):
    mixture = random_mixture(rng, 7, 5)
    sets = [draw(rng, mixture, count) for count in (40, 0, 1)]
    vectors = fisher_vector([torch.tensor(x, dtype=dtype, device=device) for x in sets], *mixture, **settings)
    assert (vectors.dtype, vectors.device.type) == (dtype, device)
    for vector, x in zip(vectors, sets, strict=True):
        assert distance(vector, references.fisher_vector(x, *mixture, **settings)) < tolerance


@given(
    pyramid=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=3),
    improved=st.booleans(),
    weight_block=st.booleans(),
)
def test_any_pyramid_is_its_regions_encoded_one_by_one(pyramid, improved, weight_block):
    rng = np.random.default_rng(0)
    mixture = random_mixture(rng, 3, 4)
    sets = [draw(rng, mixture, count) for count in (30, 0, 4)]
    positions = [rng.random((len(x), 2), np.float32) for x in sets]
    positions[0][:4] = [[0, 0], [1, 1], [0.5, 0.25], [1 / 3, 2 / 3]]
    batch = ge.Descriptors.from_list(sets, positions)
    vectors = fisher_vector(batch, *mixture, improved, pyramid=pyramid, weight_block=weight_block)
    for vector, x, places in zip(vectors, sets, positions, strict=True):
        parts = [
            references.fisher_vector(x[inside], *mixture, improved, 0.5, weight_block)
            for inside in references.regions(places, pyramid)
        ]
        assert distance(vector, unit(np.concatenate(parts)) if improved else np.concatenate(parts)) < SAME


def test_estimator_encodes_with_its_own_mixture(rng, device):
    sets = [rng.normal(size=(count, 4)).astype(np.float32) for count in (200, 100)]
    encoder = ge.FisherVector(
        3, power=0.7, weight_block=True, n_samples=1000, random_state=0, device=device
    ).fit(sets)
    mixture = encoder.mixture_.weights_, encoder.mixture_.means_, encoder.mixture_.covariances_
    assert (
        distance(encoder.transform(sets)[1], references.fisher_vector(sets[1], *mixture, True, 0.7, True))
        < SAME
    )
    assert encoder.dimension == 3 * 9
    # A sample larger than the data is the data: EM keeps its mean.
    np.testing.assert_allclose(mixture[0] @ mixture[1], np.vstack(sets).mean(axis=0), atol=1e-5)


def test_gradients(rng, device):
    mixture = random_mixture(rng, 3, 2, spread=0.3)
    arguments = [
        torch.tensor(a, dtype=torch.float64, device=device, requires_grad=True)
        for a in (draw(rng, mixture, 6), *mixture)
    ]
    positions = rng.random((6, 2))

    def encode(x, *mixture):
        return fisher_vector(
            ge.Descriptors(x, [0, 4, 4, 6], positions), *mixture, pyramid=[(1, 1), (2, 2)], weight_block=True
        )

    assert torch.autograd.gradcheck(encode, arguments, nondet_tol=1e-12)


@pytest.mark.parametrize("weight_block", [False, True])
def test_a_component_without_weight_leaves_the_other_gradients_as_they_are(rng, device, weight_block):
    mixture = random_mixture(rng, 4, 3)
    x = draw(rng, mixture, 20)[None]
    mixture[0][0] = 0

    def gradients(*arrays):
        inputs = [torch.tensor(a, device=device, requires_grad=True) for a in arrays]
        return torch.autograd.grad(fisher_vector(*inputs, weight_block=weight_block).sum(), inputs)

    (by_x, *by_mixture), expected = gradients(x, *mixture), gradients(x, *(a[1:] for a in mixture))
    assert all(part[0].isfinite().all() for part in by_mixture)
    assert max(map(distance, [by_x, *(part[1:] for part in by_mixture)], expected)) < SAME


def test_the_graph_keeps_no_tensor_of_rows_by_components(rng, device):
    mixture = random_mixture(rng, 256, 8)
    x, saved = torch.tensor(draw(rng, mixture, 4096)[None], device=device, requires_grad=True), []

    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel()), lambda _: None
    ):
        fisher_vector(x, *mixture)
    assert max(saved) == x.numel()


def test_more_values_than_a_32_bit_index_holds(rng, device):
    if device == "cpu" or torch.cuda.get_device_properties(0).total_memory < 30e9:
        pytest.skip("needs a GPU with 30 GB of memory")
    mixture = random_mixture(rng, 16, 128)
    x = draw(rng, mixture, 1000)
    vectors = fisher_vector(torch.tensor(x, device="cuda").expand(17_000, -1, -1), *mixture)
    assert distance(vectors[[0, -1]], np.tile(references.fisher_vector(x, *mixture), (2, 1))) < SAME


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w, m, v: (w, m.T, v), r"means must have shape \(7, 5\).*\(9, 5\).*\(5, 7\)"),
        (lambda w, m, v: (w, m[:, :4], v[:, :4]), r"\(9, 5\).*\(7, 4\)"),
        (lambda w, m, v: (w, m, v * 0), "variances must be above 0"),
        (lambda w, m, v: (-w, m, v), "weights at least 0"),
        (lambda w, m, v: (w, m * np.nan, v), "means holds NaN"),
    ],
)
def test_a_bad_mixture_is_named(rng, spoil, message):
    mixture = random_mixture(rng, 7, 5)
    with pytest.raises(ValueError, match=message):
        fisher_vector([draw(rng, mixture, 9)], *spoil(*mixture))


@pytest.mark.parametrize("pyramid", [[], [2], [(0, 1)], [(1.5, 2)], [(1, 1), (2,)], "2x2", [(100, 100)]])
def test_a_bad_pyramid_is_named(pyramid):
    with pytest.raises(ValueError, match="pyramid"):
        ge.FisherVector(pyramid=pyramid).check_parameters()


def test_a_starved_weight_keeps_the_gradients_finite(rng):
    mixture = random_mixture(rng, 3, 4)
    logits = torch.tensor([0.0, 0.0, -60.0], requires_grad=True)
    x, means, variances = map(torch.as_tensor, (draw(rng, mixture, 50)[None], *mixture[1:]))
    ge.functional.fisher_vector(x, logits.softmax(0), means, variances).sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[0] != 0
