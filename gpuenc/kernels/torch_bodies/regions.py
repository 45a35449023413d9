import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpuenc.arrays import send
from gpuenc.normalize import power_up_to_scale, scaled, unit_blocks


def unit_regions(
    cells: Tensor, members: Tensor, sizes: Tensor, factors: Tensor | None, power: float, per_block: bool
) -> Tensor:
    """(B, R G D) unit vectors from (B, C, G, D) cells of G blocks, which may be overwritten.

    The cells are merged into R regions, whose blocks are multiplied by any (B, R, G) `factors`, taken to the
    signed `power`, and scaled to unit length if `per_block`. All regions other than zero get the same length.
    """
    blocks = merge(cells, members, sizes, "sum")
    B, R, G, D = blocks.shape
    if factors is not None:
        blocks = scaled(blocks, factors[..., None])
    blocks = power_up_to_scale(blocks, power, 3 if per_block else (2, 3))
    if per_block:
        blocks = unit_blocks(blocks.flatten(0, 1))
    return unit_blocks(blocks.reshape(B, R, G * D))


def merge(cells: Tensor, members: Tensor, sizes: Tensor, mode: str) -> Tensor:
    """(B, C, ...) to (B, R, ...), by "sum" or "max". Region r takes the next `sizes[r]` of `members`.

    Those two are on the host. A lone region is the lone cell.
    """
    B, C, *shape = cells.shape
    if len(sizes) > 1 and B > 0:
        firsts = torch.arange(B, device=cells.device)[:, None] * C
        places, lengths = firsts + send(members, cells.device), send(sizes, cells.device).repeat(B)
        cells = embedding_bag(
            places.flatten(), cells.reshape(B * C, -1), lengths.cumsum(0) - lengths, mode=mode
        )
    return cells.reshape(B, len(sizes), *shape)
