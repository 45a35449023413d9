"""Vectors as directions, read a block at a time."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuenc import kernels
from gpuenc.arrays import as_float, share, to_numpy
from gpuenc.io.vectors import read_vectors

BLOCK_VALUES = 2**22
CACHED_VALUES = 2**19  # a block that is still in the cache after it has been copied
BLOCK_WORK = 2**31  # multiplications between reports of progress, where blocks need no copy
FEWEST_ROWS, AMPLE_ROWS = 4, 128  # in a block, for one query and for many: so many share each reading of them
MOST_ROWS = 2**20
THREAD_QUERIES = 64  # with fewer each, threads split the rows instead, and fill lists of their own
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
            self._check(part, squares)
            yield part, np.divide(rows, np.where(squares > 0, np.sqrt(squares), 1)[:, None], order="C")

    def best(
        self, queries: np.ndarray, top: int, among: np.ndarray | None, advance: Callable[[int], None]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (queries, top) largest cosines to unit queries, and their places, among all rows or some.

        Equal scores are in the rows' order. `advance` is told how many pairs each block compared.
        """
        Q = len(queries)
        lists = -(-torch.get_num_threads() // max(1, Q // THREAD_QUERIES))
        lists = max(1, min(lists, (self.count if among is None else len(among)) // (16 * top)))
        scores, kept = np.full((lists, Q, top), -np.inf, np.float32), np.zeros((lists, Q, top), np.int64)
        size = max(CACHED_VALUES // self.width, FEWEST_ROWS, min(Q, AMPLE_ROWS))
        if among is None and _is_ready(self._rows):
            size = max(size, min(MOST_ROWS, BLOCK_WORK // (self.width * max(Q, 16))))
        for places, rows in self._singles(among, size * self.width):
            arrays = as_float(rows), share(places), as_float(queries), share(scores), share(kept)
            self._check(places, to_numpy(kernels.match_rows(*arrays)))
            advance(Q * len(places))
        scores, kept = np.hstack(list(scores)), np.hstack(list(kept))
        order = np.lexsort((kept, -scores))[:, :top]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(kept, order, 1)

    def _singles(self, places: np.ndarray | None, values: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part, rows in self._read(places, values):
            with np.errstate(over="ignore"):
                rows = np.asarray(rows, np.float32)
            yield part, rows

    def _check(self, places: np.ndarray, squares: np.ndarray) -> None:
        if len(bad := places[~np.isfinite(squares)]):
            raise ValueError(f"{self._noun} {self.ids[bad[0]]!r} holds NaN, infinity or a huge value")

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


def _is_ready(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) and rows.dtype == np.float32 and rows.flags.c_contiguous
