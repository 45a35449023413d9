"""Scoring each method on each split, with whatever is already stored or was just computed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics import recall_score

import gpuenc as ge
from benchmarks.reproduce.condense import coordinates, normalized_gram
from benchmarks.reproduce.corpus import Corpus
from benchmarks.reproduce.encode import Described
from benchmarks.reproduce.plan import Method, Protocol, Table
from benchmarks.reproduce.store import Record, Store, key_of


@dataclass(frozen=True)
class Cell:
    table: Table
    method: Method
    protocol: Protocol

    def __str__(self) -> str:
        return f"{self.table.name}: {self.method.title}: {self.protocol.title}"

    @property
    def codebook_per_class(self) -> int:
        return self.table.codebook_per_class(self.protocol.data)

    @property
    def needs_own_axes(self) -> bool:
        """Whether the classifier would notice a rotation of the vectors."""
        return isinstance(self.method.classifier, ge.KernelSVC)


class Latest:
    """Remembers one value, and lets go of it before computing the next, since each can take gigabytes."""

    key = value = None

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key != self.key:
            self.key = self.value = None
            self.value, self.key = compute(), key
        return self.value


class Bench:
    def __init__(self, data: Path, store: Store) -> None:
        self.data, self.store = data, store
        self._corpus = cache(lambda name: Corpus(data / name))
        self._described, self._encoded, self._vectors, self._reduced = Latest(), Latest(), Latest(), Latest()

    def has_data(self, cell: Cell) -> bool:
        return (self.data / cell.protocol.data).exists()

    def stored(self, cell: Cell, split: int) -> Record | None:
        return self.store.get(self._score_key(cell, split)) if self.has_data(cell) else None

    def measure(self, cell: Cell, split: int) -> Record:
        """The accuracy, and the CPU seconds to encode an image, to train, and to classify an image."""
        corpus = self._corpus(cell.protocol.data)
        train, test = corpus.split(cell.protocol.train_per_class, split)
        encoded = self._vectors.get(self.vectors_key(cell), lambda: self._stored_vectors(cell))
        X, y = encoded["vectors"], corpus.labels
        if cell.method.reduce:
            pca = ge.PCA(min(cell.method.reduce, len(train) - 1, X.shape[1]), device="cpu")
            key = key_of(self.vectors_key(cell), train, pca)
            X = self._reduced.get(key, lambda: pca.fit(X[train]).transform(X))
        classifier, known, unknown = clone(cell.method.classifier).set_params(device="cpu"), X[train], X[test]
        started = process_time()
        classifier.fit(known, y[train])
        train_seconds = process_time() - started
        classifier.predict(unknown[:1])  # loads any kernel
        started = process_time()
        predicted = classifier.predict(unknown)
        score = {
            "test_seconds": (process_time() - started) / len(test),
            "train_seconds": train_seconds,
            "encode_seconds": encoded["seconds"] / len(X),
            "accuracy": recall_score(y[test], predicted, labels=np.unique(y[test]), average="macro"),
        }
        return self.store.put(self._score_key(cell, split), score)

    def vectors_key(self, cell: Cell) -> str:
        return self._key(cell, cell.method.encoding, cell.method.normalization, cell.needs_own_axes)

    def _score_key(self, cell: Cell, split: int) -> str:
        classifier = cell.method.reduce, cell.method.classifier
        return key_of(self.vectors_key(cell), classifier, cell.protocol.train_per_class, split)

    def _key(self, cell: Cell, *settings: Any) -> str:
        return key_of(self._corpus(cell.protocol.data).digest, cell.codebook_per_class, settings)

    def _stored_vectors(self, cell: Cell) -> Record:
        if cell.method.encoding is None:
            return {"vectors": np.array(self._corpus(cell.protocol.data).data.items), "seconds": 0.0}
        key = self.vectors_key(cell)
        return self.store.get(key) or self.store.put(key, self._new_vectors(cell))

    def _new_vectors(self, cell: Cell) -> Record:
        corpus, encoding = self._corpus(cell.protocol.data), cell.method.encoding
        train, others = corpus.split(cell.codebook_per_class, 0)

        def encode() -> tuple[np.ndarray, float]:
            key = self._key(cell, encoding.source)
            described = self._described.get(
                key, lambda: Described(encoding.source, corpus.data.items, train, others)
            )
            return described.encode(encoding)

        vectors, seconds = self._encoded.get(self._key(cell, encoding), encode)
        if cell.needs_own_axes:
            return {"vectors": vectors, "seconds": seconds}
        if cell.method.normalization is None:
            return {"vectors": coordinates(vectors @ vectors.T), "seconds": seconds}
        gram, more = normalized_gram(
            vectors, encoding.encoder.regions.count, cell.method.normalization, train
        )
        return {"vectors": coordinates(gram), "seconds": seconds + more}
