"""Rows' nearest centres, and the sums that k-means and its relatives take over them."""

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.chunks import chunks
from gpuenc.rows import Rows


def assign(x: Tensor, centers: Tensor) -> Tensor:
    """(N,) index of each row's nearest centre."""
    return kernels.nearest(x, centers, 1)[:, 0]


def squared_distances(x: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """(N,) from each row to the centre that its label names."""
    distances = x.new_empty(len(x))
    for rows in chunks(len(x), x.shape[1], x.device):
        residuals = centers.index_select(0, labels[rows]).sub_(x[rows])
        distances[rows] = torch.linalg.vector_norm(residuals, dim=1).square_()
    return distances


def column_variances(rows: Rows) -> Tensor:
    """(D,) variance of each column, in one pass. Each block's spread is taken around its own mean."""
    mean, squares = torch.zeros(2, rows.shape[1], dtype=torch.float64, device=rows.device)
    for place, x in rows.blocks():
        middle = x.mean(dim=0)
        for part in chunks(len(x), x.shape[1], x.device):  # this beats `torch.var` along the first axis
            squares += (x[part] - middle).square_().sum(dim=0)
        step, share = middle - mean, len(x) / place.stop
        squares += step.square() * (place.start * share)
        mean += step * share
    return squares / len(rows)


def check_enough_rows(rows: int, name: str, count: int) -> None:
    if rows < count:
        raise ValueError(f"{name}={count} needs at least {count} rows to fit on, but there are only {rows}")
