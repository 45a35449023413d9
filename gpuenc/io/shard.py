"""One shard: a vector file whose .npy also records how it was made. docs/scale.md gives the layout.

The .npy file alone says which items are done, so its rename is what finishes a shard.
"""

import hashlib
import io
import json
import mmap
import os
import re
import zlib
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from gpuenc.io.atomic import Draft, write_bytes
from gpuenc.io.manifest import Manifest
from gpuenc.io.matrix import DTYPES, HEADER_BYTES, as_stored, ids_json, seal, write_header
from gpuenc.io.stamps import STAMP

SHARD_NAME = re.compile(r"shard-([0-9]{6,})\.(npy|ids\.json)")

_ROW_FACTS = np.dtype([("checksum", "<u4"), ("source", STAMP)])
_SEAL_BYTES = len(seal([]))
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.npy"


def checksums(rows: np.ndarray) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(rows))


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}; delete it, and run the same `gpuenc encode` again")


@dataclass(frozen=True)
class Matrix:
    """The rows of a shard, as it was when it was opened."""

    path: Path
    shape: tuple[int, int]
    dtype: np.dtype
    digest: bytes

    def map(self) -> np.ndarray:
        """A memory map, which holds a file descriptor for as long as it lives."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if memory[-_DIGEST_BYTES:] != self.digest:
            raise ValueError(f"{self.path} has changed since it was opened")
        return np.ndarray(self.shape, self.dtype, memory, HEADER_BYTES)


@dataclass(frozen=True)
class Shard:
    """A finished shard.

    Attributes:
        facts: for each row, its `checksum` and the stamp of its `source`.
        skipped: the reason for each id that has no row.
    """

    matrix: Matrix
    facts: np.ndarray
    skipped: dict[str, str]
    seal: bytes

    @classmethod
    def read(cls, folder: Path, number: int, manifest: Manifest) -> Self:
        """Read and check all but the rows."""
        path = shard_path(folder, number)
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
            end = file.seek(max(0, file.seek(0, os.SEEK_END) - _LENGTH_BYTES - _DIGEST_BYTES))
            length, digest = int.from_bytes(file.read(_LENGTH_BYTES), "little"), file.read()
            if length > end - HEADER_BYTES:
                raise damaged(path, "it is cut short, or its end was overwritten")
            rows_end = file.seek(end - length)
            trailer = file.read(length)
        if hashlib.sha256(header + trailer).digest() != digest:
            raise damaged(path, "it does not match its checksum")
        text, _, facts = trailer[_SEAL_BYTES:].partition(b"\n")
        record, dtype = json.loads(text), DTYPES[manifest.dtype]
        if (record["manifest"], record["shard"]) != (manifest.checksum, number):
            raise damaged(path, "it was renamed, or comes from another run")
        rows, width = record["shape"]
        if rows_end != HEADER_BYTES + rows * width * dtype.itemsize:
            raise damaged(path, "it has the wrong length")
        matrix = Matrix(path, (rows, width), dtype, digest)
        return cls(matrix, np.frombuffer(facts, _ROW_FACTS), record["skipped"], trailer[:_SEAL_BYTES])

    @property
    def ids_path(self) -> Path:
        return _ids_path(self.matrix.path)

    def read_ids(self) -> list[str] | None:
        """The id of each row, or None if their file is missing or is not the one that was written."""
        try:
            ids = json.loads(self.ids_path.read_bytes())
            return ids if seal(ids) == self.seal else None
        except (FileNotFoundError, ValueError, RecursionError):
            return None

    def places(self, ids: list[str]) -> list[int]:
        """Where the rows lie among `ids`, which are all that the shard covers."""
        return [place for place, item in enumerate(ids) if item not in self.skipped]

    def restore_ids(self, ids: list[str]) -> None:
        write_bytes(self.ids_path, ids_json([ids[place] for place in self.places(ids)]))


class ShardWriter:
    """Streams the rows of one shard into a draft. Given an `old` shard, it fills that one's gaps."""

    def __init__(
        self, folder: Path, number: int, manifest: Manifest, ids: list[str], old: Shard | None
    ) -> None:
        self._path, self._number, self._manifest = shard_path(folder, number), number, manifest
        self._ids, self._old = ids, old
        self._old_places, self._copied = np.array(old.places(ids) if old else [], int), 0
        self._facts = np.zeros(len(ids), _ROW_FACTS)
        self._written = np.zeros(len(ids), bool)
        self._width = 0
        self._draft: Draft | None = None

    def add(self, places: np.ndarray, vectors: np.ndarray, stamps: np.ndarray) -> None:
        """Write rows for later places among the shard's ids than any so far."""
        rows = as_stored([self._ids[place] for place in places], vectors, self._manifest.dtype)
        facts = np.empty(len(rows), _ROW_FACTS)
        facts["checksum"], facts["source"] = checksums(rows), stamps
        if self._old is None:
            self._append(places, rows, facts)
            return
        for row, place in enumerate(places):
            self._copy_old_rows(before=place)
            self._append(places[row : row + 1], rows[row : row + 1], facts[row : row + 1])

    def commit(self, reasons: dict[str, str]) -> None:
        """Finish the shard, given the reason for each id without a row. An old one with no new row stays."""
        if self._old is not None and self._draft is None:
            return
        self._copy_old_rows(before=len(self._ids))
        ids = [self._ids[place] for place in np.flatnonzero(self._written)]
        known = ChainMap(reasons, self._old.skipped if self._old else {})  # a deleted item is not tried again
        skipped = {item: known[item] for item in (self._ids[p] for p in np.flatnonzero(~self._written))}
        shape = len(ids), self._width
        record = {
            "manifest": self._manifest.checksum,
            "shard": self._number,
            "shape": shape,
            "skipped": skipped,
        }
        trailer = seal(ids) + json.dumps(record).encode() + b"\n" + self._facts[self._written].tobytes()
        draft, header = self._open(), io.BytesIO()
        write_header(header, shape, self._manifest.dtype)
        draft.file.write(trailer + len(trailer).to_bytes(_LENGTH_BYTES, "little"))
        draft.file.write(hashlib.sha256(header.getvalue() + trailer).digest())
        draft.file.seek(0)
        draft.file.write(header.getvalue())
        draft.finish()
        write_bytes(_ids_path(self._path), ids_json(ids))
        draft.publish()

    def discard(self) -> None:
        if self._draft is not None:
            self._draft.discard()

    def _copy_old_rows(self, before: int) -> None:
        """They keep their checksums, so damage to them stays visible."""
        rows = slice(self._copied, int(self._old_places.searchsorted(before)))
        if self._old is not None and rows.stop > rows.start:
            self._append(self._old_places[rows], self._old.matrix.map()[rows], self._old.facts[rows])
            self._copied = rows.stop

    def _append(self, places: np.ndarray, rows: np.ndarray, facts: np.ndarray) -> None:
        self._open().file.write(rows.data)
        self._facts[places], self._written[places], self._width = facts, True, rows.shape[1]

    def _open(self) -> Draft:
        if self._draft is None:
            self._draft = Draft(self._path)
            self._draft.file.seek(HEADER_BYTES)
        return self._draft


def _ids_path(path: Path) -> Path:
    return path.with_suffix(".ids.json")
