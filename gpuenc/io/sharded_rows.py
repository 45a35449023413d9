"""Reading a folder of shards as one matrix."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gpuenc.io.manifest import MANIFEST, Manifest
from gpuenc.io.shard import Matrix, checksums, damaged
from gpuenc.io.shard_folder import ShardFolder

_AGAIN = "run the same `gpuenc encode` again"


class ShardedRows:
    """The rows of many shards. Indexing by a number, a slice, an index array or a mask gives a NumPy array.

    A shard is mapped only while it is being read, so their number is not limited by open files.
    Each row is compared with its checksum the first time that it is read.
    """

    ndim = 2

    def __init__(self, matrices: list[Matrix], row_checksums: np.ndarray) -> None:
        self._matrices, self._checksums = matrices, row_checksums
        self._starts = np.cumsum([0, *(matrix.shape[0] for matrix in matrices)])
        self._checked = np.zeros(len(row_checksums), bool)
        self.shape = len(row_checksums), max(matrix.shape[1] for matrix in matrices)
        self.dtype = matrices[0].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"ShardedRows(shape={self.shape}, dtype={self.dtype}, shards={len(self._matrices)})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("shards cannot be joined into one array without a copy")
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, tuple):
            if len(key) != 2 or not (key[1] is ... or isinstance(key[1], slice | int | np.integer)):
                raise IndexError("columns can be chosen by a number or a slice only; take the rows first")
            return self[key[0]][..., slice(None) if key[1] is ... else key[1]]
        indices = self._indices(key)
        return self._take(indices.ravel()).reshape(*indices.shape, self.shape[1])

    def _indices(self, key: Any) -> np.ndarray:
        if isinstance(key, slice):
            return np.arange(*key.indices(len(self)))
        indices = np.asarray(key)
        if indices.dtype == bool and indices.shape == (len(self),):
            return np.flatnonzero(indices)
        if indices.size and indices.dtype.kind not in "iu":
            raise IndexError(f"rows are chosen by integers, a slice or a mask of length {len(self)}")
        if (outside := indices[(indices < -len(self)) | (indices >= len(self))]).size:
            raise IndexError(f"index {outside[0]} is out of bounds for {len(self)} rows")
        return np.asarray(indices.astype(np.intp) % len(self))

    def _take(self, indices: np.ndarray) -> np.ndarray:
        result = np.empty((len(indices), self.shape[1]), self.dtype)
        order = indices.argsort(kind="stable")
        shards = self._starts.searchsorted(indices[order], "right") - 1
        borders: Iterable[int] = np.flatnonzero(np.diff(shards, prepend=-1, append=-1))
        for start, stop in pairwise(borders):
            wanted, matrix = indices[order[start:stop]], self._matrices[shards[start]]
            rows = matrix.map()[_as_slice(wanted - self._starts[shards[start]])]
            result[_as_slice(order[start:stop])] = rows
            if not self._checked[wanted].all():
                if (checksums(rows) != self._checksums[wanted]).any():
                    raise damaged(matrix.path, "a row does not match its checksum")
                self._checked[wanted] = True
        return result


def read_shards(path: Path) -> tuple[list[str], ShardedRows]:
    if not (path / MANIFEST).exists():
        raise ValueError(f"{path} has no {MANIFEST}: `gpuenc encode` has written no vectors there")
    folder = ShardFolder(path, Manifest.read(path))
    finished = folder.finished()
    if len(finished) < folder.manifest.shards:
        raise ValueError(f"{path} is unfinished: {folder.missing(finished)}; {_AGAIN} to finish it")
    ids, matrices, row_checksums = [], [], []
    for shard in map(folder.shard, finished):
        if (shard_ids := shard.read_ids()) is None:
            raise ValueError(
                f"{shard.ids_path} is missing, damaged or another shard's; {_AGAIN} to restore it"
            )
        ids += shard_ids
        matrices.append(shard.matrix)
        row_checksums.append(shard.facts["checksum"].copy())
    if not ids:
        raise ValueError(f"{path} holds no vectors: none of the items could be read")
    return ids, ShardedRows(matrices, np.concatenate(row_checksums))


def _as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """A run of indices as a slice, which saves a copy."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
