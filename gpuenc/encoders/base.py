"""What every encoder shares."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import large_empty, like, resolve_device, send
from gpuenc.chunks import batch_budget
from gpuenc.descriptors import Descriptors, as_descriptors
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.estimator import Estimator
from gpuenc.parameters import check_integer
from gpuenc.sampling import draw_seed, sample_rows


class Encoder(TransformerMixin, Estimator):
    """Learns a codebook from a sample of rows, and turns each set of descriptors into one vector.

    Sets are `Descriptors`, a list of (N_i, D) matrices, or a (B, N, D) array.
    """

    pyramid: Pyramid
    n_samples: int
    random_state: Any

    def _fit_codebook(self, rows: Tensor, seed: int) -> None:
        raise NotImplementedError

    def encode(self, sets: Descriptors) -> Tensor:
        """`transform` for one checked batch, on its own device."""
        raise NotImplementedError

    @property
    def region_dimension(self) -> int:
        raise NotImplementedError

    @property
    def regions(self) -> Regions:
        return Regions.of(self.pyramid)

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        check_is_fitted(self)
        return self.regions.count * self.region_dimension

    @property
    def footprint(self) -> int:
        """About how many values it takes to encode one set, apart from its rows."""
        return 2 * (self.regions.cells * self.region_dimension + self.dimension)

    def check_parameters(self) -> None:
        check_integer("n_samples", self.n_samples)
        Regions.of(self.pyramid)

    def check_width(self, sets: Descriptors) -> None:
        if sets.values.shape[1] != self.n_features_in_:
            raise ValueError(self._wrong_width(tuple(sets.values.shape)))

    def _wrong_width(self, shape: tuple[int, ...]) -> str:
        fitted = f"(N, {self.n_features_in_})"
        return f"the descriptors have shape {shape}, but the encoder was fitted on shape {fitted}"

    def _sample(self, sets: Descriptors) -> tuple[Tensor, int]:
        """The rows to fit on, and a seed for that."""
        rng = np.random.default_rng(draw_seed(self.random_state))
        rows = send(sample_rows(sets.values.detach(), self.n_samples, rng), resolve_device(self.device, sets))
        return rows, int(rng.integers(2**31))

    def fit(self, X: Any, y: Any = None) -> Self:
        self.check_parameters()
        sets = as_descriptors(X)
        self.regions.check(sets)
        rows, seed = self._sample(sets)
        self._fit_codebook(rows, seed)
        self.n_features_in_ = rows.shape[1]
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        sets = list(X) if isinstance(X, Iterator) else X  # an iterator can be read only once
        return self.fit(sets).transform(sets)

    def transform(self, X: Any) -> Any:
        """(B, dimension) vectors. An empty set gives zeros."""
        check_is_fitted(self)
        if isinstance(X, list | tuple) and not X:
            return np.zeros((0, self.dimension), np.float32)
        sets = as_descriptors(X)
        self.check_width(sets)
        self.regions.check(sets)
        device = resolve_device(self.device, sets)
        costs = sets.offsets.numpy()[:-1] * self.n_features_in_ + np.arange(len(sets)) * self.footprint
        starts = np.flatnonzero(np.diff(costs // batch_budget(device), prepend=-1)).tolist()
        if len(starts) <= 1:
            return like(self.encode(sets.to(device)), X)
        vectors = large_empty((len(sets), self.dimension), sets.values.dtype, sets.device)
        for start, stop in zip(starts, [*starts[1:], len(sets)], strict=True):
            vectors[start:stop] = self.encode(sets[start:stop].to(device))
        return like(vectors, X)
