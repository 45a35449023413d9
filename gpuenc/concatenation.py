"""`ConcatenatedEncoder`: several encodings of each image, joined into one vector."""

from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import Device, send
from gpuenc.errors import ItemError
from gpuenc.features.pictures import as_items
from gpuenc.features.reader import OnError
from gpuenc.normalize import unit_rows
from gpuenc.parameters import check_number
from gpuenc.pipeline import ImageEncoder, Progress
from gpuenc.sampling import draw_seed

Batches = Iterator[tuple[Sequence[int], Tensor]]


class ConcatenatedEncoder(ImageEncoder):
    """Join the vectors of several `ImageEncoder`s, such as one on SIFT and one on a CNN.

    Each part's vector is scaled to the length of its weight, and then the whole vector to unit length.
    An image that any part cannot read has no row.

    Args:
        parts: the encoders, in the order of their columns.
        weights: one positive number for each part; equal by default.
        random_state: gives each part a seed of its own; by default they keep their own `random_state`.
        device: where all the work runs, whatever the parts' own `device` says.

    Attributes:
        parts_: fitted copies of `parts`.
    """

    def __init__(
        self,
        parts: Sequence[ImageEncoder],
        weights: Sequence[float] | None = None,
        *,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.parts = parts
        self.weights = weights
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        if not isinstance(self.parts, list | tuple) or not self.parts:
            raise ValueError(f"parts must be a list of ImageEncoders, not {self.parts!r}")
        for place, part in enumerate(self.parts):
            if not isinstance(part, ImageEncoder):
                raise ValueError(f"part {place} must be an ImageEncoder, not {part!r}")
            try:
                part.check_parameters()
            except ValueError as error:
                raise ValueError(f"part {place}: {error}") from error
        self._shares(len(self.parts))

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        check_is_fitted(self)
        return sum(part.dimension for part in self.parts_)

    def fit(self, X: Any, y: Any = None, *, on_error: OnError = None, progress: Progress = None) -> Self:
        self.check_parameters()
        items, on_error = as_items(X), _once_each(on_error)
        parts = [clone(part).set_params(device=self.device) for part in self.parts]
        if self.random_state is not None:
            seeds = check_random_state(self.random_state)
            parts = [part.set_params(random_state=draw_seed(seeds)) for part in parts]

        def advance(place: int, done: int, total: int) -> None:
            if progress is not None:
                progress(place * len(items) + done * len(items) // total, len(parts) * len(items))

        self.parts_ = [
            part.fit(items, on_error=on_error, progress=partial(advance, place))
            for place, part in enumerate(parts)
        ]
        return self

    def _shares(self, count: int) -> list[float]:
        """The weights, as fractions of the largest."""
        weights: Any = [1] * count if self.weights is None else self.weights
        if np.array(weights, dtype=object).shape != (count,):
            raise ValueError(f"weights must list one number for each of the {count} parts, not {weights!r}")
        for place, weight in enumerate(weights):
            check_number(f"weights[{place}]", weight)
        return [float(weight / max(weights)) for weight in weights]

    def _encode(self, items: Sequence[Any], on_error: OnError, progress: Progress) -> Batches:
        check_is_fitted(self)
        shares, on_error = self._shares(len(self.parts_)), _once_each(on_error)
        parts = [copy(part).set_params(device=self.device) for part in self.parts_]
        for indices, blocks in _aligned([part._encode(items, on_error, None) for part in parts]):
            blocks = [share * unit_rows(block) for share, block in zip(shares, blocks, strict=True)]
            yield indices, unit_rows(torch.cat(blocks, dim=1))
            if progress is not None:
                progress(indices[-1] + 1, len(items))


def _aligned(streams: list[Batches]) -> Iterator[tuple[list[int], list[Tensor]]]:
    """The rows that all streams have, while holding one batch of each. Indices rise within a stream."""
    heads: list[Any] = [next(stream, None) for stream in streams]
    while all(heads):
        common = reduce(np.intersect1d, [np.array(indices) for indices, _ in heads])
        if len(common):
            blocks = [rows[send(np.searchsorted(indices, common), rows.device)] for indices, rows in heads]
            yield common.tolist(), blocks
        reached = min(indices[-1] for indices, _ in heads)
        heads = [
            next(stream, None) if head[0][-1] == reached else head
            for stream, head in zip(streams, heads, strict=True)
        ]
    for stream in streams:  # a part gives its warnings at its end
        deque(stream, maxlen=0)


def _once_each(on_error: OnError) -> OnError:
    """An `on_error` that reports an item once, however many parts fail on it."""
    if on_error is None:
        return None
    reported: set[int] = set()

    def report(index: int, error: ItemError) -> None:
        if index not in reported:
            reported.add(index)
            on_error(index, error)

    return report
