"""Vectors as directions, read a block at a time."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuenc import kernels
from gpuenc.arrays import as_float, share, to_numpy
from gpuenc.io.vectors import read_vectors

BLOCK_VALUES = 2**22
CACHED_VALUES = 2**19  # a block that is still in the cache after it has been copied
BLOCK_SCORES = 2**20
FEWEST_ROWS = 4  # in a block, since so many share each reading of a query
SAMPLED_ROWS = 64


class UnitRows:
    """A matrix or stored vectors, whose rows come out in float32 with unit length. Zeros stay zeros."""

    def __init__(self, vectors: Any, noun: str = "vector") -> None:
        self.ids: Sequence[Any]
        self._rows: Any
        self._noun = noun
        self._path = Path(vectors) if isinstance(vectors, str | os.PathLike) else None
        if self._path is not None:
            self.ids, self._rows = read_vectors(self._path)
        else:
            self._rows = to_numpy(share(vectors))
            if self._rows.ndim != 2 or self._rows.shape[1] == 0:
                raise ValueError(
                    f"expected a matrix with a row for each {noun}, not shape {self._rows.shape}"
                )
            self.ids = range(len(self._rows))
        self.count, self.width = self._rows.shape

    def blocks(
        self, places: np.ndarray | None = None, values: int | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(places, rows) for all rows or for those at `places`, with about `values` values at a time."""
        for part, rows in self._singles(places, values or BLOCK_VALUES):
            with np.errstate(over="ignore"):
                squares = np.vecdot(rows, rows)
            yield part, np.divide(rows, self._lengths(part, squares)[:, None], order="C")

    def cosines(
        self, queries: np.ndarray, places: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(places, their cosines to some unit queries). Scaling the rows would cost more than a product."""
        viewed = isinstance(self._rows, np.ndarray) and self._rows.dtype == np.float32
        values = min(BLOCK_VALUES if viewed else CACHED_VALUES, BLOCK_SCORES // len(queries) * self.width)
        for part, rows in self._singles(places, max(values, FEWEST_ROWS * self.width)):
            squares, products = map(to_numpy, kernels.squares_and_products(as_float(rows), as_float(queries)))
            yield part, np.divide(products, self._lengths(part, squares), out=products)

    def _singles(self, places: np.ndarray | None, values: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part, rows in self._read(places, values):
            with np.errstate(over="ignore"):
                rows = np.asarray(rows, np.float32)
            yield part, rows

    def _lengths(self, places: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """The lengths of the rows at `places`, or 1 for zeros."""
        if len(bad := places[~np.isfinite(squares)]):
            raise ValueError(f"{self._noun} {self.ids[bad[0]]!r} holds NaN, infinity or a huge value")
        return np.where(squares > 0, np.sqrt(squares), 1)

    def spread(self, count: int) -> np.ndarray:
        """The places of at most `count` rows, evenly from the first to the last."""
        return np.linspace(0, self.count - 1, min(self.count, count)).astype(np.int64)

    def fingerprint(self) -> bytes:
        """A digest that changes with the vectors. Files are judged by their sizes, times and a few rows."""
        stamps, places = [], None
        if self._path is not None:
            files = sorted(self._path.rglob("*.npy")) if self._path.is_dir() else [self._path]
            stamps = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
            places = self.spread(SAMPLED_ROWS)
        digest = hashlib.sha256(repr((self.count, self.width, stamps)).encode())
        for _, rows in self._read(places, BLOCK_VALUES):
            digest.update(np.ascontiguousarray(rows).data)
        return digest.digest()

    def _read(self, places: np.ndarray | None, values: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        size, count = max(1, values // self.width), self.count if places is None else len(places)
        for start in range(0, count, size):
            stop = min(start + size, count)
            if places is None:
                yield np.arange(start, stop), self._rows[start:stop]
            else:
                yield places[start:stop], self._rows[places[start:stop]]
