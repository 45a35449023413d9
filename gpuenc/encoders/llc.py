"""Locality-constrained linear coding (Wang et al., 2010)."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.encoders.words import WordEncoder, bins_of, count_bins
from gpuenc.normalize import unit_blocks
from gpuenc.operators import Operator
from gpuenc.parameters import check_count, check_flags

RIDGE = 1e-4  # times the trace of each local covariance
_TOLERANCE = 1e-8  # above the solves' rounding, which could otherwise keep a borderline atom flipping


def llc(sets: Descriptors, atoms: Tensor, regions: Regions, neighbors: int, nonnegative: bool) -> Tensor:
    """Write each row as an affine combination of its nearest atoms, and max-pool the weights by region."""
    x = sets.values
    words = kernels.nearest(x, atoms, neighbors)
    free = (
        _support(x.detach(), atoms.detach(), words)
        if nonnegative
        else torch.ones_like(words, dtype=torch.bool)
    )
    codes = kernels.solve_locally(x, atoms, words, free, RIDGE)
    if nonnegative:
        codes = codes.clamp(min=0) * free
    pooled = max_pool(codes / codes.sum(dim=1, keepdim=True), words, sets, regions, len(atoms))
    return unit_blocks(pooled.flatten(1)[:, None])


def max_pool(codes: Tensor, words: Tensor, sets: Descriptors, regions: Regions, K: int) -> Tensor:
    """(B, regions, K) maxima of sparse codes, given as (N, k) values at distinct words. Zeros count."""
    bins = bins_of(sets, regions, words, K)
    uses = count_bins(bins, len(sets) * regions.cells, K)
    has_zero = uses < uses.sum(dim=1, keepdim=True) // words.shape[1]
    floors = codes.new_full(uses.shape, -torch.inf).masked_fill_(has_zero, 0)
    maxima = floors.flatten().scatter_reduce(0, bins.flatten(), codes.flatten(), "amax")
    return regions.merge(maxima.view_as(uses), "max").nan_to_num(neginf=0)  # only empty regions stay −∞


def _simplex_support(x: Tensor, atoms: Tensor, words: Tensor) -> Tensor:
    """(N, k) marks of the atoms that the minimum of wᵀAw on the simplex uses, by principal pivoting.

    That w is proportional to the v ≥ 0 that minimises ½ vᵀAv − Σ v. A guess is right when no free
    unknown is negative and no other has a positive slack. Flipping every wrong mark is quick but can
    cycle, so later rounds flip only the first, which must end (Murty's rule).
    """
    free, rows = torch.ones_like(words, dtype=torch.bool), torch.arange(len(x), device=x.device)
    for round_ in count():
        guess = free[rows]
        solutions = kernels.solve_locally(x, atoms, words, guess, RIDGE)
        wrong = torch.where(guess, -solutions, solutions) > _TOLERANCE
        if round_ >= words.shape[1]:
            wrong &= wrong.cumsum(dim=1) == 1
        free[rows] = guess ^ wrong
        unsettled = wrong.any(dim=1).nonzero()[:, 0]
        if len(unsettled) == 0:
            break
        x, words, rows = x[unsettled], words[unsettled], rows[unsettled]
    return free


_support = Operator(_simplex_support, lambda x, atoms, words: torch.empty_like(words, dtype=torch.bool))


def check_coding(neighbors: int, nonnegative: bool, atoms: int, source: str) -> None:
    check_count("neighbors", neighbors, source, atoms)
    check_flags(nonnegative=nonnegative)


class LLC(WordEncoder):
    """Encode each set by the largest weight that each atom takes in rebuilding a row from its neighbours.

    Args:
        n_clusters: K, the number of atoms and of values in a region. A whole vector has unit length.
        neighbors: the nearest atoms that share each row.
        nonnegative: allow no negative weights.
        pyramid: (rows, columns) grids of regions, such as [(1, 1), (2, 2), (4, 4)]. It needs positions.
        n_samples: the atoms are fitted on at most this many rows, drawn at random.
        max_iter, tol, engine: as in `KMeans`.

    Attributes:
        kmeans_: the fitted `KMeans`, whose centres are the atoms.
    """

    def __init__(
        self,
        n_clusters: int = 1024,
        *,
        neighbors: int = 5,
        nonnegative: bool = False,
        pyramid: Pyramid = None,
        n_samples: int = 256_000,
        max_iter: int = 50,
        tol: float = 1e-4,
        engine: str = "torch",
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.neighbors = neighbors
        self.nonnegative = nonnegative
        self.pyramid = pyramid
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.engine = engine
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        super().check_parameters()
        check_coding(self.neighbors, self.nonnegative, self.n_clusters, "n_clusters")

    @property
    def region_dimension(self) -> int:
        return len(self.kmeans_.cluster_centers_)

    def encode(self, sets: Descriptors) -> Tensor:
        atoms = self._centers_for(sets)
        check_coding(self.neighbors, self.nonnegative, len(atoms), "the fitted n_clusters")
        return llc(sets, atoms, self.regions, int(self.neighbors), self.nonnegative)
