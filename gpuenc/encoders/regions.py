"""Spatial pyramids: pool the finest cells once, then merge them into regions."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.descriptors import Descriptors
from gpuenc.kernels.layout import Segments, starts_of

Pyramid: TypeAlias = Sequence[Sequence[int]] | None

MAX_REGIONS = 4096


class Regions:
    """The regions of a list of (rows, columns) grids, in the list's order and row by row.

    The borders of all grids together cut an image into cells, and every region is a block of cells.
    """

    def __init__(self, grids: tuple[tuple[int, int], ...]) -> None:
        self.grids = grids
        cuts = [
            sorted({Fraction(i, grid[axis]) for grid in grids for i in range(grid[axis])}) for axis in (0, 1)
        ]
        self._borders = [np.array([float(cut) for cut in axis[1:]], np.float32) for axis in cuts]
        cells = np.arange(len(cuts[0]) * len(cuts[1])).reshape(len(cuts[0]), -1)
        members = []
        for grid in grids:
            rows, columns = (np.array([int(cut * grid[axis]) for cut in cuts[axis]]) for axis in (0, 1))
            members += [cells[rows == i][:, columns == j].ravel() for i, j in product(*map(range, grid))]
        self.count, self.cells = len(members), cells.size
        self._members, self._sizes = np.concatenate(members), np.array([len(block) for block in members])

    @staticmethod
    def of(pyramid: Pyramid) -> "Regions":
        """The regions of a `pyramid` parameter; None is the whole image."""
        return _cached(((1, 1),) if pyramid is None else _grids(pyramid))

    def check(self, sets: Descriptors) -> None:
        """Refuse a user's descriptors that the cells cannot place."""
        if self.cells == 1:
            return
        if sets.positions is None:
            raise ValueError(
                "a pyramid needs positions, but these descriptors have none; "
                "pass Descriptors.from_list(sets, positions)"
            )
        outside = ~((sets.positions >= 0) & (sets.positions <= 1))
        if outside.any():
            row = int(outside.nonzero()[0, 0])
            raise ValueError(
                f"positions must lie in [0, 1], but item {sets.owner(row)} has "
                f"{sets.positions[row].tolist()}; divide pixel coordinates by the image's width and height"
            )

    def cell_of_rows(self, sets: Descriptors) -> Tensor:
        """(N,) image × cells + cell. A position on a border belongs to the later cell."""
        firsts = torch.arange(len(sets), dtype=torch.int32, device=sets.device) * self.cells
        keys = firsts.repeat_interleave(send(sets.lengths, sets.device), output_size=len(sets.values))
        if self.cells > 1:
            assert sets.positions is not None
            x, y = sets.positions.detach().float().T.contiguous()
            rows, columns = (
                torch.bucketize(place, send(borders, sets.device), right=True, out_int32=True)
                for place, borders in zip((y, x), self._borders, strict=True)
            )
            keys += columns.add_(rows, alpha=len(self._borders[1]) + 1)
        return keys

    def segments(self, sets: Descriptors) -> Segments:
        """One segment for each cell of each image."""
        if self.cells == 1:
            return Segments(send(sets.offsets, sets.device))
        return Segments.by_key(self.cell_of_rows(sets), len(sets) * self.cells)

    def merge(self, cells: Tensor, mode: str = "sum") -> Tensor:
        """(B × cells, ...) to (B, regions, ...), by "sum" or "max"."""
        images, shape = len(cells) // self.cells, cells.shape[1:]
        if self.count > 1 and images > 0:
            members = (np.arange(images)[:, None] * self.cells + self._members).ravel()
            bags = send(members, cells.device), send(starts_of(np.tile(self._sizes, images)), cells.device)
            cells = torch.nn.functional.embedding_bag(
                bags[0], cells.reshape(len(cells), -1), bags[1], mode=mode
            )
        return cells.reshape(images, self.count, *shape)


_cached = lru_cache(maxsize=16)(Regions)


def _grids(pyramid: Any) -> tuple[tuple[int, int], ...]:
    table = np.array(pyramid, dtype=object)
    if table.shape[1:] != (2,) or not all(isinstance(n, int | np.integer) and n > 0 for n in table.flat):
        raise ValueError(
            f"pyramid must list (rows, columns) grids, such as [(1, 1), (2, 2)], not {pyramid!r}"
        )
    if table.prod(axis=1).sum() > MAX_REGIONS:
        raise ValueError(f"pyramid may have at most {MAX_REGIONS} regions, not {table.prod(axis=1).sum()}")
    return tuple((int(rows), int(columns)) for rows, columns in table)
