"""What every extractor of local features shares."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from gpuenc.arrays import Array, device_of, resolve_device
from gpuenc.chunks import batch_budget, batches
from gpuenc.descriptors import Descriptors
from gpuenc.estimator import Estimator
from gpuenc.features.items import LazyItems
from gpuenc.features.pictures import TOO_SMALL, Numbered, as_items, pack, prepare, warn_too_small
from gpuenc.features.reader import OnError, pictures_ahead


class LocalFeatures(TransformerMixin, Estimator):
    """Turns images into `Descriptors`. There is nothing to fit."""

    color: bool
    append_xy: bool
    why_empty = TOO_SMALL

    def describe(self, pixels: Tensor, sizes: np.ndarray) -> Descriptors:
        """The descriptors of packed pictures, without x and y."""
        raise NotImplementedError

    def footprint(self, height: int, width: int) -> int:
        """About how many values it takes to describe one picture; batches are sized by this."""
        raise NotImplementedError

    def fit(self, X: Any = None, y: Any = None) -> Self:
        self.check_parameters()
        return self

    def transform(self, X: Any) -> Descriptors:
        """Describe paths, PIL images, arrays, tensors or a data set, on the tensors' device or the CPU."""
        self.check_parameters()
        items = as_items(X)
        device, home = resolve_device(self.device, items), device_of(items) or torch.device("cpu")
        pictures = ((index, self.load(item, index)) for index, item in enumerate(items))
        # A result that stays where it is made needs the room anyway, and joining batches would copy it.
        loaded = not isinstance(items, LazyItems) and all(isinstance(x, Array) for x in items)
        whole = loaded and device.type == home.type
        groups = [list(pictures)] if whole else self.batches(pictures, batch_budget(device))
        parts = [self.describe_batch(batch, device).to(home) for batch in groups if batch]
        sets = Descriptors.concatenate(parts or [self.describe_batch([], home)])
        warn_too_small(items, sets.empty_items(), self.why_empty)
        return sets.with_xy() if self.append_xy else sets

    def load(self, item: Any, index: int) -> Any:
        """One item as `describe_batch` takes it."""
        return prepare(item, index, not self.color)

    def load_ahead(
        self,
        items: Sequence[Any],
        order: Iterable[int],
        on_error: OnError,
        device: torch.device,
        *,
        max_side: int | None,
        needs_positions: bool,
    ) -> Generator[Numbered, None, None]:
        """`load` in the background, for the items in `order`. Pictures always give positions."""
        return pictures_ahead(items, order, not self.color, max_side, on_error, device)

    def batches(self, pictures: Iterable[Numbered], limit: int, reserve: int = 0) -> Iterator[list[Numbered]]:
        """Batches that take at most `limit` values, with `reserve` more for each picture's later steps."""
        return batches(pictures, lambda pair: self.footprint(*pair[1].shape[:2]) + reserve, limit)

    def describe_batch(self, batch: Sequence[Numbered], device: torch.device) -> Descriptors:
        pixels, sizes = pack(batch, device, not self.color)
        return self.describe(pixels.float(), sizes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
