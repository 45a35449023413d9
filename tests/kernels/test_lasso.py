"""Every body of the lasso against its optimality conditions, which define the solution."""

import numpy as np
import pytest

from gpuenc import kernels
from tests.sparse import unit_rows


def dense(words, values, K):
    codes = np.zeros((len(words), K))
    np.add.at(codes, (np.arange(len(words))[:, None], words), values)
    return codes


def check(body, x, atoms, alpha, rows=None, start=None, ridge=None, links=None, tolerance=1e-3):
    N, K = len(x), len(atoms)
    rows = np.arange(N) if rows is None else rows
    start = start or (np.zeros((N, 1), np.int32), np.zeros((N, 1), np.float32))
    ridge = np.zeros(N, np.float32) if ridge is None else ridge
    links = links or (np.zeros(N + 1, np.int64), np.zeros((0, 1), np.int64), np.zeros((0, 1), np.float32))
    words, values, gains = body(kernels.lasso, x, atoms, alpha, rows, *start, ridge, *links)
    assert (np.diff((values != 0).astype(int), axis=1) <= 0).all()

    before, B = dense(*start, K), atoms.astype(float)
    for i, code, gain in zip(rows, dense(words, values, K), gains, strict=True):
        lines = slice(links[0][i], links[0][i + 1])
        pull = links[2][lines].ravel() @ before[links[1][lines].ravel()]
        slope = B @ (x[i] - code @ B) - pull - ridge[i] * (code - before[i])
        assert np.abs(slope).max() <= alpha * (1 + tolerance)
        np.testing.assert_allclose(slope[code != 0], alpha * np.sign(code[code != 0]), rtol=tolerance)
        costs = [
            ((x[i] - c @ B) ** 2).sum() / 2
            + alpha * np.abs(c).sum()
            + c @ pull
            + ridge[i] * ((c - before[i]) ** 2).sum() / 2
            for c in (before[i], code)
        ]
        assert gain == pytest.approx(costs[0] - costs[1], rel=1e-3, abs=1e-5 * abs(costs[0]))
    return words, values


@pytest.mark.parametrize(
    ("K", "D"), [(1, 1), (3, 1), (1, 3), (257, 3), (3, 82), (257, 130), (4097, 16), (40, 2560)]
)
@pytest.mark.parametrize("N", [1, 101])
def test_any_shape(body, rng, N, K, D):
    if body.interpreted and (N > 1 or K * D > 1000):
        pytest.skip("too slow in Triton's interpreter")
    check(body, unit_rows(rng, N, D), unit_rows(rng, K, D), 0.1 / np.sqrt(np.sqrt(D)))


def test_strongly_correlated_atoms_and_zero_rows(body, rng):
    x = unit_rows(rng, 2 if body.interpreted else 100, 32, positive=True)
    x[::4] = 0
    _, values = check(body, x, unit_rows(rng, 300, 32, positive=True), 0.02)
    assert not values[::4].any()


def test_copied_and_zero_atoms(body, rng):
    atoms = unit_rows(rng, 20, 8)
    check(
        body,
        unit_rows(rng, 2 if body.interpreted else 50, 8),
        np.vstack([atoms, atoms, -atoms, 0 * atoms]),
        0.02,
    )


def test_a_tiny_alpha_fills_the_whole_rank(body, rng):
    N, K, D = (1, 20, 8) if body.interpreted else (6, 200, 70)
    _, values = check(body, 512 * unit_rows(rng, N, D), unit_rows(rng, K, D), 0.05, tolerance=5e-3)
    assert (values != 0).sum(axis=1).max() == D


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_any_scale(body, rng, scale):
    x = unit_rows(rng, 1 if body.interpreted else 20, 8) * np.float32(scale)
    check(body, x, unit_rows(rng, 30, 8), 0.1 * scale)


@pytest.mark.parametrize("alpha", [0.05, 0.002])
def test_chosen_rows_from_a_start_with_a_ridge_and_links(body, rng, alpha):
    N, K = (3, 10) if body.interpreted else (60, 90)
    x, atoms = unit_rows(rng, N, 12), unit_rows(rng, K, 12)
    start = check(body, unit_rows(rng, N, 12), atoms, 0.1)
    offsets = np.append(0, rng.integers(0, 4, N).cumsum())
    links = offsets, rng.integers(0, N, (offsets[-1], 5)), 0.05 * unit_rows(rng, offsets[-1], 5)
    ridge = (rng.random(N) * rng.integers(0, 2, N)).astype(np.float32)
    ridge[np.diff(offsets) > 0] += 0.1  # without it, a pull could make the objective unbounded
    check(body, x, atoms, alpha, rng.permutation(N)[: N * 3 // 4], start, ridge, links)


def test_codes_too_wide_for_any_kernel_beside_narrow_ones(body, rng):
    if body.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    ridge = np.float32([1, 0, 1, 0])
    _, values = check(body, unit_rows(rng, 4, 8), unit_rows(rng, 200, 8), 0.002, ridge=ridge)
    assert ((values != 0).sum(axis=1) > 128).tolist() == [True, False, True, False]


def test_no_rows(body, rng):
    words, values = check(body, unit_rows(rng, 3, 4), unit_rows(rng, 5, 4), 0.1, np.arange(0))
    assert words.shape == values.shape == (0, 1)
