"""One warp for each row, with a lane for each candidate.

A warp reduces integers in one instruction, and each of its loads stays within one row of the angles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.torch_bodies import subset
from gpuenc.kernels.triton_bodies.tiling import power_of_two

DUPLICATE, OUT_OF_REACH = tl.constexpr(subset.DUPLICATE), tl.constexpr(subset.OUT_OF_REACH)
ROWS = 8  # done in turn by one program: neighbouring descriptors find each other's angles in the cache


def densest_subset(candidates: Tensor, angles: Tensor, keep: int, pinned: Tensor | None = None) -> Tensor:
    N, m = candidates.shape
    subsets = torch.empty(N, keep, dtype=torch.int64, device=candidates.device)
    sizes = {"m": m, "keep": keep, "SWAPS": subset.swap_limit(m), "SLOTS": power_of_two(m, 32, 32 * m)}
    _densest_subset[(triton.cdiv(N, ROWS),)](
        candidates, angles, pinned, subsets, N, len(angles), ROWS=ROWS, **sizes, num_warps=1
    )
    return subsets


@triton.jit
def _angles_to(angles: tl.tensor, K: tl.tensor, component: tl.tensor, members: tl.tensor) -> tl.tensor:
    return tl.load(angles + component.to(tl.int64) * K + members)


@triton.jit
def _lowest(values: tl.tensor, among: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(among, values, OUT_OF_REACH))


@triton.jit
def _best_swap(
    angles: tl.tensor,
    K: tl.tensor,
    members: tl.tensor,
    degrees: tl.tensor,
    kept: tl.tensor,
    dropped: tl.tensor,
    DROPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest gain, or 0, with the components that would enter and leave."""
    gains, rivals = tl.zeros_like(degrees), members
    for _ in range(DROPS):
        rival = _lowest(members, dropped)
        degree = _lowest(degrees, dropped & (members == rival))
        dropped &= members != rival
        offer = degree - degrees - _angles_to(angles, K, rival, members)
        better = kept & (offer > gains)
        gains, rivals = tl.where(better, offer, gains), tl.where(better, rival, rivals)
    gain = tl.max(gains)
    entering = _lowest(rivals, gains == gain)
    return gain, entering, _lowest(members, (gains == gain) & (rivals == entering))


@triton.jit(do_not_specialize=["N", "K"], do_not_specialize_on_alignment=["candidates", "pinned"])
def _densest_subset(
    candidates: tl.tensor,
    angles: tl.tensor,
    pinned: tl.tensor,
    subsets: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    m: tl.constexpr,
    keep: tl.constexpr,
    SWAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    DROPS: tl.constexpr = m - keep + (0 if pinned is None else 1)
    slot, row = tl.arange(0, SLOTS), tl.program_id(0).to(tl.int64) * ROWS
    stop = tl.minimum(row + ROWS, N)
    while row < stop:
        members = tl.load(candidates + row * m + slot, slot < m, 0).to(tl.int32)
        degrees = tl.zeros_like(members)
        for place in range(m):
            degrees += _angles_to(angles, K, tl.load(candidates + row * m + place), members)
        if pinned is not None:
            pin = tl.load(pinned + row)
            tl.store(subsets + row * keep + keep - 1, pin)
            degrees = tl.where(members == pin, DUPLICATE, degrees + _angles_to(angles, K, pin, members))

        kept = slot < m
        for _ in range(DROPS):
            weakest = _lowest(members, kept & (degrees == _lowest(degrees, kept)))
            kept &= members != weakest
            degrees -= _angles_to(angles, K, weakest, members)

        swaps = tl.full((), SWAPS, tl.int32)
        while swaps > 0:
            gain, entering, leaving = _best_swap(angles, K, members, degrees, kept, ~kept & (slot < m), DROPS)
            swaps = tl.where(gain > 0, swaps - 1, 0)
            if gain > 0:
                kept ^= ((members == entering) | (members == leaving)) & (slot < m)
                degrees += _angles_to(angles, K, entering, members) - _angles_to(angles, K, leaving, members)

        tl.store(subsets + row * keep + tl.cumsum(kept.to(tl.int32), 0) - 1, members, kept)
        row += 1
