"""Vectors in a .npy file, with their ids in a JSON list beside it, or in a folder of such pairs.

The .npy file ends with a digest of the ids. NumPy does not look past the array, and the digest ties
the two files together without a pass over gigabytes of vectors.
"""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpuenc.io.atomic import replacing
from gpuenc.io.matrix import as_stored, ids_json, seal, write_header
from gpuenc.io.sharded_rows import ShardedRows, read_shards

CACHED_BYTES = 2**28  # fresh pages for a whole large file can take a sixth of the time to encode it


def vector_files(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The paths of the array and of its ids."""
    array_path = Path(path)
    if array_path.suffix != ".npy":
        raise ValueError(f"the name of a vector file must end in .npy, and {path} does not")
    return array_path, array_path.with_suffix(".ids.json")


def write_vectors(
    path: str | os.PathLike[str], batches: Iterable[tuple[Sequence[str], np.ndarray]], dtype: str = "float32"
) -> tuple[int, int]:
    """Stream batches of (ids, vectors) to disk, and return the shape of the whole array.

    Each batch is written while the next is computed, so its memory must not be reused.
    """
    ids: list[str] = []
    width = 0
    with replacing(*vector_files(path)) as (array_file, ids_file), ThreadPoolExecutor(1) as writer:
        writing: Future[Any] = writer.submit(write_header, array_file, (0, 0), dtype)
        for batch_ids, vectors in batches:
            width = width or vectors.shape[1]
            if vectors.shape != (len(batch_ids), width):
                raise ValueError(f"expected vectors of shape {(len(batch_ids), width)}, not {vectors.shape}")
            ids += batch_ids
            writing.result()
            writing = writer.submit(_append, array_file, as_stored(batch_ids, vectors, dtype))
        writing.result()
        if not ids:
            raise ValueError(f"there are no vectors to write to {path}")
        array_file.write(seal(ids))
        write_header(array_file, (len(ids), width), dtype)
        ids_file.write(ids_json(ids))
    return len(ids), width


def _append(file: BinaryIO, rows: np.ndarray) -> None:
    """Past its first part, a file goes to disk as it grows, and its pages of cache serve again."""
    file.write(rows.data)
    if file.tell() > CACHED_BYTES and sys.platform == "linux":
        os.posix_fadvise(file.fileno(), CACHED_BYTES, 0, os.POSIX_FADV_DONTNEED)


def read_vectors(path: str | os.PathLike[str]) -> tuple[list[str], np.ndarray | ShardedRows]:
    """Open what `gpuenc encode` wrote: the ids, and one row for each, which stays on disk until it is used.

    A .npy file gives a read-only memory map. A folder of shards gives an array-like `ShardedRows`.

    Raises:
        ValueError: a file is damaged, the ids belong to another array, or the folder is unfinished.
    """
    Path(path).stat()  # a missing path is an error of its own, whatever its suffix
    if Path(path).is_dir():
        return read_shards(Path(path))
    array_path, ids_path = vector_files(path)
    try:
        vectors = np.lib.format.open_memmap(array_path, mode="r")
        ids = json.loads(ids_path.read_bytes())
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser raises many types on damaged files
        raise ValueError(f"{array_path} or {ids_path} is damaged: {error}") from error
    with array_path.open("rb") as file:
        file.seek(vectors.offset + vectors.nbytes)
        expected = seal(ids)
        if file.read(len(expected)) != expected:
            raise ValueError(
                f"the ids in {ids_path} do not belong to {array_path}: "
                "one of the two was changed, or comes from another run"
            )
    return ids, vectors
