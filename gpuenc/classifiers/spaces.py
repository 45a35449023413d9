"""Two ways to write a linear model's weights: one number a feature, or one number a sample.

Both read the samples in bounded chunks from wherever they lie, and hand back float64, which neither
TF32 nor autocast touches. An intercept is the weight of one more feature that is always 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import vecdot

from gpuenc.products import product
from gpuenc.rows import Rows

_ROW_CHUNK_VALUES = 2**19  # small enough to stay in a CPU's cache between conversion and product
_LARGE_CHUNK_VALUES = 2**25
_SMALL_WORK = 2**22  # multiplications, which take no longer than the calls of a few conjugate gradients
# The solver magnifies the Gram matrix's rounding by cost × squared norm. Up to here float32 does no harm.
_FLOAT32_LIMIT = 256


def float32_suffices(device: torch.device, stiffness: float) -> bool:
    """Whether products may be in float32, where `stiffness` is the largest cost × squared norm."""
    return device.type == "cpu" and stiffness <= _FLOAT32_LIMIT


def largest_square(rows: Rows) -> float:
    """The squared norm of the longest row. Reading the rows also checks them."""
    return float(rows.apply(lambda x: x.norm(dim=1)).max()) ** 2


class Space(ABC):
    """Weight vectors, held as the rows of (K, size) tensors."""

    size: int

    @abstractmethod
    def scores(self, vectors: Tensor) -> Tensor:
        """(K, N) inner products of the vectors with the samples."""

    @abstractmethod
    def combine(self, amounts: Tensor) -> Tensor:
        """The vectors Σ amountsᵢ xᵢ, from (K, N) amounts."""

    @abstractmethod
    def inner(self, a: Tensor, b: Tensor, b_scores: Tensor | None = None) -> Tensor:
        """(K,) inner products. The scores of `b`, where they are known, can save a matrix product."""

    @abstractmethod
    def solve_hessian(self, curvature: Tensor, vector: Tensor) -> Tensor:
        """(I + Σ curvatureᵢ xᵢxᵢᵀ)⁻¹ vector, for one vector and (N,) curvatures."""

    def solve_small_hessians(self, curvatures: Tensor, vectors: Tensor) -> Tensor | None:
        """The same for K problems in one batch, or None unless that is quicker than any iteration."""
        return None

    @abstractmethod
    def rounds_per_factorization(self, n_active: int) -> int:
        """The cost of `solve_hessian` with this many non-zero curvatures, in Hessian products."""

    @abstractmethod
    def to_model(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The (K, D) coefficients and the (K,) intercepts, in the samples' type."""


class FeatureSpace(Space):
    """The weights themselves, for more samples than features."""

    def __init__(self, rows: Rows, intercept: bool) -> None:
        self.rows, self.intercept = rows, float(intercept)
        self.size = rows.shape[1] + 1
        values = _LARGE_CHUNK_VALUES if rows.device.type == "cuda" else _ROW_CHUNK_VALUES
        self.chunk_rows = max(values // self.size, 256)
        self._only_chunk = self._extend(rows.whole()) if len(rows) <= self.chunk_rows else None

    def scores(self, vectors: Tensor) -> Tensor:
        if self._only_chunk is not None:
            return vectors @ self._only_chunk.T
        return torch.cat([vectors @ chunk.T for _, chunk in self._chunks()], dim=1)

    def combine(self, amounts: Tensor) -> Tensor:
        if self._only_chunk is not None:
            return amounts @ self._only_chunk
        total = amounts.new_zeros(len(amounts), self.size)
        for start, chunk in self._chunks():
            total.addmm_(amounts.narrow(1, start, len(chunk)), chunk)
        return total

    def inner(self, a: Tensor, b: Tensor, b_scores: Tensor | None = None) -> Tensor:
        return vecdot(a, b)

    def solve_hessian(self, curvature: Tensor, vector: Tensor) -> Tensor:
        hessian = torch.eye(self.size, dtype=vector.dtype, device=vector.device)
        for active in curvature.nonzero()[:, 0].split(self.chunk_rows):
            chunk = self._extend(self.rows.take(active.cpu())).mul_(curvature[active, None].sqrt())
            hessian.addmm_(chunk.T, chunk)
        return _solve_positive_definite(hessian, vector)

    def solve_small_hessians(self, curvatures: Tensor, vectors: Tensor) -> Tensor | None:
        work = vectors.numel() * self.size * (len(self.rows) + self.size)
        if self._only_chunk is None or work > _SMALL_WORK:
            return None
        hessians = (self._only_chunk.T.contiguous() * curvatures.unsqueeze(1)) @ self._only_chunk
        hessians.diagonal(dim1=1, dim2=2).add_(1)
        return _solve_positive_definite(hessians, vectors)

    def rounds_per_factorization(self, n_active: int) -> int:
        return (2 * n_active + self.size // 3) * self.size // (4 * len(self.rows))

    def to_model(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        vectors = vectors.to(self.rows.dtype)
        return vectors[:, :-1].contiguous(), vectors[:, -1].contiguous()

    def _chunks(self) -> Iterator[tuple[int, Tensor]]:
        for place, block in self.rows.blocks():
            for start in range(0, len(block), self.chunk_rows):
                yield place.start + start, self._extend(block[start : start + self.chunk_rows])

    def _extend(self, chunk: Tensor) -> Tensor:
        extended = chunk.new_empty(len(chunk), self.size, dtype=torch.float64)
        extended[:, :-1], extended[:, -1] = chunk, self.intercept
        return extended


class SampleSpace(Space):
    """The amounts β of w = Σ βᵢ xᵢ, for wide samples, which are then read only to start and to finish."""

    def __init__(self, rows: Rows, intercept: bool, largest_cost: float) -> None:
        self.rows, self.intercept, self.size = rows, float(intercept), len(rows)
        narrow = float32_suffices(rows.device, largest_cost * largest_square(rows))
        self.chunk_dtype = rows.dtype if narrow else torch.float64
        self.gram = torch.full(
            (self.size, self.size), self.intercept, dtype=torch.float64, device=rows.device
        )
        for chunk in self._column_chunks():
            self.gram += product(chunk, chunk.T)

    def scores(self, vectors: Tensor) -> Tensor:
        return vectors @ self.gram

    def combine(self, amounts: Tensor) -> Tensor:
        return amounts

    def inner(self, a: Tensor, b: Tensor, b_scores: Tensor | None = None) -> Tensor:
        return vecdot(a, self.scores(b) if b_scores is None else b_scores)

    def solve_hessian(self, curvature: Tensor, vector: Tensor) -> Tensor:
        active = curvature.nonzero()[:, 0]
        result = vector.index_fill(0, active, 0)  # a sample without curvature keeps its amount
        gram, softness = self.gram.index_select(0, active), 1 / curvature[active]
        system = gram.index_select(1, active)
        system.diagonal().add_(softness)
        result[active] = _solve_positive_definite(system, softness * vector[active] - gram @ result)
        return result

    def rounds_per_factorization(self, n_active: int) -> int:
        return n_active**3 // (6 * self.size**2)

    def to_model(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        amounts, dtype = vectors.to(self.chunk_dtype), self.rows.dtype
        coefficients = torch.cat(
            [product(amounts, chunk).to(dtype) for chunk in self._column_chunks()], dim=1
        )
        return coefficients, (self.intercept * vectors.sum(dim=1)).to(dtype)

    def _column_chunks(self) -> Iterator[Tensor]:
        width = max(_LARGE_CHUNK_VALUES // self.size, self.size)
        for start in range(0, self.rows.shape[1], width):
            yield self.rows.columns(slice(start, start + width), self.chunk_dtype)


def _solve_positive_definite(matrix: Tensor, vector: Tensor) -> Tensor:
    """Solve one or a batch by Cholesky, raising in place a diagonal where rounding has cost definiteness."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    for lift in (1e-14, 1e-11, 1e-8):
        if not failed.any():
            break
        matrix.diagonal(dim1=-2, dim2=-1)[failed > 0] *= 1 + lift
        factor, failed = torch.linalg.cholesky_ex(matrix)
    return torch.cholesky_solve(vector.unsqueeze(-1), factor).squeeze(-1)
