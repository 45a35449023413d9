"""The principal direction of each component of a mixture."""

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.chunks import batch_budget
from gpuenc.codebooks.mixture import Mixture
from gpuenc.kernels.layout import MIN_POSTERIOR


def principal_directions(x: Tensor, mixture: Mixture) -> Tensor:
    """(K, D) unit top eigenvectors of the components' full, posterior-weighted covariances."""
    (K, D), room = mixture.means.shape, batch_budget(x.device) // 4
    groups = torch.arange(K).split(max(1, room // (D * D)))  # for wide rows, K × D × D would not fit
    blocks = x.split(max(1, room // max(K, 2 * D)))
    vectors = (torch.linalg.eigh(_scatters(blocks, mixture, group.tolist())).eigenvectors for group in groups)
    return torch.cat([axes[:, :, -1].to(x.dtype, copy=True) for axes in vectors])


def _scatters(blocks: tuple[Tensor, ...], mixture: Mixture, components: list[int]) -> Tensor:
    """Σ q (x − m)(x − m)ᵀ for each of some components, where m is the weighted mean, in float64."""
    means = mixture.means[components].double()
    masses, sums = means.new_zeros(len(means)), torch.zeros_like(means)
    products = means.new_zeros(*means.shape, means.shape[1])
    for x in blocks:
        posteriors = kernels.mixture_densities(x, *mixture).softmax(dim=1).T[components]
        counted = posteriors >= MIN_POSTERIOR  # a small share of all pairs, so only those are multiplied
        for place, rows in enumerate(counted.nonzero()[:, 1].split(counted.sum(dim=1).tolist())):
            q, residuals = posteriors[place, rows], x.index_select(0, rows) - means[place]
            masses[place] += q.sum()
            sums[place] += q @ residuals
            products[place].addmm_(residuals.T * q, residuals)
    shifts = sums / masses.clamp(min=MIN_POSTERIOR)[:, None]
    return products.baddbmm_(sums[:, :, None], shifts[:, None, :], alpha=-1)
