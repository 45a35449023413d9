"""Each row's candidates are reordered in place, so that those still kept come first."""

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, run, spans, view
from gpuenc.kernels.numba_bodies.simd import item, store
from gpuenc.kernels.torch_bodies.subset import DUPLICATE, swap_limit

# A key is one int64 of a score, a component and its place, so that a minimum settles ties without a branch.
COMPONENT, SCORE = 16, 33  # their first bits: 17 for a component are enough for 64 GiB of angles
PLACE = (1 << COMPONENT) - 1
NO_KEY = 2**63 - 1


def densest_subset(candidates: Tensor, angles: Tensor, keep: int, pinned: Tensor | None = None) -> Tensor:
    N, m = candidates.shape
    subsets = np.empty((N, keep), np.int64)
    pins = np.empty(0, np.int64) if pinned is None else view(pinned)
    run(
        _densest_subset,
        spans(N, smallest=2**17 // (m * m) + 1),
        *(view(candidates), view(angles), pins, swap_limit(m), subsets),
        scratch=lambda: (blank(m, dtype=np.int64), blank(m, dtype=np.int64)),
    )
    return torch.from_numpy(subsets)


@kernel
def _densest_subset(
    start: int,
    stop: int,
    candidates: np.ndarray,
    angles: np.ndarray,
    pins: np.ndarray,
    swaps: int,
    subsets: np.ndarray,
    members: np.ndarray,
    degrees: np.ndarray,
) -> None:
    m, free = len(members), subsets.shape[1] - (len(pins) > 0)
    for row in range(start, stop):
        for i in range(m):
            member, degree = item(candidates, row * m + i), 0
            for j in range(i):
                angle = item(angles, member * len(angles) + item(members, j))
                store(degrees, j, item(degrees, j) + angle)
                degree += angle
            members[i], degrees[i] = member, degree
        if len(pins):
            subsets[row, free] = pins[row]
            _add_angles(angles, pins[row], 1, members, degrees)
            for i in range(m):
                degrees[i] = DUPLICATE if members[i] == pins[row] else degrees[i]

        for size in range(m, free, -1):
            key = NO_KEY
            for i in range(size):
                key = min(key, _key(item(degrees, i), members, i))
            _drop(angles, members, degrees, key & PLACE, size - 1)

        for _ in range(swaps if free else 0):
            loss, entering, leaving = _best_swap(angles, members, degrees, free)
            if loss >= 0:
                break
            _add_angles(angles, members[entering], 1, members, degrees)
            _drop(angles, members, degrees, leaving, entering)
        for i in range(free):
            subsets[row, i] = members[i]


@helper
def _key(score: int, members: np.ndarray, place: int) -> int:
    return score << SCORE | item(members, place) << COMPONENT | place


@helper
def _add_angles(
    angles: np.ndarray, component: int, sign: int, members: np.ndarray, degrees: np.ndarray
) -> None:
    for i in range(len(members)):
        store(degrees, i, item(degrees, i) + sign * item(angles, component * len(angles) + item(members, i)))


@helper
def _drop(angles: np.ndarray, members: np.ndarray, degrees: np.ndarray, place: int, other: int) -> None:
    """Take the member at `place` out of the degrees, and exchange it with the one at `other`."""
    _add_angles(angles, members[place], -1, members, degrees)
    members[place], members[other] = members[other], members[place]
    degrees[place], degrees[other] = degrees[other], degrees[place]


@helper
def _best_swap(
    angles: np.ndarray, members: np.ndarray, degrees: np.ndarray, kept: int
) -> tuple[int, int, int]:
    """The least loss of any swap, with the places of the members that would enter and leave."""
    best, leaving = NO_KEY, 0
    for rival in range(kept, len(members)):
        first, cheapest = item(members, rival) * len(angles), NO_KEY
        for i in range(kept):
            cost = item(degrees, i) + item(angles, first + item(members, i))
            cheapest = min(cheapest, _key(cost, members, i))
        key = _key((cheapest >> SCORE) - item(degrees, rival), members, rival)
        best, leaving = min(best, key), cheapest & PLACE if key < best else leaving
    return best >> SCORE, best & PLACE, leaving
