"""What every extractor of local features shares."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from gpuenc.arrays import Array, device_of, resolve_device
from gpuenc.chunks import batch_budget, batches
from gpuenc.descriptors import Descriptors
from gpuenc.estimator import Estimator
from gpuenc.features.pictures import as_items, pack, prepare, warn_too_small


class LocalFeatures(TransformerMixin, Estimator):
    """Turns images into `Descriptors`. There is nothing to fit."""

    color: bool
    append_xy: bool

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
        """Describe paths, PIL images, arrays or tensors. The result is on the tensors' device, or the CPU."""
        self.check_parameters()
        items = as_items(X)
        device, home = resolve_device(self.device, items), device_of(items) or torch.device("cpu")
        pictures = ((index, prepare(item, index, not self.color)) for index, item in enumerate(items))
        # A result that stays where it is made needs the room anyway, and joining batches would copy it.
        limit = sys.maxsize if device.type == home.type else batch_budget(device)
        parts = [sets.to(home) for _, sets in self.describe_batches(pictures, device, limit)]
        sets = Descriptors.concatenate(parts or [self.describe(*pack([], [], home, not self.color))])
        warn_too_small(items, sets.empty_items())
        return sets.with_xy() if self.append_xy else sets

    def describe_batches(
        self, pictures: Iterable[tuple[int, Array]], device: torch.device, limit: int, reserve: int = 0
    ) -> Iterator[tuple[Sequence[int], Descriptors]]:
        """Describe numbered pictures in batches of `limit` values, of which each reserves some for later."""
        for batch in batches(pictures, lambda pair: self.footprint(*pair[1].shape[:2]) + reserve, limit):
            indices, members = zip(*batch, strict=True)
            yield indices, self.describe(*pack(members, indices, device, not self.color))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
