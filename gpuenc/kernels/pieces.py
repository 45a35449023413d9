"""Calls of primitives cut into smaller calls, so that a backward pass holds one small graph at a time."""

from collections.abc import Iterator
from itertools import pairwise
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuenc.chunks import budget, chunks
from gpuenc.kernels.layout import Segments


class Piece(NamedTuple):
    """The call on `rows` of the first argument, with `others` after it, adds to these rows of the results."""

    rows: slice | Tensor | EllipsisType
    others: tuple[Any, ...]
    results: slice | EllipsisType


def whole(first: Tensor, *others: Any) -> Iterator[Piece]:
    yield Piece(..., others, ...)


def by_rows(x: Tensor, *others: Any) -> Iterator[Piece]:
    """For a primitive that maps each row alone, by tables that all rows share."""
    widest = max(max(part.shape) for part in others if isinstance(part, Tensor))
    for rows in chunks(len(x), min(widest, 4096), x.device):
        yield Piece(rows, others, rows)


def additive_gram(a: Tensor, b: Tensor, chi2: bool) -> Iterator[Piece]:
    for rows in chunks(len(a), max(b.numel(), 1), a.device):
        yield Piece(rows, (b, chi2), rows)


def solve_locally(x: Tensor, atoms: Tensor, words: Tensor, free: Tensor, ridge: float) -> Iterator[Piece]:
    k = words.shape[1]
    for rows in chunks(len(x), k * max(k, x.shape[1]), x.device):
        yield Piece(rows, (atoms, words[rows], free[rows], ridge), rows)


def sum_residuals(x: Tensor, segments: Segments, centers: Tensor) -> Iterator[Piece]:
    for rows, part, covered in _runs(segments, x.shape[1], x.shape[1]):
        yield Piece(rows, (part, centers.roll(-covered.start, dims=0)), covered)


def mixture_moments(
    x: Tensor, segments: Segments, weights: Tensor, means: Tensor, variances: Tensor, support: Tensor | None
) -> Iterator[Piece]:
    K, D = means.shape
    for rows, part, covered in _runs(segments, 2 * max(K, 2 * D), 2 * K * D):
        yield Piece(
            rows, (part, weights, means, variances, None if support is None else support[rows]), covered
        )


def _runs(
    segments: Segments, values_a_row: int, values_a_segment: int
) -> Iterator[tuple[slice | Tensor, Segments, slice]]:
    """Runs of consecutive places within budget: their rows, their own segments, and which those are."""
    offsets, room = segments.offsets.numpy(force=True), budget(segments.offsets.device)
    cuts = (
        np.arange(0, offsets[-1], max(1, room // values_a_row)),
        offsets[:: max(1, room // values_a_segment)],
    )
    for start, stop in pairwise(np.unique(np.concatenate([*cuts, offsets[-1:]])).tolist()):
        first, end = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
        part = Segments(segments.offsets[first : end + 1].clamp(start, stop) - start)
        yield (
            slice(start, stop) if segments.order is None else segments.order[start:stop],
            part,
            slice(first, end),
        )
