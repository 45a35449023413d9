"""Batches of linear systems."""

import torch
from torch import Tensor

# After `torch.set_num_threads`, MKL's factorisation of a batch hangs or goes wrong from 150 unknowns on.
MAX_BATCHED = 128


def solve(matrices: Tensor, targets: Tensor) -> Tensor:
    """(B, n, n)⁻¹ (B, n, m). The matrices must be regular, so no check needs to wait for a GPU."""
    if matrices.is_cpu and matrices.shape[1] > MAX_BATCHED and len(matrices) > 1:
        return torch.cat(list(map(solve, matrices.split(1), targets.split(1))))
    return torch.linalg.solve_ex(matrices, targets).result
