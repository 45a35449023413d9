"""Tile shapes, and cutting ragged segments into pieces without asking the host."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

SMALLEST_SHARED_MEMORY = 99 * 1024


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    registers: int | None = None  # a limit for each thread, so that more programs share a processor

    @property
    def options(self) -> dict[str, int | None]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
        }


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes of shared memory that one program may use. The interpreter gets the smallest cards' tiles."""
    if device.type != "cuda":
        return SMALLEST_SHARED_MEMORY
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def power_of_two(size: int, smallest: int, largest: int) -> int:
    """The least power of two that holds `size`, within limits."""
    return min(max(1 << (size - 1).bit_length(), smallest), largest)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def count_pieces(segments: int, rows: int, piece: int) -> int:
    """Programs to launch so that every segment can be cut into pieces of `piece` rows; a few stay idle."""
    return segments + rows // piece


@triton.jit
def pieces_of(offsets: tl.tensor, segment: tl.tensor, piece: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of pieces that hold a segment's rows."""
    start = tl.load(offsets + segment)
    first = segment + start // piece
    return first, first + tl.cdiv(tl.load(offsets + segment + 1) - start, piece)


@triton.jit
def locate_piece(
    offsets: tl.tensor, segments: tl.tensor, index: tl.tensor, piece: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment, first place and length of a piece. An idle piece has no positive length."""
    low, high = index * 0, index * 0 + segments
    while high - low > 1:
        middle = (low + high) // 2
        reached = middle + tl.load(offsets + middle) // piece <= index
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first, _ = pieces_of(offsets, low, piece)
    start = tl.load(offsets + low) + (index - first) * piece
    return low, start, tl.minimum(tl.load(offsets + low + 1) - start, piece).to(tl.int32)


@triton.jit
def rows_at(order: tl.tensor, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The rows at these places of a segmentation, whose `order` may be None."""
    if order is not None:
        places = tl.load(order + places, live, 0)
    return places
