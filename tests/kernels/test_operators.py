"""The primitives as `torch.library` operators, and their backward passes."""

import numpy as np
import pytest
import torch

from gpuenc import kernels, use_backend
from gpuenc.codebooks.lasso import Codes, Coupling
from gpuenc.kernels import pieces
from gpuenc.kernels.backends import PRIMITIVES
from gpuenc.kernels.layout import Segments, SiftFrames, SiftScale
from tests.kernels.test_backends import run_python
from tests.references import SAME, distance, random_mixture


def examples(device="cpu", dtype=torch.float32):
    """Arguments for each primitive. Every floating-point tensor asks for its gradient."""
    rng = np.random.default_rng(0)

    def tensor(array):
        result = torch.tensor(array, device=device)
        return result.to(dtype).requires_grad_() if result.is_floating_point() else result

    x, centers, mixture = tensor(rng.random((23, 4))), tensor(rng.random((3, 4))), random_mixture(rng, 5, 4)
    mixture, words = list(map(tensor, mixture)), tensor(rng.random((23, 3)).argsort()[:, :2].copy())
    segments = Segments(tensor([0, 0, 9, 9, 10, 21, 23, 23]), tensor(rng.permutation(23)))
    frames = SiftFrames(np.array([[7, 6], [1, 1]]), (SiftScale(2, 1), SiftScale(2, 1, 1, 0.5)))
    fixed = x.detach()
    return {
        "orientation_cells": (tensor(rng.random(43)), frames, 0.005, True),
        "smooth": (tensor(rng.random((2, 7, 6))), np.array([0.2, 0.5, 0.3]), 1, 2),
        "project": (x, tensor(rng.random(4)), centers, tensor(rng.random(3))),
        "nearest": (x, centers, 2),
        "likeliest": (x, *mixture, 2),
        "sum_residuals": (x, segments, centers),
        "sum_clusters": (x, segments, centers, True),
        "mixture_moments": (x, segments, *mixture, words),
        "mixture_densities": (x, *mixture),
        "densest_subset": (words, 1 - torch.eye(3, dtype=torch.int32, device=device), 1),
        "solve_locally": (x, centers, words, words < 2, 0.1),
        "additive_gram": (x, centers, True),
        "lasso": (fixed, centers.detach(), 0.1, words[:3, 0], *Codes.zeros(fixed), *Coupling.none(fixed)[:4]),
        "nearest_within": (x, torch.tensor([0, 9, 23]), 2),
        "hessian_blocks": (fixed, tensor((np.arange(23)[:, None] + np.arange(7)) % 23), 2, True),
    }


def objective(results):
    """A sum that gives each value that has a gradient its own weight."""
    parts = [part for part in ([results] if torch.is_tensor(results) else results) if part.requires_grad]
    return sum(part.flatten() @ torch.arange(part.numel()).to(part).cos() for part in parts)


def inputs_of(arguments):
    return [part for part in arguments if torch.is_tensor(part) and part.requires_grad]


OPERATORS = [primitive for primitive in PRIMITIVES if not primitive.traced]
EVERY = pytest.mark.parametrize("primitive", OPERATORS, ids=lambda primitive: primitive.name)
DIFFERENTIABLE = pytest.mark.parametrize(
    "primitive",
    [
        primitive
        for primitive in OPERATORS
        if primitive.name
        not in ("nearest", "nearest_within", "likeliest", "densest_subset", "lasso", "hessian_blocks")
    ],
    ids=lambda primitive: primitive.name,
)


@EVERY
def test_opcheck(primitive, device):
    operator = getattr(torch.ops.gpuenc, primitive.name)
    report = torch.library.opcheck(operator, primitive.operator.flatten(*examples(device)[primitive.name]))
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_of_a_backward_operator(device):
    flat = kernels.mixture_moments.operator.flatten(*examples(device)["mixture_moments"])
    flat = [part.detach() for part in flat]
    cotangents = [None, torch.ones(7, 2, 5, 4, device=device), None]
    report = torch.library.opcheck(torch.ops.gpuenc.mixture_moments_backward, (cotangents, [0, 4], *flat))
    assert set(report.values()) == {"SUCCESS"}


@DIFFERENTIABLE
@pytest.mark.parametrize("room", [1, 90, 2**20])
def test_pieces_of_any_size_give_the_torch_bodys_gradients(primitive, device, monkeypatch, room):
    arguments = examples(device)[primitive.name]
    inputs = inputs_of(arguments)
    expected = torch.autograd.grad(objective(primitive.body("torch")(*arguments)), inputs)
    for name in ("gpuenc.chunks.budget", "gpuenc.kernels.pieces.budget"):
        monkeypatch.setattr(name, lambda device: room)
    gradients = torch.autograd.grad(objective(primitive(*arguments)), inputs)
    assert max(map(distance, gradients, expected)) < SAME


def test_pieces_are_bounded_in_rows_and_in_segments():
    lengths = torch.tensor([5000] + [1] * 100)
    segments, table = Segments(torch.cat([torch.zeros(1).long(), lengths.cumsum(0)])), torch.ones(1024, 64)
    parts = list(pieces.mixture_moments(torch.ones(5100, 64), segments, table[:, 0], table, table, None))
    assert max(part.rows.stop - part.rows.start for part in parts) * 1024 <= 2**20
    assert max(part.results.stop - part.results.start for part in parts) * 2 * table.numel() <= 2**20


@pytest.mark.parametrize("frozen", [0, 1])
def test_only_some_arguments_may_ask_for_gradients(frozen):
    arguments = list(examples()["additive_gram"])
    arguments[frozen] = arguments[frozen].detach()
    found, expected = (
        torch.autograd.grad(objective(function(*arguments)), arguments[1 - frozen])[0]
        for function in (kernels.additive_gram, kernels.additive_gram.body("torch"))
    )
    assert distance(found, expected) < SAME


def test_the_forward_pass_keeps_its_fast_body_and_only_its_arguments(body):
    x, segments, *mixture, _ = examples(body.device)["mixture_moments"]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), use_backend(body.backend):
        moments = kernels.mixture_moments(x, segments, *mixture)
    assert body.ran == [f"gpuenc.kernels.{body.backend}_bodies.moments"]
    assert [part.requires_grad for part in moments] == [True, True, False]
    assert [part.data_ptr() for part in saved] == [part.data_ptr() for part in (x, *segments, *mixture)]


def test_second_derivatives():
    x, segments, *mixture, _ = examples(dtype=torch.float64)["mixture_moments"]
    assert torch.autograd.gradgradcheck(
        lambda x, *mixture: kernels.mixture_moments(x, segments, *mixture)[:2], (x, *mixture), fast_mode=True
    )


def test_training_does_not_load_the_compiler():
    code = """
import sys, torch, gpuenc
before = set(sys.modules)
x = torch.rand(2, 9, 3, requires_grad=True)
gpuenc.functional.fisher_vector(x, torch.ones(1), torch.ones(1, 3), torch.ones(1, 3)).sum().backward()
print(sorted({"torch._dynamo", "sympy"} & (set(sys.modules) - before)))
"""
    assert run_python(code) == "[]"
