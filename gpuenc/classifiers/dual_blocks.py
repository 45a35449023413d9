"""Many linear SVMs on rows that are read in blocks (block minimisation, after Yu et al., 2010).

The dual of ½|w|² + Σ cᵢ max(0, 1 − yᵢ w·xᵢ)² maximises Σ αᵢ − ½|w|² − Σ αᵢ² / 4cᵢ over α ≥ 0, with
w = Σ αᵢyᵢxᵢ. One reading of a block gives its scores and its Gram matrix, which are all that it takes to
improve that block's α in every problem. Tensors have one row for each problem.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import send, to_numpy
from gpuenc.classifiers.spaces import float32_suffices
from gpuenc.kernels.numba_bodies.runtime import kernel, run, spans
from gpuenc.kernels.numba_bodies.team import on_new_threads
from gpuenc.products import add_product, product
from gpuenc.rows import Rows

type Targets = Callable[[Any], tuple[Tensor, Tensor]]  # the signs and costs of the rows at an index

# Larger blocks save passes, but a row's share of the Gram matrix grows with them.
_BLOCK_ROWS = {"cpu": 256, "cuda": 1024}
_BLOCK_ROUNDS = 20  # of coordinate ascent
_MOMENTUM_DELAY = 20  # sweeps until the momentum is ½: only a problem that lasts needs much
_NEAR = 0.05  # a row that lies farther beyond every problem's margin is set aside
_PASSES_ASIDE = 2  # all rows return once so many passes' worth of the others have been read


class DualSolver:
    """The weights lie on the rows' device, and all that belongs to single rows lies on the host."""

    def __init__(self, rows: Rows, targets: Targets, intercept: bool, tol: float) -> None:
        self.rows, self.targets, self.intercept, self.tol = rows, targets, float(intercept), tol
        count = len(targets(slice(0))[0])
        self.alphas = torch.zeros(count, len(rows), dtype=torch.float64)
        dtype = rows.dtype if float32_suffices(rows.device, 0) else torch.float64
        self.coef = torch.zeros(count, rows.shape[1], dtype=dtype, device=rows.device)
        self.offsets = torch.zeros(count, 1, dtype=torch.float64)
        self.needed = np.ones(len(rows), bool)
        self.rng = np.random.default_rng(0)

    def solve(self, max_iter: int) -> tuple[Tensor, int, bool]:
        """The (K, D + 1) weights with the intercept last, the number of sweeps, and whether all converged."""
        sweeps, converged = self._iterate(max_iter)
        return torch.cat([self.coef.double(), send(self.offsets, self.coef.device)], dim=1), sweeps, converged

    def _iterate(self, max_iter: int) -> tuple[int, bool]:
        state, read = self._state(), 0
        ages, gaps = torch.zeros_like(self.offsets), torch.full_like(self.offsets, torch.inf)
        for sweeps in range(1, max_iter + 1):
            state = self._extrapolate(state, ages / (ages + _MOMENTUM_DELAY))
            read += int(self.needed.sum())
            earlier, gaps = gaps, self._sweep()
            ages = torch.where(gaps < earlier, ages + 1, ages / 2)
            # A sweep meets each block at other weights, so only a pass that changes nothing is proof.
            if self._closed(gaps):
                if self._closed(gaps := self._measure()):
                    return sweeps, True
                read = 0
            elif read >= _PASSES_ASIDE * len(self.rows):
                self.needed[:], read = True, -len(self.rows)
        return max_iter, False

    def _closed(self, gaps: Tensor) -> bool:
        objectives = self.alphas.sum(dim=1, keepdim=True) / 2  # exact at the optimum
        return bool((gaps <= self.tol**2 * objectives).all())

    def _state(self) -> list[Tensor]:
        return [part.clone() for part in (self.alphas, self.coef, self.offsets)]

    def _extrapolate(self, earlier: list[Tensor], momentum: Tensor) -> list[Tensor]:
        """Go on along the last sweep's move, and return the state from before.

        The weights are linear in α, so this reads no rows. The next sweep lifts what falls under zero.
        """
        state = self._state()
        for part, old in zip((self.alphas, self.coef, self.offsets), earlier, strict=True):
            part.lerp_(old.to(part), -momentum.to(part))
        self.needed |= to_numpy(self.alphas.any(dim=0))
        return state

    def _sweep(self) -> Tensor:
        """Improve each needed row once. Fixed blocks would trade what their rows share only very slowly."""
        order, size = self.rng.permutation(np.flatnonzero(self.needed)), _BLOCK_ROWS[self.rows.device.type]
        places = (np.sort(order[start : start + size]) for start in range(0, len(order), size))
        gaps = torch.zeros_like(self.offsets)
        for place, x in self.rows.read_ahead(places):
            signs, costs = self.targets(place)
            gram = self._gram(x, costs)
            x = x.to(self.coef.dtype)
            slack, before = self._slack(x, signs), self.alphas[:, place]
            gaps += _gaps(before, slack, costs)
            alphas = before.clone()
            orders = self.rng.permuted(np.tile(np.arange(len(x)), (_BLOCK_ROUNDS, 1)), axis=1)
            arrays = (to_numpy(part) for part in (gram, signs, costs, alphas, slack))
            run(_ascend, spans(len(alphas), smallest=8), orders, *arrays, on_threads=on_new_threads)
            steps = (alphas - before) * signs
            add_product(self.coef, send(steps, x.device, x.dtype), x)
            self.offsets += self.intercept * steps.sum(dim=1, keepdim=True)
            self.alphas[:, place] = alphas
            self.needed[place] = _needed(alphas, slack)
        return gaps

    def _measure(self) -> Tensor:
        gaps = torch.zeros_like(self.offsets)
        for place, x in self.rows.blocks():
            signs, costs = self.targets(place)
            slack = self._slack(x.to(self.coef.dtype), signs)
            gaps += _gaps(self.alphas[:, place], slack, costs)
            self.needed[place] = _needed(self.alphas[:, place], slack)
        return gaps

    def _gram(self, x: Tensor, costs: Tensor) -> Tensor:
        """The first block for which float32 is too coarse moves all further work to float64."""
        x = x.to(self.coef.dtype)
        gram = product(x, x.T).cpu()
        if x.dtype == torch.float32:
            stiffness = float(costs.max() * gram.diagonal().max()) * max(1, 1e-4 / self.tol) ** 2
            if not float32_suffices(x.device, stiffness):
                self.coef = self.coef.double()
                return self._gram(x, costs)
        return gram.double() + self.intercept

    def _slack(self, x: Tensor, signs: Tensor) -> Tensor:
        return 1 - signs * (product(self.coef, x.T).cpu() + self.offsets)


def _gaps(alphas: Tensor, slack: Tensor, costs: Tensor) -> Tensor:
    """(K, 1) these rows' share of the duality gap, as a sum of terms that are never negative."""
    inside = (2 * costs * slack.clamp(min=0) - alphas).square() / (4 * costs).clamp(min=1e-300)
    return (inside - alphas.abs() * slack.clamp(max=0)).sum(dim=1, keepdim=True)


def _needed(alphas: Tensor, slack: Tensor) -> np.ndarray:
    return to_numpy(((alphas > 0) | (slack > -_NEAR)).any(dim=0))


@kernel
def _ascend(
    start: int,
    stop: int,
    orders: np.ndarray,
    gram: np.ndarray,
    signs: np.ndarray,
    costs: np.ndarray,
    alphas: np.ndarray,
    slack: np.ndarray,
) -> None:
    """Coordinate ascent within one block, in place. Each step needs the last, so it runs on the host."""
    for k in range(start, stop):
        for order in orders:
            for i in order:
                twice = 2 * costs[k, i]
                step = max((twice * slack[k, i] - alphas[k, i]) / (twice * gram[i, i] + 1), -alphas[k, i])
                if step != 0:
                    alphas[k, i] += step
                    step *= signs[k, i]
                    for j in range(len(gram)):
                        slack[k, j] -= step * signs[k, j] * gram[i, j]
