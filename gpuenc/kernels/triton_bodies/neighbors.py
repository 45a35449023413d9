"""Nearest centres by a running selection over tiles of scores, which never leave the chip.

The scores are expanded squares. The rare row whose choice their rounding could change is done
again from plain differences.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.product import (
    LOWEST,
    Table,
    centred,
    extent,
    products,
    tiling_for,
    unit_for,
)
from gpuenc.kernels.triton_bodies.tiling import power_of_two

ROUNDING = tl.constexpr(2e-6)  # of a difference of two scores, relative to the squares within them
TIE = tl.constexpr(1e-5)  # squared distances that are relatively closer may go either way
SETTLED_TOGETHER = 16


def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    (N, D), K = x.shape, len(centers)
    tiling, origin = tiling_for(K, x.device), centers.mean(dim=0)
    table = Table.of(centers, origin, tiling.columns)
    indices = torch.empty(N, k, dtype=torch.int64, device=x.device)
    doubtful = torch.empty(N, dtype=torch.int8, device=x.device)
    sizes = {"N": N, "K": K, "k": k, "D": D, "SLOTS": power_of_two(k, 1, 2 * k)}
    _select[(triton.cdiv(N, tiling.rows),)](
        x, origin, *table, indices, doubtful, F=table.parts.shape[2], **sizes, **tiling.options
    )
    _settle[(triton.cdiv(N, SETTLED_TOGETHER),)](
        x, centers, indices, doubtful, ROWS=SETTLED_TOGETHER, COLUMNS=256, **sizes, num_warps=8
    )
    return indices


@triton.jit
def _start(ROWS: tl.constexpr, SLOTS: tl.constexpr, k: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Scores and indices of k slots that any centre wins, and of spare slots that none does."""
    slot = tl.arange(0, SLOTS)[None, :] + tl.zeros((ROWS, SLOTS), tl.int32)
    return tl.where(slot < k, LOWEST, float("inf")), slot


@triton.jit
def _merge(
    best: tl.tensor, chosen: tl.tensor, scores: tl.tensor, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Swap a tile's high scores into `best`. Also returns the highest score that was left or put out."""
    column, slot = tl.arange(0, scores.shape[1])[None, :], tl.arange(0, best.shape[1])[None, :]
    top, worst = tl.max(scores, 1), tl.min(best, 1)
    loser = tl.full(top.shape, LOWEST, tl.float32)
    while tl.max((top > worst).to(tl.int32)) > 0:
        winner = tl.min(tl.where(scores == top[:, None], column, scores.shape[1]), 1)[:, None]
        weakest = tl.min(tl.where(best == worst[:, None], slot, best.shape[1]), 1)[:, None]
        swap = (top > worst)[:, None] & (slot == weakest)
        best, chosen = tl.where(swap, top[:, None], best), tl.where(swap, first + winner, chosen)
        loser = tl.maximum(loser, tl.minimum(top, worst))
        scores = tl.where(column == winner, LOWEST, scores)
        top, worst = tl.max(scores, 1), tl.min(best, 1)
    return best, chosen, tl.maximum(loser, top)


@triton.jit(do_not_specialize=["N"])
def _select(
    x: tl.tensor,
    origin: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    constants: tl.tensor,
    indices: tl.tensor,
    doubtful: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = x + tl.minimum(row, N - 1)[:, None] * D
    largest, square = extent(rows, origin, None, D)
    best, chosen = _start(ROWS, SLOTS, k)
    runner_up = tl.full((ROWS,), LOWEST, tl.float32)
    for first in range(0, K, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        scores = products(rows, unit_for(largest), origin, None, parts, units, columns, D, F, False)
        best, chosen, loser = _merge(best, chosen, scores + tl.load(constants + columns)[None, :], first)
        runner_up = tl.maximum(runner_up, loser)
    slot = tl.arange(0, SLOTS)[None, :]
    tl.store(indices + row[:, None] * k + slot, chosen, (row < N)[:, None] & (slot < k))
    worst = tl.min(best, 1)
    error = (square + tl.abs(worst)) * ROUNDING * (1 + D / 256)
    matters = 2 * error > (square - 2 * worst) * TIE
    tl.store(doubtful + row, matters & (worst - runner_up < error), row < N)


@triton.jit(do_not_specialize=["N"])
def _settle(
    x: tl.tensor,
    centers: tl.tensor,
    indices: tl.tensor,
    doubtful: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, rank = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)
    waiting = tl.where(tl.load(doubtful + start + rank, start + rank < N, 0) != 0, rank, ROWS)
    while tl.min(waiting) < ROWS:
        row = start + tl.min(waiting)
        waiting = tl.where(start + rank == row, ROWS, waiting)
        best, chosen = _start(1, SLOTS, k)
        for first in range(0, K, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            others = centers + tl.minimum(columns, K - 1).to(tl.int64)[:, None] * D
            squares = tl.zeros((COLUMNS, 32), tl.float32)
            for d in range(0, D, 32):
                differences = centred(others, x + row * D, None, d, D, 32)
                squares += differences * differences
            scores = tl.where(columns < K, -tl.sum(squares, 1), LOWEST)
            best, chosen, _ = _merge(best, chosen, scores[None, :], first)
        slot = tl.arange(0, SLOTS)[None, :]
        tl.store(indices + row * k + slot, chosen, slot < k)
