"""The obvious float32 torch versions, which a user would write in place of gpuenc. TF32 stays off."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def fisher_vectors(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """(B, 2KD) improved Fisher vectors of (B, N, D) descriptors."""
    powers = torch.cat([x, x * x], dim=-1)
    posteriors = torch.threshold(_posteriors(powers, weights, means, variances), 1e-6, 0)
    mass, first, second = _moments(posteriors, powers)
    u = (first - mass * means) / (variances * weights[:, None]).sqrt()
    v = ((second - 2 * means * first + mass * means**2) / variances - mass) / (2 * weights[:, None]).sqrt()
    vectors = torch.cat([u, v], dim=1).flatten(1)
    return normalize(vectors.sign() * vectors.abs().sqrt())


def em_step(powers: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, ...]:
    """One step of diagonal EM on (N, 2D) rows joined with their squares."""
    mass, first, second = _moments(_posteriors(powers, weights, means, variances), powers)
    mass = mass + 1e-10
    means = first / mass
    return mass[:, 0] / len(powers), means, (second / mass - means**2).clamp_min(1e-6)


def lloyd_step(x: Tensor, centers: Tensor) -> Tensor:
    labels = torch.addmm((centers**2).sum(dim=1), x, centers.T, alpha=-2).argmin(dim=1)
    sums = torch.zeros_like(centers).index_add_(0, labels, x)
    # `bincount` would wait for the GPU.
    counts = x.new_zeros(len(centers)).index_add_(0, labels, x.new_ones(len(x)))[:, None]
    return torch.where(counts > 0, sums / counts, centers)


def _posteriors(powers: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    bias = weights.log() - 0.5 * (means**2 / variances + variances.log()).sum(dim=1)
    slopes = torch.cat([means / variances, -0.5 / variances], dim=1)
    return torch.nn.functional.linear(powers, slopes, bias).softmax(dim=-1)


def _moments(posteriors: Tensor, powers: Tensor) -> tuple[Tensor, ...]:
    return posteriors.sum(dim=-2)[..., None], *(posteriors.mT @ powers).chunk(2, dim=-1)
