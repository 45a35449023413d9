from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies import across_rows, sketch
from gpuenc.kernels.numba_bodies.across_rows import GROUP, squared_distances, transpose
from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH, copy_distinct, multiply, pack
from gpuenc.kernels.numba_bodies.ranking import clear_ranking, cost_to_beat, rank, write_indices
from gpuenc.kernels.numba_bodies.runtime import Latest, blank, helper, kernel, padded, run, spans, view
from gpuenc.kernels.numba_bodies.screening import (
    ROUNDING,
    Bounds,
    Screen,
    bound,
    kth_best,
    list_reaching,
    quantize,
)
from gpuenc.kernels.numba_bodies.simd import LANES, STEP, item, load, minimum, store, total, where_less, zeros
from gpuenc.kernels.numba_bodies.sketch import finish_sketch

COLUMNS = 1024  # centres screened at a time


class Scratch(NamedTuple):
    columns: np.ndarray
    centred: np.ndarray
    heads: np.ndarray
    rankings: np.ndarray
    candidates: np.ndarray
    block: np.ndarray
    lengths: np.ndarray
    products: np.ndarray
    bounds: Bounds


class Codebook(NamedTuple):
    """Rows are padded with zeros. The screen takes sketches if there are `axes`, and else whole rows."""

    centers: np.ndarray
    origin: np.ndarray
    axes: np.ndarray
    screen: Screen
    unscreened_width: int  # D where it is quicker to measure every centre, and else 0

    @classmethod
    def of(cls, centers: np.ndarray, rows: np.ndarray, k: int) -> "Codebook":
        """The rows only decide which search is quicker, so the last codebook can serve its centres again."""
        (K, D), dtype = centers.shape, centers.dtype
        small = k == 1 and D <= across_rows.MAX_WIDTH and K * max(D - 16, 1) <= 4096
        no_axes = np.empty((0, 0, 0), dtype)
        if small:
            return cls(padded(centers, STEP), np.zeros(D + -D % STEP, dtype), no_axes, Screen.none(dtype), D)
        sketched = sketch.worth_planning(len(rows), K, D)

        def make() -> Codebook:
            origin = centers.mean(axis=0)
            centred = centers - origin
            axes = sketch.plan(rows, centred, origin, k) if sketched else centred[:0]
            screen = Screen.of(
                sketch.sketches(centred, axes) if len(axes) else centred,
                -0.5 * np.einsum("kd,kd->k", centred, centred),
                dtype,
            )
            panels = pack(axes.astype(dtype)) if len(axes) else no_axes
            return cls(padded(centers, STEP), padded(origin, STEP), panels, screen, 0)

        return _latest.get(make, [centers], k, sketched)

    def scratch(self, k: int) -> tuple[np.ndarray, Scratch]:
        """A block of rows, and what `search` needs to find k centres for each."""
        width, columns = len(self.origin), min(COLUMNS, max(len(self.screen.scales), 2 * BLOCK))
        floats = partial(blank, dtype=self.centers.dtype)
        return floats(BLOCK, width), Scratch(
            floats(width if self.unscreened_width else 0, BLOCK),
            floats(BLOCK if len(self.axes) else 1, width + 2 * STEP),
            floats(BLOCK, len(self.axes) * WIDTH + 2 * STEP),
            blank(BLOCK, k, dtype=np.int64),
            blank(columns + STEP, dtype=np.int32),
            *self.screen.scratch(columns)[1:],
        )

    @property
    def form(self) -> tuple[Any, ...]:
        """All that the scratch depends on."""
        return self.centers.shape, self.centers.dtype, self.axes.shape, self.screen.panels.shape

    @property
    def fewest_rows(self) -> int:
        """For a thread to be worth waking."""
        return 2**23 // max(self.centers.size, 4096) + BLOCK


_latest: Latest[Codebook] = Latest()


def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    indices, codebook = np.empty((len(x), k), np.int64), Codebook.of(view(centers), view(x), k)
    run(
        _nearest,
        spans(len(x), codebook.fewest_rows),
        *(view(x), codebook, indices),
        scratch=lambda: (
            blank(BLOCK + 1, dtype=np.int64),
            blank(BLOCK, k, dtype=np.int64),
            *codebook.scratch(k),
        ),
        reuse_for=(k, x.shape[1], codebook.form),
    )
    return torch.from_numpy(indices)


@kernel
def _nearest(
    start: int,
    stop: int,
    x: np.ndarray,
    codebook: Codebook,
    indices: np.ndarray,
    firsts: np.ndarray,
    found: np.ndarray,
    rows: np.ndarray,
    scratch: Scratch,
) -> None:
    while start < stop:
        count = copy_distinct(x, start, stop, rows, firsts)
        start = firsts[count]
        search(rows, codebook, found[:count], scratch)
        for row in range(count):
            for copy in range(firsts[row], firsts[row + 1]):
                for slot in range(found.shape[1]):
                    indices[copy, slot] = found[row, slot]


@helper
def search(rows: np.ndarray, codebook: Codebook, indices: np.ndarray, scratch: Scratch) -> None:
    """Fill `indices` with the nearest centres of the first rows of a block."""
    if codebook.unscreened_width:
        _measure_all(rows, codebook, indices, scratch.columns, scratch.bounds.upper)
    else:
        _screen(rows, codebook, indices, scratch)


@helper
def _measure_all(
    rows: np.ndarray, codebook: Codebook, indices: np.ndarray, columns: np.ndarray, best: np.ndarray
) -> None:
    """`best` holds each row's least distance so far, and after those the centres that have them."""
    transpose(rows, 0, len(indices), columns)
    for row in range(BLOCK):
        best[row], best[BLOCK + row] = np.inf, 0
    centers, D = codebook.centers, codebook.unscreened_width
    for j in range(0, len(centers), 2):
        k = min(j + 1, len(centers) - 1)
        for row in range(0, BLOCK, GROUP):
            first, second, third = squared_distances(columns, row, D, centers, None, j, k)
            _keep_nearest(best, row, first, j, k)
            _keep_nearest(best, row + LANES, second, j, k)
            _keep_nearest(best, row + 2 * LANES, third, j, k)
    for row in range(len(indices)):
        indices[row, 0] = best[BLOCK + row]


@helper
def _keep_nearest(best: np.ndarray, row: int, distances: Any, j: int, k: int) -> None:
    least, nearer = load(best, row, LANES), minimum(*distances)
    center = where_less(distances[1], distances[0], k, j)
    store(best, BLOCK + row, where_less(nearer, least, center, load(best, BLOCK + row, LANES)))
    store(best, row, minimum(nearer, least))


@helper
def _screen(rows: np.ndarray, codebook: Codebook, indices: np.ndarray, scratch: Scratch) -> None:
    centers, screen, sketched = codebook.centers, codebook.screen, len(codebook.axes) > 0
    rankings, lengths, bounds = scratch.rankings, scratch.lengths, scratch.bounds
    (count, k), K = indices.shape, len(centers)
    for row in range(count):
        centred = scratch.centred[row * sketched]  # only a sketch needs all rows at once
        lengths[row] = _centre(rows, row, codebook.origin, centred)
        clear_ranking(rankings[row])
        if not sketched:
            quantize(screen, centred, lengths[row], scratch.block, row)
    if sketched:
        multiply(scratch.centred, count, codebook.axes, 2 * screen.panels.shape[1], scratch.heads)
        for row in range(count):
            finish_sketch(scratch.heads, row, 2 * screen.panels.shape[1], lengths[row])
            quantize(screen, scratch.heads[row], lengths[row], scratch.block, row)

    for first in range(0, K, COLUMNS):
        columns = min(COLUMNS, K - first)
        multiply(scratch.block, count, screen.panels[first // WIDTH :], columns, scratch.products)
        for row in range(count):
            level = bound(screen, first, columns, scratch.products, row, lengths[row], bounds)
            if k > 1:
                level = kth_best(bounds, columns, k)
            square = lengths[row] * lengths[row] * np.float32(1 - ROUNDING)
            # The best bounds set a distance to beat. A sketch's bounds are loose, so others may still do so.
            for _ in range(1 + sketched):
                cutoff = max(level, 0.5 * (square - cost_to_beat(rankings[row])))
                found = list_reaching(bounds, columns, cutoff, scratch.candidates)
                if found == 1 and K <= COLUMNS and not sketched:
                    rank(rankings[row], K, 0, scratch.candidates[0])  # without a rival, it needs no distance
                else:
                    _examine(rows, row, centers, first, found, scratch)
                level = -np.finfo(lengths.dtype).max
    for row in range(count):
        write_indices(rankings[row], K, indices[row])


@helper
def _centre(rows: np.ndarray, row: int, origin: np.ndarray, centred: np.ndarray) -> float:
    squares = zeros(rows, STEP)
    for d in range(0, len(origin), STEP):
        offset = load(rows, row * len(origin) + d, STEP) - load(origin, d, STEP)
        store(centred, d, offset)
        squares += offset * offset
    return np.sqrt(total(squares))


@helper
def _examine(
    rows: np.ndarray, row: int, centers: np.ndarray, first: int, found: int, scratch: Scratch
) -> None:
    """Take in the candidates' exact distances, and strike their bounds out."""
    width, ranking = rows.shape[1], scratch.rankings[row]
    for place in range(found):
        column = item(scratch.candidates, place)
        squares, at = zeros(rows, STEP), (first + column) * width
        for d in range(0, width, STEP):
            difference = load(rows, row * width + d, STEP) - load(centers, at + d, STEP)
            squares += difference * difference
        store(scratch.bounds.upper, column, -np.inf)
        rank(ranking, len(centers), total(squares), first + column)
