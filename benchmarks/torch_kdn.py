"""KDN-FV as a user would write it in batched float32 torch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize


def kdn_fisher_vectors(
    x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, directions: Tensor, m: int, k: int
) -> Tensor:
    """(B, 2KD) improved vectors of (B, N, D) descriptors."""
    candidates = linear(x, -2 * means, (means**2).sum(dim=1)).topk(m, largest=False, sorted=False).indices
    angles = (directions @ directions.T).abs().clamp(max=1).acos() * (
        1 - torch.eye(len(means), device=x.device)
    )
    kept = _densest(angles[candidates[..., :, None], candidates[..., None, :]], k)

    powers = torch.cat([x, x * x], dim=-1)
    bias = weights.log() - 0.5 * (means**2 / variances + variances.log()).sum(dim=1)
    logits = linear(powers, torch.cat([means / variances, -0.5 / variances], dim=1), bias)
    shares = logits.gather(-1, candidates).masked_fill(~kept, -math.inf).softmax(dim=-1)
    posteriors = torch.zeros_like(logits).scatter(-1, candidates, torch.threshold(shares, 1e-6, 0))

    mass, (first, second) = posteriors.sum(dim=1)[..., None], (posteriors.mT @ powers).chunk(2, dim=-1)
    u = (first - mass * means) / (variances * weights[:, None]).sqrt()
    v = ((second - 2 * means * first + mass * means**2) / variances - mass) / (2 * weights[:, None]).sqrt()
    vectors = torch.cat([u, v], dim=1).flatten(1)
    return normalize(vectors.sign() * vectors.abs().sqrt())


def _densest(graphs: Tensor, k: int) -> Tensor:
    """(B, N, m) marks of the k vertices that peeling and best swaps keep in (B, N, m, m) graphs."""
    m = graphs.shape[-1]
    vertices, degrees = torch.arange(m, device=graphs.device), graphs.sum(dim=-1)
    kept = torch.ones_like(degrees, dtype=torch.bool)

    def edges(vertex: Tensor) -> Tensor:
        return graphs.gather(-2, vertex[..., None].expand(-1, -1, 1, m))[..., 0, :]

    for _ in range(m - k):
        leaving = degrees.masked_fill(~kept, math.inf).argmin(dim=-1, keepdim=True)
        kept, degrees = kept & (vertices != leaving), degrees - edges(leaving)
    for _ in range(math.ceil(m / 8)):
        offers, costs = degrees.masked_fill(kept, -math.inf), degrees.masked_fill(~kept, math.inf)
        gain, pair = (offers[..., :, None] - costs[..., None, :] - graphs).flatten(-2).max(-1, keepdim=True)
        entering, leaving = pair // m, pair % m
        kept = kept ^ ((gain > 0) & ((vertices == entering) | (vertices == leaving)))
        degrees = degrees + (gain > 0) * (edges(entering) - edges(leaving))
    return kept
