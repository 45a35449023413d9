"""Bags of visual words, and their spatial pyramids (Lazebnik, Schmid and Ponce, 2006)."""

from typing import Any

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, send
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.regions import MAX_REGIONS, Pyramid, Regions
from gpuenc.encoders.words import WordEncoder, bins_of, check_assignment, count_bins, count_rows, soft_sums
from gpuenc.normalize import reciprocal
from gpuenc.parameters import check_integer

ASSIGNMENTS = ("hard", "soft")
MAX_LEVELS = ((3 * MAX_REGIONS + 1).bit_length() - 3) // 2  # the largest L with (4^(L+1) − 1) / 3 regions


def bag_of_words(
    sets: Descriptors, centers: Tensor, regions: Regions, levels: int, sigma: float | None
) -> Tensor:
    """For each region: its count of each word, times its grid's weight, over the image's number of rows."""
    if sigma is None:
        words = kernels.nearest(sets.values, centers, 1)
        if regions.count == 1 and (length := sets.common_length()):  # a matrix of words needs no uploads
            return count_rows(words.reshape(-1, length), len(centers)).to(centers.dtype).mul_(1 / length)
        bins = bins_of(sets, regions, words, len(centers))
        counts = count_bins(bins, len(sets) * regions.cells, len(centers)).to(centers.dtype)
    else:
        counts, _ = soft_sums(sets, centers, regions, sigma)
    weights = torch.tensor(_region_weights(regions, levels), dtype=torch.float64, device="cpu")
    shares = reciprocal(sets.lengths.double())[:, None] * weights
    return (regions.merge(counts) * send(shares[..., None], sets.device, centers.dtype)).flatten(1)


def pyramid_of(levels: int, pyramid: Pyramid) -> Pyramid:
    """The grids that the two parameters ask for."""
    check_integer("levels", levels, minimum=0)
    if levels > MAX_LEVELS:
        raise ValueError(f"levels may be at most {MAX_LEVELS}, not {levels}")
    if levels and pyramid is not None:
        raise ValueError(f"give levels or pyramid, not both levels={levels} and pyramid={pyramid!r}")
    return [(2**level, 2**level) for level in range(levels + 1)] if levels else pyramid


def _region_weights(regions: Regions, levels: int) -> list[float]:
    """The paper's weights, or equal ones for a plain pyramid. Either way the grids' weights sum to 1."""
    if not levels:
        return [1 / len(regions.grids)] * regions.count
    return [2.0 ** (max(level, 1) - levels - 1) for level in range(levels + 1) for _ in range(4**level)]


class BagOfWords(WordEncoder):
    """Encode each set as histograms of visual words. A vector sums to 1.

    Args:
        n_clusters: K, the number of words and of values in a region.
        levels: L of spatial pyramid matching: grids of 1 × 1 to 2^L × 2^L cells, weighted so that the
            intersection of two vectors is their pyramid match kernel. It needs positions.
        pyramid: in place of `levels`, any (rows, columns) grids, all with the same weight.
        assignment: "hard" counts a row for its nearest word. "soft" shares it among all the words, in
            proportion to exp(−distance² / 2σ²).
        sigma: σ of soft assignment; by default `sigma_`.
        n_samples: the words are fitted on at most this many rows, drawn at random.
        max_iter, tol, engine: as in `KMeans`.

    Attributes:
        kmeans_: the fitted `KMeans`.
        sigma_: the training rows' root-mean-square deviation from their words, along one axis.
    """

    def __init__(
        self,
        n_clusters: int = 256,
        *,
        levels: int = 0,
        pyramid: Pyramid = None,
        assignment: str = "hard",
        sigma: float | None = None,
        n_samples: int = 256_000,
        max_iter: int = 50,
        tol: float = 1e-4,
        engine: str = "torch",
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.levels = levels
        self.pyramid = pyramid
        self.assignment = assignment
        self.sigma = sigma
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.engine = engine
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        super().check_parameters()
        pyramid_of(self.levels, self.pyramid)
        check_assignment(self.assignment, ASSIGNMENTS, self.sigma, learned=True)

    @property
    def regions(self) -> Regions:
        return Regions.of(pyramid_of(self.levels, self.pyramid))

    @property
    def region_dimension(self) -> int:
        return len(self.kmeans_.cluster_centers_)

    @property
    def footprint(self) -> int:
        return super().footprint * (2 * self.n_features_in_ if self.assignment == "soft" else 1)

    def encode(self, sets: Descriptors) -> Tensor:
        sigma = self.soft_sigma(self.sigma) if self.assignment == "soft" else None
        return bag_of_words(sets, self._centers_for(sets), self.regions, self.levels, sigma)
