import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.layout import Segments
from gpuenc.kernels.triton_bodies.tiling import count_pieces, locate_piece, pieces_of, power_of_two, rows_at

PIECE = 512


def sum_residuals(x: Tensor, segments: Segments, centers: Tensor) -> Tensor:
    (N, D), count = x.shape, len(segments.offsets) - 1
    width = power_of_two(D, 16, 128)
    partial_sums, sums = x.new_empty(count_pieces(count, N, PIECE), D), x.new_empty(count, D)
    sizes = {"D": D, "PIECE": PIECE, "ROWS": 4096 // width, "WIDTH": width}
    strips = triton.cdiv(D, width)
    _sum_pieces[(len(partial_sums), strips)](
        x, *segments, centers, partial_sums, count, len(centers), **sizes
    )
    _add_pieces[(count, strips)](partial_sums, segments.offsets, sums, **sizes)
    return sums


@triton.jit(do_not_specialize=["count", "K"])
def _sum_pieces(
    x: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    centers: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    piece, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    segment, start, length = locate_piece(offsets, count, piece, PIECE)
    center = tl.load(centers + segment % K * D + d, d < D)[None, :]
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, length, ROWS):
        rank = first + tl.arange(0, ROWS)[:, None]
        live = (rank < length) & (d < D)[None, :]
        values = tl.load(x + rows_at(order, start + rank, rank < length) * D + d[None, :], live)
        sums += tl.where(live, values - center, 0.0)
    tl.store(partial_sums + piece * D + d, tl.sum(sums, 0), d < D)


@triton.jit
def _add_pieces(
    partial_sums: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    D: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    segment, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    start, stop = pieces_of(offsets, segment, PIECE)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(start, stop, ROWS):
        piece = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(partial_sums + piece * D + d[None, :], (piece < stop) & (d < D)[None, :], 0.0)
    tl.store(totals + segment * D + d, tl.sum(sums, 0), d < D)
