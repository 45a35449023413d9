"""The arguments and results that all bodies of a primitive share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import even_offsets

MIN_POSTERIOR = 1e-6  # smaller posteriors count as zero, as in VLFeat
LARGE_AXES = 2**20  # values in a projection's axes that outgrow the cache, as in a PCA of whole vectors


class Segments(NamedTuple):
    """Groups of rows: segment s holds rows `order[offsets[s]:offsets[s + 1]]`, and every row is in one.

    Both are int64 tensors on the rows' device. Without an `order`, the rows are already in place.
    """

    offsets: Tensor
    order: Tensor | None = None

    @classmethod
    def whole(cls, rows: Tensor) -> Segments:
        return cls(even_offsets(1, rows.shape[0], rows.device))

    @classmethod
    def by_key(cls, keys: Tensor, count: int) -> Segments:
        """Segment s gets the rows whose key is s, for keys in [0, count)."""
        narrow = next(t for t in (torch.int16, torch.int32, torch.int64) if count <= torch.iinfo(t).max)
        keys = keys.to(narrow)  # a radix sort takes one pass for each byte
        if keys.is_cuda:
            keys, order = keys.sort(stable=True)
        else:  # NumPy's radix sort is several times faster than torch's
            order = torch.from_numpy(keys.numpy().argsort(kind="stable"))
            keys = keys.index_select(0, order)
        return cls(torch.searchsorted(keys, torch.arange(count + 1, dtype=narrow, device=keys.device)), order)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def owners(self, rows: int) -> Tensor:
        """(rows,) the segment of each place in `order`."""
        return torch.repeat_interleave(self.lengths, output_size=rows)


class Moments(NamedTuple):
    """Sums over each segment's rows, with posteriors q and z = (x − mean) / σ."""

    mass: Tensor  # (S, K): Σ q
    deviations: Tensor  # (S, 2, K, D): Σ q z, then Σ q (z² − 1)
    log_likelihood: Tensor  # (S,), in float64


class Clusters(NamedTuple):
    """Each row's nearest centre, and the sums over the rows of each segment that have the same."""

    residuals: Tensor  # (S, K, D): Σ (x − centre)
    counts: Tensor  # (S, K), in int64
    words: Tensor  # (N,), in int64


class Histogram(NamedTuple):
    """The shape of a descriptor: `side` × `side` cells of so many `orientations`."""

    side: int
    orientations: int
    lanes: int  # the orientations, padded to a power of two

    @property
    def width(self) -> int:
        return self.side**2 * self.orientations


SIFT, HOG = Histogram(4, 8, 8), Histogram(2, 9, 16)


class Cells(NamedTuple):
    """The cells that one grid of frames pools. The first is centred on pixel (`start`, `start`)."""

    size: int
    start: int
    pitch: int  # the spacing of the cell centres that the frames need
    span: int  # a frame's contrast is its raw sum over span²
    weights: np.ndarray  # of a frame's cells along one axis


class SiftScale(NamedTuple):
    """One grid of frames of 4 `bin_size` pixels, whose first SIFT cell lies on pixel (`start`, `start`)."""

    step: int
    bin_size: int
    start: int = 0
    blur: float = 0.0

    def cells(self, hog: bool) -> Cells:
        """HOG covers SIFT's frame with cells of twice the size, which need an even `bin_size`."""
        b = self.bin_size
        if hog:
            return Cells(2 * b, self.start + b // 2, math.gcd(self.step, 2 * b), 4 * b, np.ones(2))
        return Cells(b, self.start, math.gcd(self.step, b), 3 * b + 1, self.cell_weights())

    def blur_taps(self) -> np.ndarray:
        """The Gaussian, cut at four standard deviations."""
        radius = math.ceil(4 * self.blur)
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (self.blur or 1)) ** 2)
        return taps / taps.sum()

    def cell_weights(self) -> np.ndarray:
        """(4,) VLFeat's flat window: the mean of its Gaussian over each cell, along one axis."""
        b = self.bin_size
        distance = np.arange(1 - b, b) + b * (np.arange(4)[:, None] - 1.5)
        return np.exp(-0.5 * (distance / (2 * b)) ** 2).mean(axis=1)


@dataclass(frozen=True)
class SiftFrames:
    """Where the descriptors of a batch lie. They run by image, then scale, then y, then x."""

    sizes: np.ndarray  # (B, 2): height and width
    scales: tuple[SiftScale, ...]

    @cached_property
    def grids(self) -> np.ndarray:
        """(B, scales, 2) rows and columns of frames."""
        grids = [(self.sizes - 1 - 3 * s.bin_size - s.start) // s.step + 1 for s in self.scales]
        return np.stack(grids, axis=1).clip(min=0)

    @cached_property
    def counts(self) -> np.ndarray:
        """(B, scales) number of frames."""
        return self.grids.prod(axis=2)

    @cached_property
    def first_rows(self) -> np.ndarray:
        """(B, scales) row of each grid's first descriptor."""
        return starts_of(self.counts.ravel()).reshape(self.counts.shape)

    @cached_property
    def first_pixels(self) -> np.ndarray:
        """(B,) place of each image in the flat array of pixels."""
        return starts_of(self.sizes.prod(axis=1))

    @property
    def total(self) -> int:
        return int(self.counts.sum())


# VLFeat's constants for SIFT.
EPSILON = 2.0**-23
MIN_SQUARED_GRADIENT = 1e-8
CLIP = 0.2
# Its arctangent is a cubic; these coefficients give angles in bins, eight to a turn.
ANGLE_CUBIC = 0.1821 * 4 / math.pi
ANGLE_LINEAR = 0.9675 * 4 / math.pi


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def work_list(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For jobs cut into so many pieces each: every piece's job, and its rank within that job."""
    jobs = np.repeat(np.arange(len(pieces)), pieces)
    return jobs, np.arange(len(jobs)) - starts_of(pieces)[jobs]
