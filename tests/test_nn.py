import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpuenc as ge
from tests.encoders.words import PYRAMID, placed_sets
from tests.references import SAME, distance, unit

ENCODERS = [
    ge.FisherVector(3),
    ge.FisherVector(3, pyramid=PYRAMID, power=0.7, layout="scikit-image"),
    ge.KDNFisherVector(4, candidates=3, keep=2),
    ge.SparseFisherVector(4, neighbors=2),
    ge.VLAD(3, assignment="soft"),
    ge.VLAD(3, assignment="soft", sigma=2, pyramid=PYRAMID, by_mass=True, power=0.5, per_block=False),
]
BOTH = pytest.mark.parametrize("encoder", [ENCODERS[0], ENCODERS[4]], ids=["Fisher", "NetVLAD"])


def started(encoder, sets):
    encoder = clone(encoder).set_params(random_state=0).fit(sets)
    return encoder, (ge.nn.NetVLAD if isinstance(encoder, ge.VLAD) else ge.nn.FisherVector)(encoder)


def shake(module, scale):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data += scale * torch.randn(parameter.shape, generator=generator)


@pytest.mark.parametrize("encoder", ENCODERS, ids=repr)
def test_it_starts_as_its_encoder(rng, device, encoder):
    *_, batch = placed_sets(rng, device=device)
    encoder, module = started(encoder, batch)
    vectors = module.to(device)(batch)
    assert vectors.shape == (4, module.dimension)
    assert distance(vectors, encoder.transform(batch)) < SAME


@pytest.mark.parametrize("assignment", ["hard", "cosine"])
def test_a_small_sigma_starts_as_hard_vlad(rng, assignment):
    sets = torch.tensor(rng.normal(size=(3, 50, 6)), dtype=torch.float32)
    encoder = ge.VLAD(3, assignment=assignment, random_state=0).fit(sets)
    assert distance(ge.nn.NetVLAD(encoder, sigma=0.005)(sets), encoder.transform(sets)) < SAME


def test_netvlad_is_the_papers_layer(rng):
    x = rng.normal(size=(40, 6))
    _, module = started(ENCODERS[4], [x])
    shake(module, 0.3)
    centers, anchors, biases = (part.double().numpy(force=True) for part in module.parameters())
    w, b = anchors / module.sigma**2, biases - (anchors**2).sum(axis=1) / (2 * module.sigma**2)
    q = torch.tensor(x @ w.T + b).softmax(dim=1).numpy()
    blocks = [unit(share @ (x - center)) for share, center in zip(q.T, centers, strict=True)]
    assert distance(module([torch.tensor(x)])[0], unit(np.concatenate(blocks))) < SAME


@pytest.mark.parametrize("encoder", [ENCODERS[1], ENCODERS[5]], ids=["Fisher", "NetVLAD"])
def test_a_map_is_its_columns_at_their_places(rng, encoder):
    maps = rng.normal(size=(2, 6, 5, 7)).astype(np.float32)
    places = [((x + 0.5) / 7, (y + 0.5) / 5) for y in range(5) for x in range(7)]
    batch = ge.Descriptors.from_list([image.reshape(6, -1).T for image in maps], [places] * 2)
    encoder, module = started(encoder, batch)
    assert distance(module(torch.tensor(maps)), encoder.transform(batch)) < SAME


@BOTH
def test_gradients(rng, encoder):
    x = torch.tensor(rng.normal(size=(2, 15, 2)), requires_grad=True)
    module = started(encoder, x)[1].double()
    shake(module, 0.1)
    names, parameters = zip(*module.named_parameters(), strict=True)

    def encode(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(encode, (x, *parameters), fast_mode=True, atol=1e-4)


@BOTH
def test_training_the_codebook_alone_lowers_the_loss(rng, device, encoder):
    sets = torch.tensor(rng.normal(size=(8, 30, 4)), dtype=torch.float32, device=device)
    encoder, module = started(encoder, sets)
    before, targets = encoder.transform(sets), torch.arange(8, device=device) % 2
    head = torch.tensor(rng.normal(size=(module.dimension, 2)), dtype=torch.float32, device=device) * 3
    optimizer, losses = torch.optim.Adam(module.to(device).parameters(), lr=0.05), []
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast(device):
            loss = torch.nn.functional.cross_entropy(module(sets) @ head, targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert all(parameter.grad.any() for parameter in module.parameters())
    assert torch.equal(encoder.transform(sets), before)


def test_a_trained_mixture_stays_valid_and_can_be_saved(rng, tmp_path):
    sets = torch.tensor(rng.normal(size=(2, 30, 4)), dtype=torch.float32)
    encoder = ge.FisherVector.from_mixture(([0.5, 0, 0.5], rng.normal(size=(3, 4)), np.ones((3, 4))))
    module = ge.nn.FisherVector(encoder)
    module(sets).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    shake(module, 1)
    ge.save(module.to_encoder(), tmp_path / "trained")
    assert distance(ge.load(tmp_path / "trained").transform(sets), module(sets)) < SAME
    restored = ge.nn.FisherVector(encoder)
    restored.load_state_dict(module.state_dict())
    assert torch.equal(restored(sets), module(sets))

    module.log_variances.data[:, :2] = torch.tensor([-500, 500])
    assert module.weights[1] == 0
    assert module.weights.sum().item() == pytest.approx(1)
    assert module(sets).isfinite().all()


@BOTH
def test_errors_name_their_cause(rng, encoder):
    _, module = started(encoder, rng.normal(size=(2, 30, 4)))
    with pytest.raises(NotFittedError):
        type(module)(encoder)
    with pytest.raises(TypeError, match=r"expected a fitted gpuenc\..*not LLC"):
        type(module)(ge.LLC())
    with pytest.raises(ValueError, match=r"\(8, 5\).*\(N, 4\)"):
        module(torch.ones(1, 5, 2, 4))
    with pytest.raises(ValueError, match="item 0 holds NaN"):
        module(torch.full((1, 2, 4), torch.nan))
    shake(module, torch.nan)
    with pytest.raises(ValueError, match="holds NaN"):
        module(torch.ones(1, 2, 4))
