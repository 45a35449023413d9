import torch
from torch import Tensor

from gpuenc.chunks import add_rows, chunks
from gpuenc.kernels.layout import Segments


def sum_residuals(x: Tensor, segments: Segments, centers: Tensor) -> Tensor:
    """(S, D) sums of x − centers[s % K] over the rows of each segment s."""
    sums = x.new_zeros(len(segments.offsets) - 1, x.shape[1], dtype=torch.float64)
    owners = segments.owners(len(x))
    for places in chunks(len(x), x.shape[1], x.device):
        rows = x[places] if segments.order is None else x[segments.order[places]]
        add_rows(sums, owners[places], rows.double() - centers[owners[places] % len(centers)])
    return sums.to(x.dtype)
