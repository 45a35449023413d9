import math

import torch
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.chunks import budget, chunks
from gpuenc.linear_systems import solve

MIN_VARIANCE = 1e-6  # of a tangent direction, relative to the neighbourhood's; less is rounding
FIT_RIDGE = 1e-9  # makes a fit with too few distinct neighbours the one of least norm


@torch.no_grad()
def nearest_within(x: Tensor, offsets: Tensor, k: int) -> Tensor:
    """(N, k) int64 indices of each row's k nearest rows in its own set, itself included, in no set order.

    `offsets` are on the CPU. In a set of fewer than k rows, the row's own index fills the other places.
    """
    own = torch.arange(len(x), device=x.device)
    indices, owners = own[:, None].repeat(1, k), torch.repeat_interleave(offsets.diff())
    sets = send(owners, x.device)
    reach = 2 * int(offsets.diff().max()) + math.isqrt(budget(x.device)) if len(x) else 1
    for rows in chunks(len(x), reach, x.device):
        first, last = int(offsets[owners[rows][0]]), int(offsets[owners[rows][-1] + 1])
        origin = x[rows].double().mean(dim=0)
        others = x[first:last] - origin
        halves = 0.5 * others.square().sum(dim=1)
        halves += 1e-14 * halves.max() * own[: last - first]  # of equal rows, the first are taken
        costs = torch.addmm(halves, x[rows] - origin, others.T, alpha=-1)
        costs.masked_fill_(sets[rows, None] != sets[first:last], torch.inf)
        costs, best = costs.topk(min(k, last - first), dim=1, largest=False, sorted=False)
        indices[rows, : best.shape[1]] = torch.where(costs.isfinite(), best + first, own[rows, None])
    return indices


@torch.no_grad()
def hessian_blocks(x: Tensor, members: Tensor, dimensions: int, scaled: bool) -> Tensor:
    """(N, m, m) quadratic forms that give a function's squared Hessian norm from its values at `members`.

    `members` is (N, m), with each row itself first. The Hessian is that of a least-squares quadratic in
    the neighbourhood's first principal coordinates (Kim, Steinke and Hein, 2009). If `scaled`, the
    coordinates are divided by their RMS radius, and each block by its trace.
    """
    N, m = members.shape
    blocks = x.new_empty(N, m, m)
    r, s = torch.triu_indices(dimensions, dimensions, device=x.device)
    factors = torch.where(r == s, 4.0, 2.0).double().rsqrt()  # so that the coefficients' squares add up
    for rows in chunks(N, m * max(m, x.shape[1]), x.device):
        points = x[members[rows]].double() - x[rows, None]
        points -= points.mean(dim=1, keepdim=True)
        variances, axes = torch.linalg.eigh(points @ points.mT)
        variances *= variances > MIN_VARIANCE * variances.sum(dim=1, keepdim=True)
        u = (axes * variances.sqrt()[:, None])[..., -dimensions:]
        u = u[:, 1:] - u[:, :1]
        radii = u.square().sum(dim=2, keepdim=True).mean(dim=1, keepdim=True).sqrt()
        radii[radii == 0] = 1
        if scaled:
            u, radii = u / radii, torch.ones_like(radii)

        design = torch.cat([u[..., r] * u[..., s] * factors, u], dim=2)
        ridge = FIT_RIDGE * torch.minimum(radii**2, radii**4) * torch.eye(design.shape[2], device=x.device)
        fit = solve(design.mT @ design + ridge, design.mT)[:, : len(r)]
        fit = torch.cat([-fit.sum(dim=2, keepdim=True), fit], dim=2)
        traces = fit.square().sum(dim=(1, 2), keepdim=True)
        blocks[rows] = fit.mT @ fit / (traces.masked_fill(traces == 0, 1) if scaled else 1)
    return blocks
