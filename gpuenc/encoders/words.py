"""What the encoders over a k-means vocabulary share: fitting it, and assigning rows to its words."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import as_shaped, send, share
from gpuenc.codebooks.kmeans import KMeans
from gpuenc.descriptors import Descriptors
from gpuenc.encoders import foreign
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.regions import Regions
from gpuenc.parameters import check_choice, check_number

MAX_SIGMA = 1.8e19  # its square still fits float32

_ORIENTATION = "from_centers takes K × D centres, and from_vlfeat takes D × K"


class WordEncoder(Encoder):
    """An encoder whose codebook is the centres of `kmeans_`."""

    n_clusters: int
    max_iter: int
    tol: float
    engine: str
    sigma_: float | None

    @classmethod
    def from_centers(cls, centers: Any, **parameters: Any) -> Self:
        """An encoder that is ready to use, on a copy of centres that were fitted elsewhere.

        `centers` is a `KMeans` or `MiniBatchKMeans` of scikit-learn, a `faiss.Kmeans`, gpuenc's `KMeans`, or
        a (K, D) array. As always, `fit` and `clone` start afresh.
        """
        array = foreign.center_array(centers)
        encoder = cls(**{"n_clusters": len(array), **parameters})
        encoder.check_parameters()
        if encoder.n_clusters != len(array):
            raise ValueError(
                f"n_clusters={encoder.n_clusters}, but there are {len(array)} centres "
                f"of width {array.shape[1]}; {_ORIENTATION}"
            )
        encoder.kmeans_, encoder.sigma_ = encoder._kmeans(None), foreign.deviation(centers)
        encoder.kmeans_.cluster_centers_ = array
        encoder.n_features_in_ = encoder.kmeans_.n_features_in_ = array.shape[1]
        if parameters.get("assignment") == "soft":
            encoder.soft_sigma(parameters.get("sigma"))
        return encoder

    @classmethod
    def from_vlfeat(cls, centers: Any, **parameters: Any) -> Self:
        """`from_centers` for the D × K matrix that MATLAB's `vl_kmeans` returns."""
        return cls.from_centers(foreign.center_array(centers).T, **parameters)

    def soft_sigma(self, given: float | None) -> float:
        """The σ of soft assignment."""
        if (sigma := given or self.sigma_) is None:
            raise ValueError("soft assignment needs sigma: these centres came without their rows' spread")
        return sigma

    def check_parameters(self) -> None:
        super().check_parameters()
        self._kmeans(None).check_parameters()

    def _fit_codebook(self, rows: Tensor, seed: int) -> None:
        self.kmeans_ = self._kmeans(seed).fit(rows)
        self.sigma_ = math.sqrt(self.kmeans_.inertia_ / rows.numel()) or 1.0
        del self.kmeans_.labels_  # those of a sample that is gone would outweigh the centres in a file

    def _kmeans(self, seed: int | None) -> KMeans:
        settings = {name: getattr(self, name) for name in ("max_iter", "tol", "engine", "device")}
        return KMeans(self.n_clusters, random_state=seed, **settings)

    def _wrong_width(self, shape: tuple[int, ...]) -> str:
        transposed = shape[1] == len(self.kmeans_.cluster_centers_)
        return super()._wrong_width(shape) + f"; if the centres are transposed, {_ORIENTATION}" * transposed

    def _centers_for(self, sets: Descriptors) -> Tensor:
        return send(self.kmeans_.cluster_centers_, sets.device, sets.values.dtype).contiguous()


def as_words(name: str, data: Any, rows: Tensor) -> Tensor:
    """A user's (K, D) centres or atoms, for these (N, D) rows."""
    words = share(data)
    return as_shaped(name, words, (max(len(words), 1) if words.ndim else 1, rows.shape[1]), rows)


def check_assignment(
    assignment: str, choices: tuple[str, ...], sigma: float | None, *, learned: bool
) -> None:
    """`learned` says whether a σ that is not given can come from fitting."""
    check_choice("assignment", assignment, choices)
    if sigma is not None and assignment != "soft":
        raise ValueError(f"sigma={sigma!r} needs assignment='soft', not {assignment!r}")
    if sigma is not None or (assignment == "soft" and not learned):
        check_number("sigma", sigma, maximum=MAX_SIGMA)


def bins_of(sets: Descriptors, regions: Regions, words: Tensor, K: int) -> Tensor:
    """(N, k) places in a flat (B × cells, K) table, for each row's k words."""
    return torch.add(words, regions.cell_of_rows(sets).long()[:, None], alpha=K)


def count_bins(bins: Tensor, cells: int, K: int) -> Tensor:
    """(cells, K) int32 counts. Unlike `bincount`, this does not wait for a GPU."""
    return count_rows(bins.flatten(), cells * K).view(cells, K)


def count_rows(values: Tensor, K: int) -> Tensor:
    """(..., K) int32 counts of the values along the last axis, which lie in [0, K)."""
    counts = torch.zeros(*values.shape[:-1], K, dtype=torch.int32, device=values.device)
    return counts.scatter_add_(-1, values, counts.new_ones(1).expand(values.shape))


def soft_sums(
    sets: Descriptors, centers: Tensor, regions: Regions, sigma: float, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Σ q and Σ q (x − c) / σ in each cell, for q ∝ weight × exp(−|x − c|² / 2σ²): a round mixture."""
    if weights is None:
        weights = centers.new_ones(len(centers)) / len(centers)
    variances = torch.ones_like(centers) * float(sigma) ** 2
    moments = kernels.mixture_moments(sets.values, regions.segments(sets), weights, centers, variances)
    return moments.mass, moments.deviations[:, 0]
