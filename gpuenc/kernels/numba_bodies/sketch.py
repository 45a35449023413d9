"""Short stand-ins for rows and centres, whose products bound the full ones from above.

A sketch holds a vector's first coordinates on the centres' principal axes, and then the length of the
rest. Real descriptors lie mostly along those axes, so a quarter of the product rules out most centres.
"""

import numpy as np
import torch

from gpuenc.kernels.numba_bodies.runtime import Float, helper
from gpuenc.kernels.numba_bodies.simd import STEP, load, store, total, zeros

PROBES = 32  # rows on which each width is tried
MAX_CENTERS = 2048  # that the axes are taken from
SLACK = np.float32(1e-5)  # of a squared length, for the rounding of the coordinates


def worth_planning(N: int, K: int, D: int) -> bool:
    """Whether a plain search would take several times as long as finding the axes."""
    return D >= 4 * STEP and K >= 8 * STEP and N * K >= 400 * D * D


def plan(rows: np.ndarray, centred: np.ndarray, origin: np.ndarray, k: int) -> np.ndarray:
    """The (width − 1, D) axes that promise the quickest search among `centred`; none if a plain one does."""
    K, D = centred.shape
    centers = torch.from_numpy(centred)
    some = centers[:: -(-K // MAX_CENTERS)].double()
    axes = torch.linalg.eigh(some.T @ some).eigenvectors.T.flip(0)[: D // 2]
    probes = torch.from_numpy(rows[:: -(-len(rows) // PROBES)] - origin)
    halves = centers.square().sum(dim=1) / 2
    needed = (probes @ centers.T - halves).topk(k).values[:, -1:]
    heads = [(part @ axes.T.to(part.dtype), part.square().sum(dim=1)) for part in (probes, centers)]

    # Costs are in multiply-adds of the int16 product.
    costs, width = {0: K * D + k * _exact_cost(D)}, 2 * STEP
    while width <= len(axes):
        a, b = (_with_rest(head[:, : width - 1], squares) for head, squares in heads)
        candidates = float((a @ b.T - halves >= needed).sum()) / len(probes)
        costs[width - 1] = (K + 2 * D) * width + 4 * K + 1.3 * candidates * _exact_cost(D)
        width += STEP * (1 + width // (4 * STEP))
    return axes[: min(costs, key=costs.__getitem__)].numpy()


def sketches(centred: np.ndarray, axes: np.ndarray) -> np.ndarray:
    centers = torch.from_numpy(centred).double()
    return _with_rest(centers @ torch.from_numpy(axes).T, centers.square().sum(dim=1)).numpy()


def _exact_cost(D: int) -> int:
    return 6 * D + 600


def _with_rest(heads: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    rests = (squares * float(1 + SLACK) - heads.square().sum(dim=1)).clamp(min=0).sqrt()
    return torch.cat([heads, rests[:, None]], dim=1)


@helper
def finish_sketch(heads: np.ndarray, row: int, width: int, length: Float) -> None:
    """Put the length of the rest after a row's coordinates, in the place that holds a zero."""
    squares = zeros(heads, STEP)
    for at in range(row * heads.shape[1], row * heads.shape[1] + width, STEP):
        squares += load(heads, at, STEP) * load(heads, at, STEP)
    rest = length * length * (np.float32(1) + SLACK) - total(squares)
    store(heads, row * heads.shape[1] + width - 1, np.sqrt(max(rest, np.float32(0))))
