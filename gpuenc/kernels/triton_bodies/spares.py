"""Most segments are short, so each one's first piece has its own program, which writes straight to the sums.

Every later piece has a spare row, numbered by the multiple of the piece's length at which it starts.
No two share one, since a whole piece comes before each. A second kernel adds those rows to the sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.tiling import ceil_div, power_of_two

ADD_TILE = 4096
ADD_PROGRAMS = 1024  # beyond these, a program of the second kernel looks at several segments
MAX_GROUP = tl.constexpr(128)


def cut(rows: int, min_piece: int, max_spares: int) -> tuple[int, int]:
    """The length of a piece, and the number of spare rows."""
    piece = min_piece * ceil_div(rows, min_piece * max_spares)
    return piece, (rows - 1) // piece


def add_spares(
    offsets: Tensor,
    piece: int,
    sums: Tensor,
    spare_sums: Tensor,
    counts: Tensor | None = None,
    spare_counts: Tensor | None = None,
) -> None:
    """Complete the sums of the long segments, and any `counts`, which are no wider."""
    count = sums.shape[0]
    D, K = sums.numel() // count, 0 if counts is None else counts.shape[1]
    width = power_of_two(ceil_div(D, 128), 32, 512)
    strips = ceil_div(D, width)
    group = min(ceil_div(count * strips, ADD_PROGRAMS), MAX_GROUP.value)
    _add_spares[(ceil_div(count, group), strips)](
        sums, spare_sums, counts, spare_counts, offsets, count, group, piece, D, K, ADD_TILE // width, width
    )


@triton.jit
def own_piece(
    offsets: tl.tensor, count: tl.tensor, spares: tl.tensor, piece: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment, first place and length of this program's piece. An idle one has no positive length.

    The programs of the spare rows come first, since they have to search.
    """
    index = tl.program_id(0).to(tl.int64)
    segment, skipped = index - spares, index * 0
    if index < spares:
        segment, high = index * 0, index * 0 + count
        while high - segment > 1:
            middle = (segment + high) // 2
            reached = tl.load(offsets + middle) < (index + 1) * piece
            segment, high = tl.where(reached, middle, segment), tl.where(reached, high, middle)
        skipped = (index + 1 - tl.load(offsets + segment) // piece) * piece
    start = tl.load(offsets + segment) + skipped
    return segment, start, tl.minimum(tl.load(offsets + segment + 1) - start, piece).to(tl.int32)


@triton.jit
def own_row(
    totals: tl.tensor, spare_totals: tl.tensor, segment: tl.tensor, spares: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Where this program's piece is written."""
    index = tl.program_id(0).to(tl.int64)
    return tl.where(index < spares, spare_totals + index * D, totals + segment * D)


@triton.jit
def _add_strip(
    total: tl.tensor,
    spare_totals: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    d = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros((ROWS, WIDTH), total.dtype.element_ty)
    for first in range(start, stop, ROWS):
        spare = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        sums += tl.load(spare_totals + spare * D + d[None, :], (spare < stop) & (d < D)[None, :], 0)
    added = tl.load(total + d, d < D, 0) + tl.sum(sums, 0)
    tl.debug_barrier()  # several warps read each total, and one of them overwrites it
    tl.store(total + d, added, d < D)


@kernel("count", "group", "piece")
def _add_spares(
    sums: tl.tensor,
    spare_sums: tl.tensor,
    counts: tl.tensor,
    spare_counts: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    group: tl.tensor,
    piece: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    first, rank = tl.program_id(0).to(tl.int64) * group, tl.arange(0, MAX_GROUP)
    live = (rank < group) & (first + rank < count)
    long = tl.load(offsets + first + rank + 1, live, 0) - tl.load(offsets + first + rank, live, 0) > piece
    pending = tl.where(long, rank, MAX_GROUP)
    for _ in range(tl.sum(long.to(tl.int32))):
        chosen = tl.min(pending)
        pending = tl.where(rank == chosen, MAX_GROUP, pending)
        segment = first + chosen
        place = tl.load(offsets + segment)
        start = place // piece
        stop = start + (tl.load(offsets + segment + 1) - place - 1) // piece
        _add_strip(sums + segment * D, spare_sums, start, stop, D, ROWS, WIDTH)
        if counts is not None:  # noqa: SIM102 (this test is settled while compiling, and the next is not)
            if tl.program_id(1) * WIDTH < K:
                _add_strip(counts + segment * K, spare_counts, start, stop, K, ROWS, WIDTH)
