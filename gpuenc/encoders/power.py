"""The signed power that comes before scaling to unit length."""

from torch import Tensor

from gpuenc.normalize import signed_power


def power_up_to_scale(blocks: Tensor, power: float, dim: int | tuple[int, ...] = -1) -> Tensor:
    """sign(v) |v|^power, with each slice along `dim` scaled so that it cannot overflow."""
    if power > 1:
        largest = blocks.abs().amax(dim, keepdim=True)
        blocks = blocks / largest.masked_fill(largest == 0, 1)
    return signed_power(blocks, float(min(power, 1e30)))  # a higher one changes nothing, and outgrows float32
