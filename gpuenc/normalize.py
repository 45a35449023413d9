"""The normalisations that all methods share. Zeros stay zeros, with a derivative of zero."""

import torch
from torch import Tensor


def signed_power(values: Tensor, power: float) -> Tensor:
    """sign(v) |v|^power."""
    if power == 1:
        return values
    if values.requires_grad:
        return values.sign() * values.abs().masked_fill(values == 0, 1).pow(power)
    magnitudes = values.abs()
    if power in (0.5, 0.25):  # on a CPU `rsqrt` is twice as fast as `sqrt`, which is slowest on zeros
        magnitudes.rsqrt_().pow_(-2 * power)
    else:
        magnitudes.pow_(power)
    return magnitudes.copysign_(values)


def power_up_to_scale(blocks: Tensor, power: float, dim: int | tuple[int, ...] = -1) -> Tensor:
    """sign(v) |v|^power, with each slice along `dim` scaled so that it cannot overflow."""
    if power > 1:
        largest = blocks.abs().amax(dim, keepdim=True)
        blocks = blocks / largest.masked_fill(largest == 0, 1)
    return signed_power(blocks, float(min(power, 1e30)))  # a higher one changes nothing, and outgrows float32


def unit_blocks(blocks: Tensor) -> Tensor:
    """(B, blocks, F) to (B, blocks × F): each block is scaled to unit length, and then each vector."""
    lengths = torch.linalg.vector_norm(blocks, dim=2, keepdim=True)
    filled = (lengths > 0).sum(dim=1, keepdim=True).to(blocks.dtype)
    return scaled(blocks, reciprocal(lengths * filled.sqrt())).flatten(1)


def unit_rows(rows: Tensor) -> Tensor:
    """A copy in which each row has unit length."""
    return rows * reciprocal(torch.linalg.vector_norm(rows, dim=-1, keepdim=True))


def reciprocal(values: Tensor) -> Tensor:
    """1 / v for positive values, and 0 for the others."""
    return torch.threshold(values, 0, torch.inf).reciprocal()


def reciprocal_root(values: Tensor) -> Tensor:
    """1 / √v for positive values, and 0 for the others."""
    return torch.threshold(values, 0, torch.inf).sqrt().reciprocal()  # the derivative of `rsqrt` overflows


def scaled(values: Tensor, factors: Tensor) -> Tensor:
    """`values * factors`, overwriting `values` unless gradients need them: vectors are large."""
    return values * factors if values.requires_grad or factors.requires_grad else values.mul_(factors)
