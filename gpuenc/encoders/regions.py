"""Spatial pyramids: pool the finest cells once, then merge them into regions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from numbers import Integral
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpuenc import kernels
from gpuenc.arrays import even_offsets, send
from gpuenc.descriptors import Descriptors
from gpuenc.kernels.layout import Segments
from gpuenc.kernels.torch_bodies.regions import merge
from gpuenc.operators import guard

type Pyramid = Sequence[Sequence[int]] | None

MAX_REGIONS = 4096


class Regions:
    """The regions of a list of (rows, columns) grids, in the list's order and row by row.

    The borders of all grids together cut an image into cells, and every region is a block of cells.
    """

    def __init__(self, grids: tuple[tuple[int, int], ...]) -> None:
        self.grids = grids
        # Division rounds correctly, so borders that are equal as fractions are equal as floats.
        cuts = [sorted({i / grid[axis] for grid in grids for i in range(grid[axis] + 1)}) for axis in (0, 1)]
        self._borders, width = [axis[1:-1] for axis in cuts], len(cuts[1]) - 1
        members = [
            [row * width + column for row in rows for column in columns]
            for grid in grids
            for rows, columns in product(_bands(cuts[0], grid[0]), _bands(cuts[1], grid[1]))
        ]
        self.count, self.cells = len(members), (len(cuts[0]) - 1) * width
        self._members = torch.tensor([cell for block in members for cell in block], device="cpu")
        self._sizes = torch.tensor([len(block) for block in members], device="cpu")

    @staticmethod
    def of(pyramid: Pyramid) -> "Regions":
        """The regions of a `pyramid` parameter; None is the whole image."""
        grids = ((1, 1),) if pyramid is None else _grids(pyramid)
        return Regions(grids) if is_compiling() else _cached(grids)

    def check(self, sets: Descriptors) -> Descriptors:
        """Refuse a user's descriptors that the cells cannot place, and return any others."""
        if self.cells == 1:
            return sets
        if sets.positions is None:
            raise ValueError(
                "a pyramid needs positions, but these descriptors have none; "
                "pass Descriptors.from_list(sets, positions)"
            )
        return replace(sets, positions=_check_positions(sets.positions, sets.offsets))

    def cell_of_rows(self, sets: Descriptors) -> Tensor:
        """(N,) image × cells + cell. A position on a border belongs to the later cell."""
        firsts = torch.arange(len(sets), dtype=torch.int32, device=sets.device) * self.cells
        keys = firsts.repeat_interleave(send(sets.lengths, sets.device), output_size=len(sets.values))
        if self.cells > 1:
            assert sets.positions is not None
            x, y = sets.positions.detach().float().T.contiguous()
            rows, columns = (
                torch.bucketize(place, send(borders, sets.device, torch.float32), right=True, out_int32=True)
                for place, borders in zip((y, x), self._borders, strict=True)
            )
            keys += columns.add_(rows, alpha=len(self._borders[1]) + 1)
        return keys

    def segments(self, sets: Descriptors) -> Segments:
        """One segment for each cell of each image."""
        if self.cells > 1:
            return Segments.by_key(self.cell_of_rows(sets), len(sets) * self.cells)
        if sets.values.is_cuda and (length := sets.common_length()):  # cheaper to make than to upload
            return Segments(even_offsets(len(sets), length, sets.device))
        return Segments(send(sets.offsets, sets.device))

    def merge(self, cells: Tensor, mode: str = "sum") -> Tensor:
        """(B × cells, ...) to (B, regions, ...), by "sum" or "max"."""
        by_image = self._by_image(cells)
        return by_image if self.count == 1 else merge(by_image, self._members, self._sizes, mode)

    def unit_vectors(self, cells: Tensor, factors: Tensor | None, power: float, per_block: bool) -> Tensor:
        """`kernels.unit_regions` of (B × cells, G, D) sums, which it may overwrite."""
        layout = self._members, self._sizes
        return kernels.unit_regions(self._by_image(cells), *layout, factors, power, per_block)

    def _by_image(self, cells: Tensor) -> Tensor:
        return cells.reshape(len(cells) // self.cells, self.cells, *cells.shape[1:])


_cached = lru_cache(maxsize=16)(Regions)


def _bands(cuts: list[float], count: int) -> list[range]:
    """Along one axis, the cells within each of `count` equal bands."""
    places = {cut: place for place, cut in enumerate(cuts)}
    return [range(places[i / count], places[(i + 1) / count]) for i in range(count)]


@guard
def _check_positions(positions: Tensor, offsets: Tensor) -> None:
    outside = ~((positions >= 0) & (positions <= 1))
    if outside.any():
        row = int(outside.nonzero()[0, 0])
        raise ValueError(
            f"positions must lie in [0, 1], but item {Descriptors(positions, offsets).owner(row)} has "
            f"{positions[row].tolist()}; divide pixel coordinates by the image's width and height"
        )


def _grids(pyramid: Any) -> tuple[tuple[int, int], ...]:
    if not (_is_list(pyramid) and len(pyramid) > 0 and all(_is_grid(grid) for grid in pyramid)):
        raise ValueError(
            f"pyramid must list (rows, columns) grids, such as [(1, 1), (2, 2)], not {pyramid!r}"
        )
    grids = tuple((index(rows), index(columns)) for rows, columns in pyramid)
    if (count := sum(rows * columns for rows, columns in grids)) > MAX_REGIONS:
        raise ValueError(f"pyramid may have at most {MAX_REGIONS} regions, not {count}")
    return grids


def _is_grid(grid: Any) -> bool:
    return _is_list(grid) and len(grid) == 2 and all(isinstance(n, Integral) and int(n) > 0 for n in grid)


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, np.ndarray))
