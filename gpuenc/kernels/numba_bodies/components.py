"""The likeliest components, by the screen and the exact densities of the mixture moments."""

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.mixture import Mixture, prepare, score_four, standard_powers
from gpuenc.kernels.numba_bodies.product import BLOCK, copy_row, multiply
from gpuenc.kernels.numba_bodies.ranking import clear_ranking, rank, write_indices
from gpuenc.kernels.numba_bodies.runtime import blank, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.screening import Bounds, Screen, bound, kth_best, list_reaching, quantize
from gpuenc.kernels.numba_bodies.simd import STEP, store, zeros


def likeliest(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, k: int) -> Tensor:
    components = np.zeros((len(x), k), np.int64)
    mixture, screen = prepare(weights, means, variances, screened=True)
    run(
        _likeliest,
        spans(len(x), smallest=2**22 // max(means.numel(), 2048) + BLOCK),
        *(view(x), mixture, screen, components),
        scratch=lambda: (
            blank(BLOCK, mixture.means.shape[1], dtype=mixture.means.dtype),
            blank(k, dtype=np.int64),
            blank(len(means) + STEP, dtype=np.int32),
            blank(len(means) + STEP, dtype=mixture.means.dtype),
            *screen.scratch(len(screen.scales)),
        ),
    )
    return torch.from_numpy(components)


@kernel
def _likeliest(
    start: int,
    stop: int,
    x: np.ndarray,
    mixture: Mixture,
    screen: Screen,
    components: np.ndarray,
    rows: np.ndarray,
    ranking: np.ndarray,
    candidates: np.ndarray,
    scores: np.ndarray,
    features: np.ndarray,
    block: np.ndarray,
    lengths: np.ndarray,
    products: np.ndarray,
    bounds: Bounds,
) -> None:
    K, D, k = len(mixture.means), x.shape[1], len(ranking)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for row in range(count):
            copy_row(x, first + row, rows, row, D)
            lengths[row] = standard_powers(rows, row, D, mixture, features)
            quantize(screen, features, lengths[row], block, row)
        multiply(block, count, screen.panels, K, products)
        for row in range(count):
            cutoff = bound(screen, 0, K, products, row, lengths[row], bounds)
            if k > 1:
                cutoff = kth_best(bounds, K, k)
            found = list_reaching(bounds, K, cutoff, candidates)
            store(candidates, found, zeros(candidates, 4))  # valid components fill up the last four
            for i in range(0, found, 4):
                score_four(rows, row, rows.shape[1], mixture, candidates, scores, i)
            clear_ranking(ranking)
            for i in range(found):
                rank(ranking, K, -scores[i], candidates[i])
            write_indices(ranking, K, components[first + row])
