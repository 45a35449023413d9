"""Energies tr(CᵀQC) that tie together the codes of similar descriptors within each set."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.chunks import chunks
from gpuenc.descriptors import Descriptors
from gpuenc.normalize import reciprocal

MAX_SET = 200_000  # rows; the search for neighbours takes time in proportion to the square


class Graph(NamedTuple):
    """Q as a sum of one positive semi-definite block for each row's neighbourhood."""

    members: Tensor  # (N, m): the row itself, then its neighbours
    blocks: Tensor  # (N, m, m)


def laplacian_graph(sets: Descriptors, neighbors: int) -> Graph:
    """diag(W1) − W, for W = (A + Aᵀ) / 2 and A each row's histogram intersections with its neighbours."""
    members = _neighborhoods(sets, neighbors)
    shares = sets.values * reciprocal(sets.values.abs().sum(dim=1, keepdim=True))
    masses, weights = shares.any(dim=1).to(shares.dtype), shares.new_zeros(members.shape)
    for rows in chunks(len(shares), neighbors * shares.shape[1], sets.device):
        # Σ min(a, b) = (Σ a + Σ b − Σ |a − b|) / 2, in a form that signed rows cannot make negative.
        others = members[rows, 1:]
        gaps = shares[others].sub_(shares[rows, None]).abs_().sum(dim=2)
        weights[rows, 1:] = (masses[rows, None] + masses[others] - gaps).clamp(min=0) / 4
    blocks = torch.diag_embed(weights)
    blocks[:, 0] = blocks[:, :, 0] = -weights
    blocks[:, 0, 0] = weights.sum(dim=1)
    return Graph(members, blocks)


def hessian_graph(sets: Descriptors, neighbors: int, dimensions: int, scaled: bool) -> Graph:
    """The Hessian energy, which leaves codes free to vary linearly along the descriptors' manifold."""
    members = _neighborhoods(sets, neighbors)
    return Graph(members, kernels.hessian_blocks(sets.values, members, dimensions, scaled))


def _neighborhoods(sets: Descriptors, neighbors: int) -> Tensor:
    if len(sets) and (longest := int(sets.lengths.max())) > MAX_SET:
        raise ValueError(
            f"with a regularizer, the rows of one set may be at most {MAX_SET:,}, not {longest:,}"
        )
    members = kernels.nearest_within(sets.values, sets.offsets, neighbors + 1)
    own = torch.arange(len(members), device=sets.device)[:, None]
    # A row can be missing only among its own copies, and then any of them may give way.
    place = (members == own).to(torch.uint8).argmax(dim=1, keepdim=True)
    members = torch.cat([own, members.scatter(1, place, members[:, :1])[:, 1:]], dim=1)
    # All unit rows are equally far from a flat area's zero row, so rounding would pick its neighbours.
    return torch.where(sets.values.any(dim=1, keepdim=True), members, own)
