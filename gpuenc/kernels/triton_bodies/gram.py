"""Additive kernels as a sum of outer "products", one feature at a time, in a tile of registers."""

import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.triton_bodies.tiling import round_up

TILE = 64


def additive_gram(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    left, right = _panels(a), _panels(b)
    gram = a.new_empty(len(left) * TILE, len(right) * TILE)
    _additive_gram[(len(left) * len(right),)](left, right, gram, len(right), a.shape[1], chi2, TILE)
    return gram[: len(a), : len(b)].contiguous()


def _panels(rows: Tensor) -> Tensor:
    """(tiles, D, TILE): the rows, padded with zeros, in the order in which the kernel reads them."""
    (count, D), whole = rows.shape, len(rows) // TILE
    panels = rows.new_empty(round_up(count, TILE) // TILE, D, TILE)
    panels[:whole] = rows[: whole * TILE].view(whole, TILE, D).mT
    panels[whole:] = 0
    panels[whole:, :, : count % TILE] = rows[whole * TILE :].T
    return panels


@triton.jit(do_not_specialize=["across"])
def _additive_gram(
    left: tl.tensor,
    right: tl.tensor,
    gram: tl.tensor,
    across: tl.tensor,
    D: tl.constexpr,
    CHI2: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    # The threads span the last two axes, which leaves each with 8 rows of 4 columns for 9 loads.
    group = tl.arange(0, 8)[None, :, None]
    row = group * (TILE // 8) + tl.arange(0, TILE // 8)[:, None, None]
    column = tl.arange(0, TILE)[None, None, :] + tl.zeros_like(group)
    left += tile // across * D * TILE
    right += tile % across * D * TILE
    sums = tl.zeros((TILE // 8, 8, TILE), tl.float32)
    for _ in tl.range(D, loop_unroll_factor=4):
        a, b = tl.load(left + row), tl.load(right + column)
        if CHI2:
            sums += 2 * a * (b / tl.maximum(a + b, 1e-37))
        else:
            sums += tl.minimum(a, b)
        left += TILE
        right += TILE
    tl.store(gram + ((tile // across * TILE + row) * across + tile % across) * TILE + column, sums)
