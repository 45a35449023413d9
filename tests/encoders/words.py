"""Inputs and float64 assignments that the tests of the vocabulary encoders share."""

import numpy as np
import torch
from scipy.special import softmax

import gpuenc as ge
from tests.references import squared_distances

PYRAMID = [(1, 1), (2, 2), (3, 1)]


def placed_sets(rng, D=6, lengths=(90, 0, 1, 7), device="cpu"):
    """Float32 sets, their positions, and both as `Descriptors`."""
    sets = [rng.normal(size=(n, D)).astype(np.float32) for n in lengths]
    positions = [rng.random((n, 2), np.float32) for n in lengths]
    return sets, positions, ge.Descriptors.from_list(sets, positions).to(device)


def random_words(rng, K=9, D=6):
    return rng.normal(size=(K, D)).astype(np.float32)


def assignments(x, centers, sigma=None):
    """(N, K) hard weights, or soft ones for a σ."""
    distances = squared_distances(x, centers)
    if sigma is None:
        return np.eye(len(centers))[distances.argmin(axis=1)]
    q = softmax(-distances / (2 * sigma**2), axis=1)
    return q * (q >= 1e-6)


def check_gradients(rng, encode):
    """`encode(sets, words)` against finite differences, with an empty set and empty regions."""
    _, _, batch = placed_sets(rng, 3, (6, 0, 2))
    x, words = (
        batch.values.double().requires_grad_(),
        torch.tensor(rng.normal(size=(4, 3)), requires_grad=True),
    )
    assert torch.autograd.gradcheck(
        lambda x, words: encode(batch.with_values(x), words), (x, words), fast_mode=True, atol=1e-4
    )
