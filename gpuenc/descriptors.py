"""`Descriptors`: a batch of descriptor sets of different lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpuenc.arrays import as_float, even_offsets, first_bad_row, send, share
from gpuenc.operators import guard


@dataclass(frozen=True, eq=False, repr=False)
class Descriptors:
    """The local descriptors of B images, stored one image after another.

    `len` counts images and `d[i]` is image i's matrix. Slices, index arrays and masks give
    `Descriptors`, so scikit-learn's cross-validation keeps the positions.

    Attributes:
        values: (N, D) descriptors, in float32 or float64.
        offsets: (B + 1,) int64; image i owns rows `offsets[i]:offsets[i + 1]`. They stay on the
            CPU, so that slicing never waits for a GPU.
        positions: optional (N, 2) centres, as x and y in [0, 1] with y pointing down.
        scales: optional (N,) side of each descriptor's patch, in pixels.
    """

    values: Tensor
    offsets: Tensor
    positions: Tensor | None = None
    scales: Tensor | None = None

    def __post_init__(self) -> None:
        values, offsets = as_float(self.values), share(self.offsets).to("cpu", torch.int64).contiguous()
        if values.ndim != 2:
            raise ValueError(f"values must have shape (N, D), not {tuple(values.shape)}")
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "offsets", _check_offsets(offsets, values.shape[0]))
        for name, shape in (("positions", (len(values), 2)), ("scales", (len(values),))):
            if (given := getattr(self, name)) is not None:
                column = as_float(given, values.device)
                if column.shape != shape:
                    raise ValueError(f"{name} must have shape {shape}, not {tuple(column.shape)}")
                object.__setattr__(self, name, column)

    @classmethod
    def from_list(cls, sets: Sequence[Any], positions: Sequence[Any] | None = None) -> Descriptors:
        """Join (N_i, D) matrices, and optionally their (N_i, 2) positions, into one batch."""
        values, lengths = _stack(sets, "descriptors")
        if positions is None:
            return cls(values, offsets_of(lengths))
        places, counts = _stack(positions, "positions")
        if counts != lengths:
            raise ValueError(
                f"the sets have {np.array(lengths)} rows, but their positions {np.array(counts)}"
            )
        return cls(values, offsets_of(lengths), places)

    @classmethod
    def concatenate(cls, batches: Sequence[Descriptors]) -> Descriptors:
        """Join batches. Positions and scales are kept where every batch has them."""
        if len(batches) == 1:
            return batches[0]

        def joined(name: str) -> Any:
            parts = [getattr(batch, name) for batch in batches]
            return None if any(part is None for part in parts) else torch.cat(parts)

        lengths = torch.cat([batch.lengths for batch in batches])
        return cls(joined("values"), offsets_of(lengths), joined("positions"), joined("scales"))

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def lengths(self) -> Tensor:
        """(B,) number of descriptors in each image."""
        return self.offsets.diff()

    @property
    def device(self) -> torch.device:
        return self.values.device

    def common_length(self) -> int:
        """The number of descriptors in every image. It is 0 if they differ, or are hidden by the compiler."""
        if is_compiling():
            return 0
        lengths = np.diff(self.offsets.numpy())
        return int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else 0

    def empty_items(self) -> list[int]:
        return np.flatnonzero(np.diff(self.offsets.numpy()) == 0).tolist()

    def owner(self, row: int) -> int:
        """The image that a row belongs to."""
        return int(torch.searchsorted(self.offsets, row, right=True)) - 1

    def to(self, device: torch.device | str) -> Descriptors:
        return replace(self, values=send(self.values, torch.device(device)))

    def with_values(self, values: Tensor) -> Descriptors:
        """The same images and positions with other (N, any width) values."""
        return replace(self, values=values)

    def take_rows(self, rows: Any, offsets: Tensor) -> Descriptors:
        """These rows, with their positions and scales, shared out among images by new offsets."""
        positions, scales = (None if part is None else part[rows] for part in (self.positions, self.scales))
        return Descriptors(self.values[rows], offsets, positions, scales)

    def with_xy(self) -> Descriptors:
        """Append x − ½ and y − ½ to every descriptor."""
        if self.positions is None:
            raise ValueError("x and y cannot be appended: these descriptors have no positions")
        return self.with_values(torch.cat([self.values, self.positions.to(self.values.dtype) - 0.5], dim=1))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.values.split(self.lengths.tolist()))

    @overload
    def __getitem__(self, index: int) -> Tensor: ...

    @overload
    def __getitem__(self, index: slice | Sequence[Any] | np.ndarray | Tensor) -> Descriptors: ...

    def __getitem__(self, index: Any) -> Tensor | Descriptors:
        if isinstance(index, tuple) and len(index) == 2 and index[1] is ...:  # scikit-learn's spelling
            index = index[0]
        if isinstance(index, Tensor):
            index = index.numpy(force=True)
        bounds = self.offsets.numpy()
        starts, stops = bounds[:-1][index], bounds[1:][index]
        if starts.ndim == 0:
            return self.values[int(starts) : int(stops)]
        offsets = offsets_of(stops - starts)
        rows: slice | np.ndarray
        if len(starts) and (starts[1:] == stops[:-1]).all():
            rows = slice(starts[0], stops[-1])
        else:
            rows = np.repeat(starts - offsets.numpy()[:-1], stops - starts) + np.arange(int(offsets[-1]))
        return self.take_rows(rows, offsets)

    def __repr__(self) -> str:
        rows, width = self.values.shape
        return f"Descriptors(images={len(self)}, rows={rows}, width={width}, device='{self.device}')"


def offsets_of(lengths: Any) -> Tensor:
    """(B + 1,) offsets of consecutive runs with these lengths."""
    return torch.from_numpy(np.concatenate([[0], np.cumsum(np.asarray(lengths), dtype=np.int64)]))


def as_descriptors(sets: Any) -> Descriptors:
    """Check a user's `Descriptors`, list of matrices or (B, N, D) array, and return it as `Descriptors`."""
    if isinstance(sets, Tensor) or (isinstance(sets, np.ndarray) and sets.dtype != object):
        if sets.ndim != 3:
            raise ValueError(
                f"expected a list of (N, D) matrices or a (B, N, D) array, not shape {tuple(sets.shape)}; "
                "pass a single set as [matrix]"
            )
        sets = Descriptors(as_float(sets).flatten(0, 1), even_offsets(len(sets), sets.shape[1], "cpu"))
    elif not isinstance(sets, Descriptors):
        sets = Descriptors.from_list(list(sets))
    values = _check_items(sets.values, sets.offsets)
    return sets if values is sets.values else sets.with_values(values)


@guard
def _check_offsets(offsets: Tensor, rows: int) -> None:
    bounds = offsets.numpy()
    if bounds.ndim != 1 or [*bounds[:1], *bounds[-1:]] != [0, rows] or (np.diff(bounds) < 0).any():
        raise ValueError(f"offsets must rise from 0 to the number of rows, {rows}, not {bounds}")


@guard
def _check_items(values: Tensor, offsets: Tensor) -> None:
    if fault := first_bad_row(values):
        item = Descriptors(values, offsets).owner(fault[0])
        raise ValueError(f"item {item} holds {fault[1]}, in its row {fault[0] - int(offsets[item])}")


def _stack(matrices: Sequence[Any], what: str) -> tuple[Tensor, list[int]]:
    if len(matrices) == 0:
        raise ValueError(f"there are no {what}: the list is empty")
    tensors = isinstance(matrices[0], Tensor)
    parts: list[Any] = [share(part) if tensors else np.asarray(part) for part in matrices]
    shapes = [part.shape for part in parts]
    for item, shape in enumerate(shapes):
        if len(shape) != 2:
            raise ValueError(f"the {what} of item {item} must be a matrix, not shape {tuple(shape)}")
        if shape[1] != shapes[0][1]:
            raise ValueError(
                f"the {what} of item {item} have shape {tuple(shape)}, "
                f"but those of item 0 have shape {tuple(shapes[0])}"
            )
    lengths = [shape[0] for shape in shapes]
    # An empty set is often made by `zeros((0, D))`, whose float64 must not widen the whole batch.
    filled = [part for part, length in zip(parts, lengths, strict=True) if length] or parts[:1]
    joined = filled[0] if len(filled) == 1 else (torch.cat(filled) if tensors else np.concatenate(filled))
    return as_float(joined), lengths
