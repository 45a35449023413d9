"""Encoding a whole data set in several ways, on descriptors and codebooks that are computed once."""

from collections.abc import Iterator, Sequence
from itertools import chain
from time import process_time
from typing import Any

import numpy as np
from sklearn.base import clone

import gpuenc as ge
from benchmarks.reproduce.plan import Encoding, Source
from benchmarks.reproduce.store import key_of
from gpuenc.io.schema import is_fitted_attribute
from gpuenc.sampling import EvenSample

BATCH = 8  # pictures
KEPT_VALUES = 2**29  # 2 GiB of descriptors; any more are computed again for each encoding
SEED = 0


class Described:
    """The descriptors of all pictures. Whatever is fitted sees those at the places `train` alone."""

    def __init__(self, source: Source, items: Sequence[Any], train: list[int], others: list[int]) -> None:
        self.source, self.items = source, items
        self.features = clone(source.features).set_params(device="cpu").fit()
        self._train, self._others = (
            [tuple(places[start : start + BATCH]) for start in range(0, len(places), BATCH)]
            for places in (train, others)
        )
        self._kept: dict[tuple[int, ...], tuple[ge.Descriptors, float]] = {}
        self._room = KEPT_VALUES
        self._codebooks: dict[str, Any] = {}
        self._describe(train[:1])  # loading the kernels is no part of an image's time

        sample = EvenSample(source.n_samples, len(train), np.random.default_rng(SEED))
        for _, sets, _ in self._batches(self._train):
            sample.add(sets)
        rows = sample.result()
        self._pca = source.pca and ge.PCA(source.pca, device="cpu").fit(rows)
        self._sample = self._reduced(rows)

    def encode(self, encoding: Encoding) -> tuple[np.ndarray, float]:
        """The vectors of all pictures, and the CPU seconds from files to vectors, shared steps included."""
        encoder = self._fitted(encoding)
        encoder.transform(self._sample[:1])
        vectors, total = np.empty((len(self.items), encoder.dimension), np.float32), 0.0
        for places, sets, seconds in self._batches(chain(self._train, self._others)):
            started = process_time()
            batch = encoder.transform(self._reduced(sets))
            total += seconds + process_time() - started
            vectors[list(places)] = batch.numpy()
        return vectors, total

    def _fitted(self, encoding: Encoding) -> Any:
        if (key := key_of(encoding.codebook)) not in self._codebooks:
            codebook = clone(encoding.codebook).set_params(random_state=SEED, device="cpu")
            self._codebooks[key] = codebook.fit(self._sample)
        encoder, state = clone(encoding.encoder).set_params(device="cpu"), vars(self._codebooks[key])
        vars(encoder).update({name: state[name] for name in filter(is_fitted_attribute, state)})
        return encoder

    def _batches(self, batches: Any) -> Iterator[tuple[tuple[int, ...], ge.Descriptors, float]]:
        for places in batches:
            sets, seconds = self._kept.get(places) or self._describe(places)
            if places not in self._kept and sets.values.numel() <= self._room:
                self._kept[places] = sets, seconds
                self._room -= sets.values.numel()
            yield places, sets, seconds

    def _describe(self, places: Sequence[int]) -> tuple[ge.Descriptors, float]:
        started, options = process_time(), {"max_side": self.source.max_side, "grey": not self.features.color}
        pictures = [ge.read_image(self.items[place], **options) for place in places]
        return self.features.transform(pictures), process_time() - started

    def _reduced(self, sets: ge.Descriptors) -> ge.Descriptors:
        return self._pca.transform(sets) if self._pca else sets
