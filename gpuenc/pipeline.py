"""`ImageEncoder`: from images to vectors in one estimator."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import Device, device_of, download_ahead, filled_with, resolve_device, to_numpy
from gpuenc.chunks import Halving, batch_budget, tapered, within_free_memory
from gpuenc.codebooks.pca import PCA
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.fisher import FisherVector
from gpuenc.errors import ItemError
from gpuenc.estimator import Estimator
from gpuenc.features.base import LocalFeatures
from gpuenc.features.pictures import Numbered, as_items, warn_too_small
from gpuenc.features.reader import OnError
from gpuenc.features.sift import DenseSIFT
from gpuenc.io.items import name_of
from gpuenc.parameters import check_integer
from gpuenc.sampling import EvenSample, draw_seed
from gpuenc.threads import map_ahead

type Progress = Callable[[int, int], None] | None

# `fit` spreads its sample over this many images or this share of them, and reads more only if they are small.
SAMPLED_IMAGES, SAMPLED_SHARE = 1000, 0.01


class ImageEncoder(TransformerMixin, Estimator):
    """Describe images, reduce the descriptors by PCA, and encode them, a bounded batch at a time.

    Images are paths, PIL images, arrays or tensors, of any mix of sizes, in a list or a map-style data set.
    With `StoredFeatures` they are descriptor files or matrices. `fit`, `transform` and `transform_batches`
    take two optional callbacks: `progress(done, total)`, and `on_error(index, error)`, which makes them skip
    an unreadable image instead of raising its `ItemError`.

    Args:
        features: the extractor; `DenseSIFT()` by default.
        max_side: larger pictures are scaled down to this longer side; None keeps every size.
        pca: a number of components, a `PCA`, or None for no reduction.
        encoder: `FisherVector()` by default.
        n_samples: descriptors to fit on; the encoder's own `n_samples` by default.
        random_state: seeds the sample and the encoder; the encoder's own `random_state` by default.
        device: where all the work runs, whatever the parts' own `device` says.

    Attributes:
        features_, pca_, encoder_: fitted copies of `features`, `pca` and `encoder`.
    """

    def __init__(
        self,
        features: LocalFeatures | None = None,
        *,
        max_side: int | None = 300,
        pca: int | PCA | None = None,
        encoder: Encoder | None = None,
        n_samples: int | None = None,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.features = features
        self.max_side = max_side
        self.pca = pca
        self.encoder = encoder
        self.n_samples = n_samples
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        for name, kind in (("features", LocalFeatures), ("encoder", Encoder)):
            if not isinstance(part := getattr(self, name), kind | None):
                raise ValueError(f"{name} must be one of gpuenc's {kind.__name__} classes, not {part!r}")
        for name in ("max_side", "n_samples"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        if not isinstance(self.pca, PCA | None):
            check_integer("pca", self.pca)
        for part in (self.features, self.pca, self.encoder):
            if isinstance(part, Estimator):
                part.check_parameters()

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        check_is_fitted(self)
        return self.encoder_.dimension

    def fit(self, X: Any, y: Any = None, *, on_error: OnError = None, progress: Progress = None) -> Self:
        self.check_parameters()
        items = as_items(X)
        features = clone(self.features or DenseSIFT())
        features.fit(items)
        encoder = clone(self.encoder or FisherVector())
        seed = draw_seed(encoder.random_state if self.random_state is None else self.random_state)
        encoder.set_params(
            n_samples=self.n_samples or encoder.n_samples, random_state=seed, device=self.device
        )
        sample = self._sample(features, encoder, items, np.random.default_rng(seed), on_error, progress)
        pca = None
        if self.pca is not None:
            pca = clone(self.pca) if isinstance(self.pca, PCA) else PCA(self.pca)
            pca.set_params(device=self.device).fit(sample.values)
        encoder.fit(reduced(sample, pca, features.append_xy))
        self.features_, self.pca_, self.encoder_ = features, pca, encoder
        return self

    def transform(self, X: Any, *, on_error: OnError = None, progress: Progress = None) -> Any:
        """(images, dimension) float32 vectors, without rows for the images that `on_error` skipped."""
        items = as_items(X)
        home, shape = device_of(items), (len(items), self.dimension)
        encoded = self._encode(items, on_error, progress)
        if home is None or home.type == "cpu":
            # NumPy asks for huge pages, which makes a large result much cheaper to fill.
            array = filled_with(np.empty(shape, np.float32), (batch for _, batch in download_ahead(encoded)))
            return array if home is None else torch.from_numpy(array)
        vectors, filled = torch.empty(shape, dtype=torch.float32, device=home), 0
        for _, batch in encoded:
            vectors[filled : filled + len(batch)] = batch
            filled += len(batch)
        return vectors[:filled]

    def fit_transform(
        self, X: Any, y: Any = None, *, on_error: OnError = None, progress: Progress = None
    ) -> Any:
        items = as_items(X)  # an iterator can be read only once
        skip = on_error and (lambda *_: None)  # `transform` will report the same items
        self.fit(items, on_error=skip, progress=progress)
        return self.transform(items, on_error=on_error, progress=progress)

    def transform_batches(
        self, X: Any, *, on_error: OnError = None, progress: Progress = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (indices into X, NumPy vectors) in order, for more vectors than fit in memory.

        Vectors from a GPU lie in page-locked memory, so copy those that you keep for long.
        """
        for indices, vectors in download_ahead(self._encode(as_items(X), on_error, progress)):
            yield np.array(indices), to_numpy(vectors)

    def _map_batches[T](
        self,
        features: LocalFeatures,
        encoder: Encoder,
        finish: Callable[[Descriptors], T],
        items: Sequence[Any],
        order: Sequence[int] | np.ndarray,
        on_error: OnError,
        reserve: int = 0,
    ) -> Generator[tuple[list[int], T], None, None]:
        """Describe the items in `order`, and yield each batch's indices with `finish(descriptors)`."""
        device, cores = resolve_device(self.device, items), torch.get_num_threads()
        limit = within_free_memory(batch_budget(device), device)
        work: Halving[Numbered, T] = Halving(
            lambda batch: finish(features.describe_batch(batch, device)),
            lambda pair: max(1, features.footprint(*pair[1].shape[:2]) + reserve),
            limit,
        )
        needs_positions = features.append_xy or encoder.regions.cells > 1
        loaded = features.load_ahead(
            items, order, on_error, device, max_side=self.max_side, needs_positions=needs_positions
        )
        # Given many small pictures, each core takes its own from start to end: its arrays stay in cache,
        # and it never waits for the others. Otherwise all cores share each step of one batch.
        side = int(self.max_side or 0)
        small = side and features.footprint(side, side) < limit / cores
        results: Generator[Iterable[tuple[list[Numbered], T | None]], None, None]
        if device.type == "cpu" and small and len(order) >= 8 * cores:
            shares = tapered(features.batches(loaded, limit // cores, reserve), len(order), cores)
            results = map_ahead(lambda batch: list(work(batch)), shares, cores)
        else:
            results = (work(batch) for batch in features.batches(loaded, limit, reserve))
        with closing(loaded), closing(results):
            for batch, result in chain.from_iterable(results):
                if result is not None:
                    yield [index for index, _ in batch], result
                    continue
                index = batch[0][0]
                error = ItemError(name_of(items[index], index), "it does not fit in the GPU's free memory")
                # If the GPU is at fault, skipping would go on to drop every other item too.
                if on_error is None or work.should_fit(batch[0]):
                    raise error
                on_error(index, error)

    def _sample(
        self,
        features: LocalFeatures,
        encoder: Encoder,
        items: Sequence[Any],
        rng: np.random.Generator,
        on_error: OnError,
        progress: Progress,
    ) -> Descriptors:
        """The encoder's `n_samples` descriptors, evenly from a random choice of images."""
        count, size = len(items), int(encoder.n_samples)
        planned = max(1, min(count, max(SAMPLED_IMAGES, int(SAMPLED_SHARE * count)), size))
        order, sample = rng.permutation(count), EvenSample(size, planned, rng)
        described = self._map_batches(features, encoder, lambda sets: sets, items, order, on_error)
        with closing(described):
            for _, sets in described:
                sample.add(sets)
                if progress is not None:
                    progress(int(planned * max(sample.progress, sample.sets / count)), planned)
                if sample.progress == 1:
                    break
        if sample.rows_seen == 0:
            raise ValueError(f"there is nothing to fit on: none of the {count} images gave a descriptor")
        return sample.result()

    def _encode(
        self, items: Sequence[Any], on_error: OnError, progress: Progress
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        check_is_fitted(self)
        features, encoder = self.features_, self.encoder_

        def encode(sets: Descriptors) -> tuple[Tensor, list[int]]:
            return encoder.encode(reduced(sets, self.pca_, features.append_xy)).detach(), sets.empty_items()

        too_small = []
        for indices, (vectors, empty) in self._map_batches(
            features, encoder, encode, items, range(len(items)), on_error, encoder.footprint
        ):
            too_small += [indices[place] for place in empty]
            yield indices, vectors
            if progress is not None:
                progress(indices[-1] + 1, len(items))
        warn_too_small(items, too_small, features.why_empty)


def reduced(sets: Descriptors, pca: PCA | None, append_xy: bool) -> Descriptors:
    """An extractor's descriptors as the encoder takes them."""
    if pca is not None:
        sets = sets.with_values(pca.project(sets.values))
    return sets.with_xy() if append_xy else sets
