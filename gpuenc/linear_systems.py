"""Batches of linear systems."""

from functools import partial

import torch
from torch import Tensor

# After `torch.set_num_threads`, MKL's factorisation of a batch hangs or goes wrong from 150 unknowns on.
MAX_BATCHED = 128


def solve(matrices: Tensor, targets: Tensor, *, check: bool = False) -> Tensor:
    """(B, n, n)⁻¹ (B, n, m). With `check`, which waits for a GPU, a singular matrix is an error."""
    if matrices.is_cpu and matrices.shape[1] > MAX_BATCHED and len(matrices) > 1:
        return torch.cat(list(map(partial(solve, check=check), matrices.split(1), targets.split(1))))
    return torch.linalg.solve_ex(matrices, targets, check_errors=check).result
