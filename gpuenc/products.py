"""Large matrix products by the quickest BLAS of each device. They carry no gradients."""

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for large matrices.

    On a CPU NumPy's BLAS beats torch's, by up to four times on AMD processors, and it halves the
    work where `b` is `a.T`.
    """
    return a @ b if a.is_cuda else torch.from_numpy(a.numpy() @ b.numpy())


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`. On a CPU NumPy also adds: torch's threads would spin on, beside those of its BLAS."""
    if total.is_cuda:
        total.addmm_(a, b)
    else:
        total.numpy()[:] += a.numpy() @ b.numpy()
