import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.product import Table, extent, products, tiling_for, unit_for
from gpuenc.kernels.triton_bodies.tiling import ceil_div


def project(x: Tensor, origin: Tensor, axes: Tensor, bias: Tensor) -> Tensor:
    (N, D), M = x.shape, len(axes)
    tiling = tiling_for(M, None, x.device)
    parts, units, _ = Table.of(axes, None, tiling.columns)
    coordinates = x.new_empty(N, M)
    grid = (ceil_div(N, tiling.rows), len(units) // tiling.columns)
    _project[grid](x, origin, parts, units, bias, coordinates, N, M, D, parts.shape[2], **tiling.options)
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = x + tl.minimum(row, N - 1) * D
    largest, _ = extent(rows, origin, None, D)
    tile = products(rows, (), unit_for(largest), origin, None, parts, units, columns, D, F, False, False)
    tile += tl.load(bias + columns, columns < M)[None, :]
    tl.store(coordinates + row * M + columns[None, :], tile, (row < N) & (columns < M)[None, :])
