import torch
from torch import Tensor

from gpuenc.chunks import chunks

MAX_DEGREE = 2**28  # no angle may pass this over m, which leaves room in an int32 for the two marks below
DUPLICATE = -2 * MAX_DEGREE  # the degree of a candidate that is also pinned: it goes first, and never returns
OUT_OF_REACH = 4 * MAX_DEGREE


def swap_limit(candidates: int) -> int:
    """3 swaps for 20 candidates, and 5 for 40."""
    return -(-candidates // 8)


def densest_subset(candidates: Tensor, angles: Tensor, keep: int, pinned: Tensor | None = None) -> Tensor:
    """(N, keep) of each row's m distinct candidates with a large sum of pairwise angles, in no set order.

    A candidate's degree is the sum of its angles to those still kept. The one of least degree is dropped
    until `keep` remain. Then, up to `swap_limit(m)` times, the swap that gains most is made, if any gains.
    Ties go to the lowest component; in a swap, to the lowest that enters and then the lowest that leaves.
    All sums are exact, so neither the body nor the order of the candidates can change the subset.

    Args:
        candidates: (N, m) int64 components.
        angles: (K, K) int32 in [0, MAX_DEGREE / m], symmetric, with a zero diagonal.
        pinned: (N,) int64, a component that is always among the row's `keep`, candidate or not.
    """
    N, m = candidates.shape
    subsets, free = candidates.new_empty(N, keep), keep - (pinned is not None)
    for rows in chunks(N, m * m, candidates.device):
        members = candidates[rows].sort(dim=1).values  # so that the first of equals is the lowest
        graph = angles[members[:, :, None], members[:, None, :]]
        degrees = graph.sum(dim=2, dtype=torch.int32)
        if pinned is not None:
            subsets[rows, free] = pinned[rows]
            pin = pinned[rows, None]
            degrees = torch.where(members == pin, DUPLICATE, degrees + angles[pin, members])
        dropped = _search(graph, degrees, m - free)
        subsets[rows, :free] = members.gather(1, dropped.argsort(dim=1, stable=True)[:, :free])
    return subsets


def _search(graph: Tensor, degrees: Tensor, drops: int) -> Tensor:
    """(n, m) marks of the dropped vertices of (n, m, m) graphs."""
    n, m = degrees.shape
    row, vertex = (torch.arange(size, device=graph.device) for size in (n, m))
    dropped = torch.zeros_like(degrees, dtype=torch.bool)
    for _ in range(drops):
        leaving = degrees.masked_fill(dropped, OUT_OF_REACH).argmin(dim=1)
        dropped |= vertex == leaving[:, None]
        degrees = degrees - graph[row, leaving]
    for _ in range(swap_limit(m)):
        gains = degrees[:, :, None] - degrees[:, None, :] - graph
        gain, pair = (gains * (dropped[:, :, None] & ~dropped[:, None, :])).flatten(1).max(dim=1)
        entering, leaving = pair * (gain > 0) // m, pair * (gain > 0) % m  # without a gain, 0 replaces itself
        dropped ^= (vertex == entering[:, None]) ^ (vertex == leaving[:, None])
        degrees = degrees + graph[row, entering] - graph[row, leaving]
    return dropped
