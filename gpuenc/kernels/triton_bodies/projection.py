import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.product import Table, extent, hold, products, tiling_for, unit_for

SPAN = 128  # axes for one program


def project(x: Tensor, origin: Tensor, axes: Tensor, bias: Tensor) -> Tensor:
    (N, D), M = x.shape, len(axes)
    tiling = tiling_for(M, D, x.device)
    parts, units, _ = Table.of(axes, None, tiling.columns)
    coordinates = x.new_empty(N, M)
    span = max(SPAN, tiling.columns)
    _project[(triton.cdiv(N, tiling.rows), triton.cdiv(M, span))](
        x, origin, parts, units, bias, coordinates, N, M, D, parts.shape[2], span, **tiling.options
    )
    return coordinates


@triton.jit(do_not_specialize=["N"])
def _project(
    x: tl.tensor,
    origin: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    bias: tl.tensor,
    coordinates: tl.tensor,
    N: tl.tensor,
    M: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = x + tl.minimum(row, N - 1) * D
    unit, start = unit_for(extent(rows, origin, None, D)[0]), tl.program_id(1) * SPAN
    held = hold(rows, unit, origin, None, D, F, False)
    for first in range(start, tl.minimum(start + SPAN, M), COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        tile = products(rows, held, unit, origin, None, parts, units, columns, D, F, False)
        tile += tl.load(bias + columns, columns < M)[None, :]
        tl.store(coordinates + row * M + columns[None, :], tile, (row < N) & (columns < M)[None, :])
