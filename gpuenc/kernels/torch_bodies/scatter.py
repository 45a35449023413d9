import torch
from torch import Tensor

from gpuenc.chunks import chunks


def scatter_about(x: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """Σ y and Σ y yᵀ over the rows y = x − origin. They and the origin are in float64."""
    D = x.shape[1]
    sums, products = torch.zeros_like(origin), origin.new_zeros(D, D)
    for rows in chunks(len(x), min(4 * D, 1024), x.device):
        centred = x[rows] - origin
        sums += centred.sum(dim=0)
        products.addmm_(centred.T, centred)
    return sums, products
