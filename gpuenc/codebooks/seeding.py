"""Greedy k-means++ (Arthur and Vassilvitskii, 2007), in a few passes over the data.

The plain algorithm reads all rows for every centre. Here a round draws a pool of rows in proportion
to their squared distances, picks centres within that pool, and only then updates every row. Weighting
the pool by how far each distance has since fallen keeps the draws true to the current distances.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import to_numpy
from gpuenc.codebooks.assignment import assign, squared_distances
from gpuenc.rows import Rows

POOL = 1024
PICKS = POOL // 16  # at most, in one round
SPENT = 0.5  # a pool that has less of its weight left no longer stands for the data


def kmeans_plus_plus(x: Rows, count: int, rng: np.random.Generator) -> Tensor:
    """(count, D) rows of `x`. They repeat only when `x` has too few distinct rows."""
    chosen = latest = [int(rng.integers(len(x)))]
    distances, trials = np.full(len(x), np.inf), 2 + int(math.log(count))
    while len(chosen) < count:
        centers = x.take(latest)
        for place, block in x.blocks():
            nearest = to_numpy(squared_distances(block, centers, assign(block, centers)))
            np.minimum(distances[place], nearest, out=distances[place])
        if not distances.any():
            return x.take(chosen + chosen[:1] * (count - len(chosen)))
        pool = _draw(distances, POOL, rng)
        picks = _pick(x.take(pool), distances[pool], min(PICKS, count - len(chosen)), trials, rng)
        latest = pool[picks].tolist()
        chosen = chosen + latest
    return x.take(chosen)


def _pick(
    pool: Tensor, distances: np.ndarray, limit: int, trials: int, rng: np.random.Generator
) -> list[int]:
    """Places in the pool, each the one of a few draws that lowers the total squared distance most."""
    pool = pool.cpu().double()  # each pick needs the last, so a GPU would be waited for every time
    centred = pool - pool.mean(dim=0)
    squares, ones = centred.square().sum(dim=1, keepdim=True), centred.new_ones(len(pool), 1)
    left = torch.cat([-2 * centred, squares, ones], dim=1).numpy()  # times `right`, the squared distances
    right = torch.cat([centred, ones, squares], dim=1).T.contiguous()
    weights, picks, remaining = np.ones(len(pool)), list[int](), len(pool)
    while len(picks) < limit and remaining > SPENT * len(pool):
        candidates = _draw(weights, trials, rng)
        outcomes = np.minimum(
            weights, torch.from_numpy(left[candidates]).mm(right).clamp_(min=0).numpy() / distances
        )
        totals = outcomes.sum(axis=1)
        best = totals.argmin()
        weights, remaining = outcomes[best], totals[best]
        picks.append(candidates[best])
    return picks


def _draw(weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    totals = weights.cumsum()
    return totals.searchsorted(rng.random(size) * totals[-1], side="right")
