"""Find the stored vectors that are most like some pictures."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gpuenc.codebooks.faiss_engine import import_faiss
from gpuenc.io.datasets import Dataset
from gpuenc.io.manifest import Manifest, file_fingerprint
from gpuenc.io.text import counted
from gpuenc.jobs.apply import encode_batches
from gpuenc.jobs.monitor import Monitor
from gpuenc.retrieval.collection import Collection


class Match(NamedTuple):
    query: str
    rank: int
    id: str
    score: float


def check_source(vectors: str, model: str, monitor: Monitor) -> None:
    """Only a warning, since two model files that differ in their classifiers alone give the same vectors."""
    if Path(vectors).is_dir() and Manifest.read(Path(vectors)).model != file_fingerprint(model):
        monitor.warn(
            f"{vectors} was encoded with another model than {model}, so the matches may be meaningless; "
            "encode the images again, into a new folder"
        )


def search(
    model: Any,
    collection: Collection,
    queries: Dataset,
    *,
    top: int,
    index: str | None,
    shortlist: int | None,
    monitor: Monitor,
) -> list[Match]:
    """The best matches of each usable query, through the compressed `index` if one is named."""
    if index is not None:
        import_faiss()  # before the long work
    stored = counted(collection.count, "vector")
    if top > collection.count:
        monitor.warn(f"--top is {top:,}, but the collection has only {stored}")
    with TemporaryFile() as file:  # a folder of queries may outgrow memory too
        names = _encode(model, queries, collection, file, monitor) if len(queries) else []
        if not names:
            raise ValueError("none of the queries could be used")
        if index is not None:
            with monitor.stage("Preparing the index") as progress:
                collection.compress(index, progress=progress)
        vectors = np.memmap(file, np.float32, "r", shape=(len(names), collection.width))
        with monitor.stage(f"Searching {stored}") as progress:
            found = collection.search(vectors, top, shortlist=shortlist, progress=progress)
    return [
        Match(name, rank, *match)
        for name, ids, scores in zip(names, found.ids, found.scores.tolist(), strict=True)
        for rank, match in enumerate(zip(ids, scores, strict=True), start=1)
    ]


def _encode(
    model: Any, queries: Dataset, collection: Collection, file: BinaryIO, monitor: Monitor
) -> list[str]:
    """Write the vectors of the usable queries to `file`, and return their ids."""
    names = []
    with closing(encode_batches(model, queries, monitor)) as batches:
        for places, vectors in batches:
            collection.check_width(vectors.shape[1])
            for place, vector in zip(places, vectors, strict=True):
                if vector.any():
                    names.append(queries.ids[place])
                    file.write(np.ascontiguousarray(vector, np.float32).data)
                else:
                    monitor.skip(queries.ids[place], "its vector is zero, which matches nothing")
    file.flush()
    return names
