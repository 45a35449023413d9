"""The Fisher vector (Perronnin, Sánchez and Mensink, 2010)."""

from typing import Any

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device
from gpuenc.codebooks.mixture import GaussianMixture, Mixture
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.normalize import reciprocal, scaled, signed_power, unit_blocks
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.parameters import check_flags, check_number


def fisher_vector(
    sets: Descriptors,
    mixture: Mixture,
    regions: Regions,
    improved: bool,
    power: float,
    weight_block: bool,
    support: Tensor | None = None,
) -> Tensor:
    """For each region: u_k = Σ q z / (N √π_k), v_k = Σ q (z² − 1) / (N √(2 π_k)), and any weight block."""
    cells = regions.segments(sets)
    moments = kernels.mixture_moments(sets.values, cells, *mixture, support)
    per_row = reciprocal(regions.merge(cells.lengths.to(sets.values.dtype)))[..., None]
    per_weight = reciprocal(torch.stack([mixture.weights, 2 * mixture.weights]).sqrt())

    blocks = scaled(regions.merge(moments.deviations), (per_row[..., None] * per_weight)[..., None]).flatten(
        2
    )
    if weight_block:
        surplus = (regions.merge(moments.mass) * per_row - mixture.weights) * (per_row > 0)
        blocks = torch.cat([blocks, surplus * per_weight[0]], dim=2)
    return unit_blocks(signed_power(blocks, power)) if improved else blocks.flatten(1)


def check_normalization(improved: bool, power: float, weight_block: bool) -> None:
    check_flags(improved=improved, weight_block=weight_block)
    check_number("power", power)


class FisherVector(Encoder):
    """Encode each set by how it would move the means and variances of a Gaussian mixture.

    Args:
        n_components: K. A region has 2 K D values, in VLFeat's layout.
        pyramid: (rows, columns) grids of regions, such as [(1, 1), (2, 2), (3, 1)]. It needs positions.
        improved: apply the signed `power`, scale each region to unit length, and then the whole vector.
        weight_block: append K values to each region, for the mixture's weights.
        n_samples: the mixture is fitted on at most this many rows, drawn at random.
        max_iter, tol, engine: as in `GaussianMixture`.

    Attributes:
        mixture_: the fitted `GaussianMixture`.
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        pyramid: Pyramid = None,
        improved: bool = True,
        power: float = 0.5,
        weight_block: bool = False,
        n_samples: int = 256_000,
        max_iter: int = 50,
        tol: float = 1e-3,
        engine: str = "torch",
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_components = n_components
        self.pyramid = pyramid
        self.improved = improved
        self.power = power
        self.weight_block = weight_block
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.engine = engine
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        super().check_parameters()
        check_normalization(self.improved, self.power, self.weight_block)
        self._mixture(None).check_parameters()

    @property
    def region_dimension(self) -> int:
        return len(self.mixture_.weights_) * (2 * self.n_features_in_ + bool(self.weight_block))

    def encode(self, sets: Descriptors) -> Tensor:
        mixture = self.mixture_.mixture_for(sets.values)
        support = self._support(sets.values, mixture)
        return fisher_vector(
            sets, mixture, self.regions, self.improved, self.power, self.weight_block, support
        )

    def _support(self, x: Tensor, mixture: Mixture) -> Tensor | None:
        """(N, k) components that may take each row, or None for all."""
        return None

    def _fit_codebook(self, rows: Tensor, seed: int) -> None:
        self.mixture_ = self._mixture(seed).fit(rows)

    def _mixture(self, seed: int | None) -> GaussianMixture:
        settings = {name: getattr(self, name) for name in ("max_iter", "tol", "engine", "device")}
        return GaussianMixture(self.n_components, random_state=seed, **settings)
