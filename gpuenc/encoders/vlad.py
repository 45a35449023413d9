"""Vectors of locally aggregated descriptors (Jégou et al., 2010)."""

from typing import Any, Self

from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device
from gpuenc.codebooks.kmeans import KMeans
from gpuenc.descriptors import Descriptors
from gpuenc.encoders import foreign
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.encoders.words import WordEncoder, check_assignment, soft_sums
from gpuenc.normalize import reciprocal, unit_rows
from gpuenc.parameters import check_flags, check_number

ASSIGNMENTS = ("hard", "soft", "cosine")


def vlad(
    sets: Descriptors,
    centers: Tensor,
    regions: Regions,
    assignment: str,
    sigma: float | None,
    by_mass: bool,
    power: float,
    per_block: bool,
) -> Tensor:
    """For each region: v_k = Σ q (x − c_k), normalised in VLFeat's order."""
    if assignment == "soft":
        assert sigma is not None
        mass, residuals = soft_sums(sets, centers, regions, sigma)  # the last step cancels their unit, σ
    else:
        cosine = assignment == "cosine"
        centers = unit_rows(centers) if cosine else centers
        residuals, mass, _ = kernels.sum_clusters(sets.values, regions.segments(sets), centers, cosine)
    return normalized(mass, residuals, regions, by_mass, power, per_block)


def normalized(
    mass: Tensor, residuals: Tensor, regions: Regions, by_mass: bool, power: float, per_block: bool
) -> Tensor:
    """Vectors from each cell's (K,) masses and (K, D) sums of residuals, which may be overwritten."""
    factors = reciprocal(regions.merge(mass.to(residuals.dtype))) if by_mass else None
    return regions.unit_vectors(residuals, factors, power, per_block)


def check_normalization(by_mass: bool, power: float, per_block: bool) -> None:
    check_flags(by_mass=by_mass, per_block=per_block)
    check_number("power", power)


class VLAD(WordEncoder):
    """Encode each set by its summed residuals to the centres of k-means. A vector has unit length.

    Args:
        n_clusters: K. A region has K blocks of D values.
        pyramid: (rows, columns) grids of regions, each scaled to the same length. It needs positions.
        assignment: "hard" gives a row to its nearest centre. "soft" shares it among all the centres, in
            proportion to exp(−distance² / 2σ²). "cosine" is "hard" on rows and centres of unit length.
        sigma: σ of soft assignment; by default `sigma_`.
        by_mass: first divide each block by the number of rows that it sums.
        power: then take sign(v) |v|^power; 0.5 is VLFeat's square root.
        per_block: then scale each block to unit length.
        n_samples: the centres are fitted on at most this many rows, drawn at random.
        max_iter, tol, engine: as in `KMeans`.

    Attributes:
        kmeans_: the fitted `KMeans`.
        sigma_: the training rows' root-mean-square deviation from their centres, along one axis.
    """

    def __init__(
        self,
        n_clusters: int = 64,
        *,
        pyramid: Pyramid = None,
        assignment: str = "hard",
        sigma: float | None = None,
        by_mass: bool = False,
        power: float = 1.0,
        per_block: bool = True,
        n_samples: int = 256_000,
        max_iter: int = 50,
        tol: float = 1e-4,
        engine: str = "torch",
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.pyramid = pyramid
        self.assignment = assignment
        self.sigma = sigma
        self.by_mass = by_mass
        self.power = power
        self.per_block = per_block
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.engine = engine
        self.random_state = random_state
        self.device = device

    @classmethod
    def from_centers(cls, centers: Any, **parameters: Any) -> Self:
        """As for every such encoder; a spherical k-means makes "cosine" the default assignment."""
        default = "cosine" if foreign.is_spherical(centers) else "hard"
        return super().from_centers(centers, **{"assignment": default, **parameters})

    def check_parameters(self) -> None:
        super().check_parameters()
        check_assignment(self.assignment, ASSIGNMENTS, self.sigma, learned=True)
        check_normalization(self.by_mass, self.power, self.per_block)

    @property
    def region_dimension(self) -> int:
        return self.kmeans_.cluster_centers_.size

    def encode(self, sets: Descriptors) -> Tensor:
        sigma = self.soft_sigma(self.sigma) if self.assignment == "soft" else None
        settings = self.assignment, sigma, self.by_mass, self.power, self.per_block
        return vlad(sets, self._centers_for(sets), self.regions, *settings)

    def _kmeans(self, seed: int | None) -> KMeans:
        return (
            super()._kmeans(seed).set_params(metric="cosine" if self.assignment == "cosine" else "euclidean")
        )
