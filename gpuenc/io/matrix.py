"""The parts that a vector file and a shard have in common."""

import hashlib
import json
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2")}
HEADER_BYTES = 128  # NumPy pads the header of every matrix to this


def write_header(file: BinaryIO, shape: tuple[int, int], dtype: str) -> None:
    file.seek(0)
    header = {"descr": DTYPES[dtype].str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def as_stored(ids: Sequence[str], vectors: np.ndarray, dtype: str) -> np.ndarray:
    """Contiguous rows of `dtype`, provided that it can hold their values."""
    if dtype == "float32" or not vectors.size:
        return np.ascontiguousarray(vectors, DTYPES[dtype])
    peaks = np.maximum(vectors.max(axis=1), -vectors.min(axis=1))
    if (peak := peaks.max()) > (limit := float(np.finfo(np.float16).max)):
        raise ValueError(
            f"the vector of {ids[peaks.argmax()]} has a value of magnitude {peak:,.0f}, "
            f"and float16 ends at {limit:,.0f}; use --dtype float32"
        )
    import torch  # its conversion is vectorised and NumPy's is not, which would hold back a GPU

    return torch.from_numpy(np.require(vectors, requirements=["C", "W"])).half().numpy()


def ids_json(ids: list[str]) -> bytes:
    return json.dumps(ids, indent=0).encode()


def seal(ids: list[str]) -> bytes:
    """What follows the matrix, and ties it to its ids."""
    return b"gpuenc-ids-1" + hashlib.sha256(json.dumps(ids).encode()).digest()
