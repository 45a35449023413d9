"""Every body of the graphs' primitives against float64 loops."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from gpuenc import kernels
from tests.references import distance
from tests.sparse import hessian_block, neighborhood


@pytest.mark.parametrize(("k", "D", "offset"), [(1, 3, 0), (6, 82, 0), (11, 3, 1e4)])
def test_neighbours_stay_within_their_set(body, rng, k, D, offset, monkeypatch):
    monkeypatch.setattr("gpuenc.chunks.budget", lambda device: 50_000)
    offsets = np.cumsum([0, 5, 0, 1, 230, 11, 40, 101])
    x = rng.normal(offset, size=(offsets[-1], D)).astype(np.float32)
    found = body(kernels.nearest_within, x, torch.from_numpy(offsets), k)
    for start, stop in pairwise(offsets):
        for i in range(stop - start):
            members = neighborhood(x[start:stop].astype(float), i, k - 1)
            assert sorted(found[start + i] - start) == sorted(members + [i] * (k - len(members)))


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize(("k", "t", "D"), [(10, 2, 130), (10, 2, 2), (4, 1, 3), (20, 3, 17)])
def test_hessian_blocks(body, rng, k, t, D, scaled):
    x = (1e3 + rng.normal(size=(50, D)) / np.arange(1, D + 1)).astype(np.float32)
    members = np.array([neighborhood(x, i, k) for i in range(len(x))])
    for block, points in zip(body(kernels.hessian_blocks, x, members, t, scaled), x[members], strict=True):
        assert distance(block, hessian_block(points.astype(float), t, scaled)) < 2e-4


@pytest.mark.parametrize("scaled", [True, False])
def test_equal_and_collinear_neighbours(body, rng, scaled):
    line = np.arange(6)[:, None] * np.array([1.0, 2, -1])
    x, members = (
        np.vstack([np.ones((6, 3)), line]).astype(np.float32),
        np.arange(12).reshape(2, 6).repeat(6, 0),
    )
    blocks = body(kernels.hessian_blocks, x, members, 2, scaled)
    assert not blocks[0].any()
    assert distance(blocks[6], hessian_block(line, 1, scaled)) < 2e-4
