"""Short codes of a collection's vectors, which pick the few rows that are worth reading."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.fft
from sklearn.preprocessing import normalize

from gpuenc.codebooks.faiss_engine import import_faiss
from gpuenc.io.atomic import check_output, replacing
from gpuenc.pipeline import Progress
from gpuenc.retrieval.rows import UnitRows

MAX_COORDINATES = 2**14
TRAINING_ROWS = 512  # ample for one mean and 16 centres, which all pairs of coordinates share

# The file is this tag, a digest, and faiss's own bytes. The digest covers those and the vectors' fingerprint.
_TAG = b"gpuenc-index"
_FORMAT = 1


class Codes:
    """Product quantisation of a random rotation, with 4 bits for each pair of coordinates.

    Args:
        path: the file that keeps the codes. It is written unless it was built from these very vectors.
    """

    def __init__(self, rows: UnitRows, path: str | os.PathLike[str], progress: Progress = None) -> None:
        self._faiss = import_faiss()
        generator = np.random.RandomState(0)  # a stream that NumPy never changes
        self._signs = generator.choice(np.array([-1, 1], np.float32), rows.width)
        self._length = rows.width + rows.width % 2
        self._kept = generator.permutation(self._length)[:MAX_COORDINATES]
        self._seal = hashlib.sha256(f"{_FORMAT} {self._faiss.__version__}".encode() + rows.fingerprint())
        self._index = self._read(Path(path))
        if self._index is None:
            check_output(path)
            self._index = self._build(rows, progress)
            self._write(path)

    def __len__(self) -> int:
        return self._index.ntotal

    def shortlists(self, queries: np.ndarray, size: int) -> np.ndarray:
        """(queries, size) places of the rows that seem nearest to each unit query."""
        return self._index.search(self._rotated(queries), size)[1]

    def _rotated(self, rows: np.ndarray) -> np.ndarray:
        """Random signs and a cosine transform spread a vector evenly, in O(D log D) and with no matrix."""
        spread = scipy.fft.dct(rows * self._signs, n=self._length, norm="ortho", overwrite_x=True)
        return normalize(spread.take(self._kept, axis=1), copy=False)

    def _build(self, rows: UnitRows, progress: Progress) -> Any:
        sample = np.concatenate(
            [self._rotated(block) for _, block in rows.blocks(rows.spread(TRAINING_ROWS))]
        )
        # Zero vectors get no code. A tiny collection is repeated.
        sample = np.resize(sample[sample.any(axis=1)], (TRAINING_ROWS, len(self._kept)))
        # Both metrics rank unit vectors alike, but a code's error counts in proportion to 1 in a product,
        # and to √2 × the spread about the mean in a distance. Histograms have little spread.
        crowded = np.square(sample.mean(axis=0)).sum() > 0.5
        metric = self._faiss.METRIC_L2 if crowded else self._faiss.METRIC_INNER_PRODUCT
        # One inverted list, not a flat index: it subtracts the mean, and keeps long codes' sums in 16 bits.
        index = self._faiss.index_factory(len(self._kept), f"IVF1,PQ{len(self._kept) // 2}x4fsr", metric)
        index.pq.train_type = self._faiss.ProductQuantizer.Train_shared
        index.cp.spherical = False
        index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1
        index.train(sample)
        for places, block in rows.blocks():
            # By distance, a zero vector would seem a better match than any cosine under 1/2.
            if (filled := block.any(axis=1)).any():
                index.add_with_ids(self._rotated(block[filled]), places[filled])
            if progress is not None:
                progress(int(places[-1]) + 1, rows.count)
        return index

    def _read(self, path: Path) -> Any:
        """The stored index, or None where it is missing, damaged or out of date."""
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if not _TAG.startswith(file.read(len(_TAG))):
                raise ValueError(f"{path} is not a gpuenc index; name a new file to build one")
            digest, start = file.read(self._seal.digest_size), file.tell()
            if digest != hashlib.file_digest(file, self._seal.copy).digest():
                return None
            file.seek(start)
            return self._faiss.read_index(self._faiss.PyCallbackIOReader(file.read))

    def _write(self, path: str | os.PathLike[str]) -> None:
        seal = self._seal.copy()
        with replacing(path) as (file,):

            def write(content: bytes) -> int:
                seal.update(content)
                return file.write(content)

            file.write(_TAG + bytes(seal.digest_size))
            self._faiss.write_index(self._index, self._faiss.PyCallbackIOWriter(write))
            file.seek(len(_TAG))
            file.write(seal.digest())
