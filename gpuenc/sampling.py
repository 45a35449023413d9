"""Seeded random choices. They are made on the host, so a seed picks the same rows on every device."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.descriptors import Descriptors, offsets_of


def draw_seed(random_state: Any) -> int:
    """A seed from scikit-learn's `random_state`: None, a whole number or a RandomState."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def choose(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """`size` different numbers under `count`, or all of them if there are fewer, in rising order."""
    return np.sort(rng.choice(count, size, replace=False)) if size < count else np.arange(count)


def sample_rows(rows: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    return rows if len(rows) <= size else rows[send(choose(len(rows), size, rng), rows.device)]


class EvenSample:
    """`size` rows from a stream of sets: equally many of each, and more of the large where some are small.

    The rows of a set draw the keys u, 1 + u, 2 + u, ... in random order, for one random u in [0, 1).
    The sample is the rows with the smallest keys, so it does not depend on how the sets were batched.

    Attributes:
        sets: how many have been taken; none is once there are `least_sets` of them and enough rows.
    """

    def __init__(self, size: int, least_sets: int, rng: np.random.Generator) -> None:
        self.size, self.least_sets, self._rng = size, least_sets, rng
        self.sets = self.rows_seen = self._held = 0
        self._parts: list[tuple[Descriptors, np.ndarray]] = []
        self._last_key = np.inf

    @property
    def progress(self) -> float:
        return min(1, self.sets / self.least_sets, self.rows_seen / self.size)

    def add(self, batch: Descriptors) -> None:
        keys = np.full(len(batch.values), np.nan)  # no comparison keeps these
        for start, length in zip(batch.offsets.tolist(), batch.lengths.tolist(), strict=False):
            if self.progress == 1:
                break
            keys[start : start + length] = self._rng.permutation(length) + self._rng.random()
            self.sets += 1
            self.rows_seen += length
        self._parts.append(self._kept(batch, keys))
        self._held += len(self._parts[-1][1])
        if self._held > 1.5 * self.size:
            self._shrink()

    def result(self) -> Descriptors:
        if self._held > self.size:
            self._shrink()
        return Descriptors.concatenate([sets for sets, _ in self._parts])

    def _shrink(self) -> None:
        keys = np.concatenate([keys for _, keys in self._parts])
        self._last_key = np.partition(keys, self.size - 1)[self.size - 1]
        for place, part in enumerate(self._parts):  # one at a time, so that the sample is never held twice
            self._parts[place] = self._kept(*part)
        self._held = self.size

    def _kept(self, sets: Descriptors, keys: np.ndarray) -> tuple[Descriptors, np.ndarray]:
        rows = np.flatnonzero(keys <= self._last_key)
        if len(rows) == len(keys):
            return sets, keys
        lengths = np.diff(np.searchsorted(rows, sets.offsets.numpy()))
        return sets.take_rows(send(rows, sets.device), offsets_of(lengths)), keys[rows]
