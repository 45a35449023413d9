import torch
from torch import Tensor

from gpuenc.chunks import chunks
from gpuenc.kernels.torch_bodies.moments import mixture_densities


@torch.no_grad()
def likeliest(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, k: int) -> Tensor:
    """(N, k) int64 components of largest posterior under a diagonal Gaussian mixture, in no set order."""
    components = torch.empty(len(x), k, dtype=torch.int64, device=x.device)
    for rows in chunks(len(x), max(means.shape), x.device):
        densities = mixture_densities(x[rows], weights, means, variances)
        best = densities.max(dim=1, keepdim=True) if k == 1 else densities.topk(k, dim=1, sorted=False)
        components[rows] = best.indices
    return components
