from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.product import BLOCK, WIDTH, copy_row, multiply
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, padded, run, spans, view
from gpuenc.kernels.numba_bodies.screening import ROUNDING, WORD, Screen, bound, kth_best, quantize, reaching
from gpuenc.kernels.numba_bodies.simd import STEP, count_bits, load, lowest_bit, store, total, zeros

COLUMNS = 1024  # centres screened at a time


class Codebook(NamedTuple):
    """Rows are padded with zeros."""

    centers: np.ndarray
    origin: np.ndarray
    screen: Screen

    @classmethod
    def of(cls, centers: np.ndarray) -> "Codebook":
        origin = centers.mean(axis=0)
        centred = centers - origin
        screen = Screen.of(centred, -0.5 * np.einsum("kd,kd->k", centred, centred))
        return cls(padded(centers, STEP), padded(origin, STEP), screen)

    def scratch(self, k: int) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """A block of rows, and what `search` needs to find k centres for each."""
        return blank(BLOCK, len(self.origin)), (blank(BLOCK, k), *self.screen.scratch(COLUMNS))

    @property
    def fewest_rows(self) -> int:
        """For a thread to be worth waking."""
        return 2**23 // max(self.centers.size, 4096) + BLOCK


def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    indices, codebook = np.zeros((len(x), k), np.int64), Codebook.of(view(centers))
    pieces = spans(len(x), codebook.fewest_rows)
    run(_nearest, pieces, view(x), codebook, indices, scratch=lambda: codebook.scratch(k))
    return torch.from_numpy(indices)


@kernel
def _nearest(
    start: int,
    stop: int,
    x: np.ndarray,
    codebook: Codebook,
    indices: np.ndarray,
    rows: np.ndarray,
    scratch: tuple[np.ndarray, ...],
) -> None:
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for row in range(count):
            copy_row(x, first + row, rows, row, x.shape[1])
        search(rows, codebook, indices[first : first + count], scratch)


@helper
def search(
    rows: np.ndarray, codebook: Codebook, indices: np.ndarray, scratch: tuple[np.ndarray, ...]
) -> None:
    """Fill `indices` with the nearest centres of the first rows of a block."""
    centers, origin, screen = codebook
    distances, features, block, lengths, products, bounds = scratch
    count, last = len(indices), indices.shape[1] - 1
    for row in range(count):
        lengths[row] = _centre(rows, row, origin, features)
        quantize(screen, features, lengths[row], block, row)
        for place in range(last + 1):
            distances[row, place] = np.inf

    for column in range(0, len(centers), COLUMNS):
        columns = min(COLUMNS, len(centers) - column)
        multiply(block, count, screen.panels[column // WIDTH : (column + COLUMNS) // WIDTH], products)
        for row in range(count):
            best = bound(screen, column, columns, products, row, lengths[row], bounds)
            if last > 0:
                best = kth_best(screen, column, columns, lengths[row], bounds, last + 1)
            square = lengths[row] * lengths[row] * np.float32(1 - ROUNDING)
            for word in range(0, columns, WORD):
                cutoff = np.float32(0.5) * (square - distances[row, last])
                bits = reaching(bounds, word, columns, max(cutoff, best))
                unrivalled = len(centers) <= WORD and count_bits(bits) == 1
                while bits:
                    center = column + word + lowest_bit(bits)
                    bits &= bits - 1
                    distance = np.float32(0) if unrivalled else _squared_distance(rows, row, centers, center)
                    insert(distances[row], indices[row], distance, center)


@helper
def _centre(rows: np.ndarray, row: int, origin: np.ndarray, features: np.ndarray) -> float:
    squares = zeros(rows, STEP)
    for d in range(0, len(origin), STEP):
        centred = load(rows, row * len(origin) + d, STEP) - load(origin, d, STEP)
        store(features, d, centred)
        squares += centred * centred
    return np.sqrt(total(squares))


@helper
def _squared_distance(rows: np.ndarray, row: int, centers: np.ndarray, center: int) -> float:
    width, squares = rows.shape[1], zeros(rows, STEP)
    for d in range(0, width, STEP):
        difference = load(rows, row * width + d, STEP) - load(centers, center * width + d, STEP)
        squares += difference * difference
    return total(squares)


@helper
def insert(distances: np.ndarray, indices: np.ndarray, distance: float, index: int) -> None:
    """Keep the smallest distances in rising order; of equal ones, the first to come."""
    place = len(distances) - 1
    if distance < distances[place]:
        while place > 0 and distance < distances[place - 1]:
            distances[place], indices[place] = distances[place - 1], indices[place - 1]
            place -= 1
        distances[place], indices[place] = distance, index
