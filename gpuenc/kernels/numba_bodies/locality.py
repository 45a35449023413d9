import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import STEP, item, load, store, total, zeros


def solve_locally(x: Tensor, atoms: Tensor, words: Tensor, free: Tensor, ridge: float) -> Tensor:
    (N, D), k = x.shape, words.shape[1]
    solutions = np.empty((N, k), np.float32)
    run(
        _solve_locally,
        spans(N, smallest=2**20 // (k * k * max(k, D)) + 1),
        *(view(x), view(atoms), view(words), view(free), float(ridge), solutions),
        scratch=lambda: (blank(k, D + -D % STEP, dtype=np.float64), blank(k, k + 1, dtype=np.float64)),
    )
    return torch.from_numpy(solutions)


@kernel
def _solve_locally(
    start: int,
    stop: int,
    x: np.ndarray,
    atoms: np.ndarray,
    words: np.ndarray,
    free: np.ndarray,
    ridge: float,
    solutions: np.ndarray,
    z: np.ndarray,
    system: np.ndarray,
) -> None:
    width, (k, stride) = x.shape[1], z.shape
    for row in range(start, stop):
        trace = 0.0
        for i in range(k):
            atom = words[row, i] * width
            for d in range(width):
                store(z, i * stride + d, item(atoms, atom + d) - item(x, row * width + d))
            for j in range(i + 1):
                sums = zeros(z, STEP)
                for d in range(0, stride, STEP):
                    sums += load(z, i * stride + d, STEP) * load(z, j * stride + d, STEP)
                system[i, j] = system[j, i] = total(sums)
            trace += system[i, i]

        scale = 1 / trace if trace > 0 else 0.0
        for i in range(k):
            for j in range(k):
                system[i, j] = system[i, j] * scale + ridge * (i == j) if free[row, j] else i == j
            system[i, k] = 1
        eliminate(system)
        for i in range(k):
            solutions[row, i] = system[i, k]


@helper
def eliminate(system: np.ndarray) -> None:
    """Gauss-Jordan on k equations with positive pivots. The columns past the first k get the solutions."""
    k = len(system)
    for pivot in range(k):
        inverse = 1 / system[pivot, pivot]
        for j in range(pivot + 1, system.shape[1]):
            entry = system[pivot, j] * inverse
            for i in range(k):
                system[i, j] -= system[i, pivot] * entry
            system[pivot, j] = entry
