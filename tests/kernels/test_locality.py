"""Every body of LLC's small solves against float64 loops."""

import numpy as np
import pytest

from gpuenc import kernels
from tests.references import distance


def solve_locally(row, neighbors, free):
    z = neighbors.astype(float) - row
    system = z @ z.T / ((z**2).sum() or 1) + 1e-4 * np.eye(len(z))
    v = np.zeros(len(z))
    v[free] = np.linalg.solve(system[np.ix_(free, free)], np.ones(free.sum()))
    return np.where(free, v, 1 - system @ v)


def check(body, rng, x, atoms, k, share_free=1.0):
    x, atoms = x.astype(np.float32), atoms.astype(np.float32)
    words = np.array([rng.permutation(len(atoms))[:k] for _ in x])
    free = rng.random(words.shape) < share_free
    solutions = body(kernels.solve_locally, x, atoms, words, free, 1e-4)
    for solution, row, chosen, marks in zip(solutions, x, words, free, strict=True):
        assert distance(solution, solve_locally(row, atoms[chosen], marks)) < 2e-5


@pytest.mark.parametrize(("k", "D"), [(1, 3), (5, 1), (3, 18), (5, 128), (7, 82), (20, 130), (5, 2560)])
def test_any_shape(body, rng, k, D):
    if body.interpreted and D > 20:
        pytest.skip("too slow in Triton's interpreter")
    check(body, rng, rng.normal(size=(37 if body.interpreted else 1037, D)), rng.normal(size=(40, D)), k)


def test_unknowns_held_at_zero_give_their_slack(body, rng):
    check(body, rng, rng.normal(size=(30, 3)), rng.normal(size=(40, 3)), 5, share_free=0.6)


@pytest.mark.parametrize(("offset", "scale"), [(1e4, 1), (0, 1e-25), (0, 1e25)])
def test_any_offset_and_scale(body, rng, offset, scale):
    check(body, rng, rng.normal(offset, scale, (30, 3)), rng.normal(offset, scale, (40, 3)), 3)


def test_row_that_equals_all_its_atoms(body, rng):
    check(body, rng, np.ones((2, 3)), np.ones((4, 3)), 3)
