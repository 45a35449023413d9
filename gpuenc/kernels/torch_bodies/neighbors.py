import torch
from torch import Tensor

from gpuenc.chunks import chunks


@torch.no_grad()
def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    """(N, k) int64 indices of each row's k nearest centres by Euclidean distance, in no set order."""
    indices = torch.empty(len(x), k, dtype=torch.int64, device=x.device)
    origin = centers.double().mean(dim=0)
    centers = centers - origin
    half_squares = 0.5 * centers.square().sum(dim=1)
    for rows in chunks(len(x), max(centers.shape), x.device):
        costs = torch.addmm(half_squares, x[rows] - origin, centers.T, alpha=-1)
        best = costs.min(dim=1, keepdim=True) if k == 1 else costs.topk(k, dim=1, largest=False, sorted=False)
        indices[rows] = best.indices
    return indices
