"""Sparse coding and its graphs as plain float64 loops. Nothing here imports gpuenc."""

from itertools import combinations_with_replacement

import numpy as np


def unit_rows(rng, N, D, positive=False):
    rows = np.abs(rng.normal(size=(N, D))) if positive else rng.normal(size=(N, D))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def objective(x, atoms, codes, alpha, Q=None):
    x, atoms, codes = (np.asarray(part, float) for part in (x, atoms, codes))
    energy = 0 if Q is None else np.trace(codes.T @ Q @ codes)
    return ((x - codes @ atoms) ** 2).sum() / 2 + alpha * np.abs(codes).sum() + energy / 2


def converged_codes(x, atoms, alpha, Q=None, steps=4000):
    """By accelerated proximal gradient steps, which share nothing with an active-set solver."""
    x, atoms = np.asarray(x, float), np.asarray(atoms, float)
    Q = np.zeros((len(x), len(x))) if Q is None else Q
    bound = np.linalg.norm(atoms, 2) ** 2 + np.linalg.norm(Q, 2)
    codes = ahead = np.zeros((len(x), len(atoms)))
    for step in range(steps):
        moved = ahead - ((ahead @ atoms - x) @ atoms.T + Q @ ahead) / bound
        codes, before = np.sign(moved) * (np.abs(moved) - alpha / bound).clip(min=0), codes
        ahead = codes + step / (step + 3) * (codes - before)
    return codes


def neighborhood(x, i, k):
    return [i, *[j for j in np.argsort(np.linalg.norm(x - x[i], axis=1), kind="stable") if j != i][:k]]


def laplacian(x, k=5):
    x, W = np.asarray(x, float), np.zeros((len(x), len(x)))
    for i in range(len(x)):
        for j in neighborhood(x, i, k)[1:]:
            a, b = x[i] / np.abs(x[i]).sum(), x[j] / np.abs(x[j]).sum()
            W[i, j] = np.minimum(np.abs(a), np.abs(b))[a * b > 0].sum()
    W = (W + W.T) / 2
    return np.diag(W.sum(axis=1)) - W


def hessian_block(points, t, scaled):
    axes = np.linalg.svd(points - points.mean(axis=0))[2][:t]
    u = (points[1:] - points[0]) @ axes.T
    if scaled:
        u /= np.sqrt((u**2).sum(axis=1).mean())
    pairs = list(combinations_with_replacement(range(t), 2))
    fit = np.linalg.pinv(np.column_stack([u[:, r] * u[:, s] for r, s in pairs] + [u]))
    block = np.zeros((len(points), len(points)))
    for (r, s), h in zip(pairs, fit, strict=False):
        h = np.append(-h.sum(), h)
        block += (4 if r == s else 2) * np.outer(h, h)
    return block / np.trace(block) if scaled else block


def hessian(x, k=10, t=2, scaled=True):
    x, Q = np.asarray(x, float), np.zeros((len(x), len(x)))
    for i in range(len(x)):
        members = neighborhood(x, i, k)
        Q[np.ix_(members, members)] += hessian_block(x[members], t, scaled)
    return Q


GRAPHS = {None: lambda x: np.zeros((len(x), len(x))), "laplacian": laplacian, "hessian": hessian}
