"""`gpuenc.functional` under `torch.compile` and autocast."""

from functools import partial

import numpy as np
import pytest
import torch

import gpuenc as ge
from gpuenc import functional as F
from tests.references import SAME, distance, random_mixture

FUNCTIONS = {
    "sparse": partial(F.sparse_fisher_vector, neighbors=2, layout="scikit-image"),
    "local": partial(F.local_gaussians, neighbors=2, power=0.25),
    "kdn": lambda x, w, m, v: F.kdn_fisher_vector(x, w, m, v, m, 4, 2, keep_best=True),
    "bag": lambda x, w, m, v: F.bag_of_words(x, m),
    "soft bag": lambda x, w, m, v: F.bag_of_words(x, m, assignment="soft", sigma=0.8),
    "cosine vlad": lambda x, w, m, v: F.vlad(x, m, assignment="cosine", by_mass=True),
    "soft vlad": lambda x, w, m, v: F.vlad(x, m, assignment="soft", sigma=0.8),
    "llc": lambda x, w, m, v: F.llc(x, m, 3),
    "nonnegative llc": lambda x, w, m, v: F.llc(x, m, 3, nonnegative=True),
    "lasso": lambda x, w, m, v: F.sparse_codes(x[0], m, 0.5),
    "intersection": lambda x, w, m, v: F.intersection_kernel(x[0], v),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def arguments_for(rng, device, B=3, N=20):
    arrays = rng.normal(size=(B, N, 4)).astype(np.float32), *random_mixture(rng, 5, 4)
    return [torch.tensor(array, device=device, requires_grad=True) for array in arrays]


def outcome(function, arguments, inputs=None):
    """The vectors, and the gradients of a sum of them."""
    vectors = function(*arguments)
    if not vectors.requires_grad:
        return [vectors]
    loss = (vectors * torch.arange(vectors.numel()).to(vectors).cos().view_as(vectors)).sum()
    return [vectors, *torch.autograd.grad(loss, inputs or arguments, materialize_grads=True)]


def assert_same(found, expected):
    assert [distance(a, b) < SAME for a, b in zip(found, expected, strict=True)] == [True] * len(expected)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "eager", **options})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_under_autocast_it_gives_the_same_vectors_and_gradients(rng, device, name):
    arguments = arguments_for(rng, device)
    expected = outcome(FUNCTIONS[name], arguments)
    backend = (
        "aot_eager" if name in ("soft vlad", "cosine vlad", "llc", "lasso") else "eager"
    )  # the quicker one
    for function in (FUNCTIONS[name], compiled(FUNCTIONS[name], backend=backend)):
        assert_same(outcome(torch.autocast(device)(function), arguments), expected)


def test_one_graph_serves_all_sizes(rng, device):
    function = compiled(F.vlad, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", (3, 20)), ("fail_on_recompile", (7, 11))):
        arguments = arguments_for(rng, device, *sizes)[::2]
        with torch.compiler.set_stance(stance):
            assert_same(outcome(function, arguments), outcome(F.vlad, arguments))


def test_inductor_gives_the_same_and_keeps_the_checks(rng, device):
    function, arguments = compiled(F.fisher_vector, backend="inductor"), arguments_for(rng, device)
    function = torch.autocast(device)(function)
    assert_same(outcome(function, arguments), outcome(F.fisher_vector, arguments))
    for place, value, message in [
        (0, np.nan, "item 2 holds NaN or infinity, in its row 0"),
        (1, -1, "weights at least 0"),
        (2, np.inf, "means holds NaN"),
        (3, 0, "variances must be above 0"),
    ]:
        spoilt = [part.detach().clone() for part in arguments]
        spoilt[place][2] = value
        with pytest.raises(ValueError, match=message):
            function(*(part.requires_grad_() for part in spoilt))


def test_a_numpy_codebook_and_half_precision_descriptors(rng, device):
    x, mixture = arguments_for(rng, device)[0].detach().bfloat16(), random_mixture(rng, 5, 4)
    assert distance(compiled(F.fisher_vector)(x, *mixture), F.fisher_vector(x.float(), *mixture)) < SAME


@pytest.mark.parametrize(("module", "encoder"), [("FisherVector", ge.FisherVector), ("NetVLAD", ge.VLAD)])
def test_modules_on_maps_with_a_pyramid(rng, device, module, encoder):
    rows = ge.Descriptors.from_list([rng.normal(size=(99, 4))], [rng.random((99, 2))])
    fitted = encoder(3, pyramid=[(1, 1), (2, 2)], random_state=0).fit(rows)
    layer = getattr(ge.nn, module)(fitted).to(device)
    maps = torch.tensor(rng.normal(size=(2, 4, 5, 6)), dtype=torch.float32, device=device, requires_grad=True)
    inputs = [maps, *layer.parameters()]
    assert_same(outcome(compiled(layer), [maps], inputs), outcome(layer, [maps], inputs))
