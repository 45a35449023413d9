"""Sums over segments of any lengths, with the rows shared out evenly among the threads."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies.runtime import row_order, run, view


def run_by_segment(
    function: Callable[..., None],
    segments: Segments,
    pieces: Sequence[tuple[int, int]],
    layouts: Sequence[tuple[tuple[int, ...], DTypeLike]],
    *shared: Any,
    scratch: Callable[[], tuple[Any, ...]],
    reuse_for: Hashable,
) -> list[Tensor]:
    """Call `function(start, stop, segment, spare_slot, offsets, order, *sums, *shared, *scratch())`.

    There is one array of sums for each shape and type in `layouts`, with a zeroed slot for each segment.
    A piece that starts inside its first `segment` adds that part to its spare slot instead.
    """
    offsets = view(segments.offsets)
    count, firsts = len(offsets) - 1, offsets.searchsorted([start for start, _ in pieces], "right") - 1
    sums: list[np.ndarray] = [np.zeros((count + len(pieces) - 1, *shape), dtype) for shape, dtype in layouts]
    tasks = [(*piece, firsts[index], count + index - 1) for index, piece in enumerate(pieces)]
    order = row_order(segments, pieces[-1][1])
    run(function, tasks, offsets, order, *sums, *shared, scratch=scratch, reuse_for=reuse_for)
    for start, _, segment, spare_slot in tasks:
        if start > offsets[segment]:
            for array in sums:
                array[segment] += array[spare_slot]
    # A view would keep the spare slots alive for as long as the user keeps a vector.
    return [torch.from_numpy(a[:count].copy() if 8 * (len(a) - count) > count else a[:count]) for a in sums]
