"""The Fisher vector (Perronnin, Sánchez and Mensink, 2010)."""

from typing import Any, Self

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device
from gpuenc.codebooks.mixture import GaussianMixture, Mixture
from gpuenc.descriptors import Descriptors
from gpuenc.encoders import foreign
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.normalize import power_up_to_scale, reciprocal, reciprocal_root, scaled, unit_blocks
from gpuenc.parameters import check_choice, check_flags, check_number

LAYOUTS = ("vlfeat", "scikit-image")


def fisher_vector(
    sets: Descriptors,
    mixture: Mixture,
    regions: Regions,
    improved: bool,
    power: float,
    weight_block: bool,
    support: Tensor | None = None,
    layout: str = "vlfeat",
) -> Tensor:
    """For each region: u_k = Σ q z / (N √π_k), v_k = Σ q (z² − 1) / (N √(2 π_k)), and any weight block."""
    cells = regions.segments(sets)
    moments = kernels.mixture_moments(sets.values, cells, *mixture, support)
    per_row = reciprocal(regions.merge(cells.lengths.to(sets.values.dtype)))[..., None]
    per_weight = reciprocal_root(torch.cat([mixture.weights, 2 * mixture.weights]))
    K, scikit_image = len(mixture.weights), layout == "scikit-image"
    if scikit_image:
        per_weight = torch.cat([per_weight[:K], -per_weight[K:]])

    deviations, factors = moments.deviations.flatten(1, 2), per_row * per_weight
    if improved and not (weight_block or scikit_image):
        return regions.unit_vectors(deviations, factors, power, per_block=False)
    blocks = scaled(regions.merge(deviations), factors[..., None]).flatten(2)
    if weight_block or scikit_image:
        surplus = (regions.merge(moments.mass) * per_row - mixture.weights) * (per_row > 0) * per_weight[:K]
        blocks = torch.cat([surplus, blocks] if scikit_image else [blocks, surplus], dim=2)
    return unit_blocks(power_up_to_scale(blocks, power)) if improved else blocks.flatten(1)


def check_normalization(improved: bool, power: float, weight_block: bool, layout: str = "vlfeat") -> None:
    check_flags(improved=improved, weight_block=weight_block)
    check_number("power", power)
    check_choice("layout", layout, LAYOUTS)


class FisherVector(Encoder):
    """Encode each set by how it would move the means and variances of a Gaussian mixture.

    Args:
        n_components: K. A region has 2 K D values, in VLFeat's layout.
        pyramid: (rows, columns) grids of regions, such as [(1, 1), (2, 2), (3, 1)]. It needs positions.
        improved: apply the signed `power`, scale each region to unit length, and then the whole vector.
        weight_block: append K values to each region, for the mixture's weights.
        layout: "vlfeat", or "scikit-image", which always has the weight block, puts it first and negates v.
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
        layout: str = "vlfeat",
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
        self.layout = layout
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.engine = engine
        self.random_state = random_state
        self.device = device

    @classmethod
    def from_mixture(cls, mixture: Any, **parameters: Any) -> Self:
        """An encoder that is ready to use, on a copy of a mixture that was fitted elsewhere.

        `mixture` is a `GaussianMixture` of scikit-learn ("diag" or "spherical") or gpuenc, or a tuple of (K,)
        weights, (K, D) means and (K, D) variances. As always, `fit` and `clone` start afresh.
        """
        weights, means, variances = foreign.mixture_arrays(mixture)
        encoder = cls(**{"n_components": len(weights), **parameters})
        encoder.check_parameters()
        if encoder.n_components != len(weights):
            raise ValueError(f"n_components={encoder.n_components}, but the mixture has {len(weights)}")
        encoder.mixture_ = model = encoder._mixture(None)
        model.weights_, model.means_, model.covariances_ = weights, means, variances
        encoder.n_features_in_ = model.n_features_in_ = means.shape[1]
        return encoder

    @classmethod
    def from_vlfeat(cls, means: Any, covariances: Any, priors: Any, **parameters: Any) -> Self:
        """`from_mixture` for what MATLAB's `vl_gmm` returns: D × K means and variances, and K priors."""
        return cls.from_mixture(foreign.from_columns(means, covariances, priors), **parameters)

    def check_parameters(self) -> None:
        super().check_parameters()
        check_normalization(self.improved, self.power, self.weight_block, self.layout)
        self._mixture(None).check_parameters()

    @property
    def region_dimension(self) -> int:
        weight_block = bool(self.weight_block) or self.layout == "scikit-image"
        return len(self.mixture_.weights_) * (2 * self.n_features_in_ + weight_block)

    def encode(self, sets: Descriptors) -> Tensor:
        return self.encode_by(sets, self.mixture_.mixture_for(sets.values))

    def encode_by(self, sets: Descriptors, mixture: Mixture) -> Tensor:
        """`encode` with another mixture in place of the fitted one."""
        settings = (
            self.improved,
            self.power,
            self.weight_block,
            self._support(sets.values, mixture),
            self.layout,
        )
        return fisher_vector(sets, mixture, self.regions, *settings)

    def _support(self, x: Tensor, mixture: Mixture) -> Tensor | None:
        """(N, k) components that may take each row, or None for all."""
        return None

    def _fit_codebook(self, rows: Tensor, seed: int) -> None:
        self.mixture_ = self._mixture(seed).fit_within_budget(rows)

    def _mixture(self, seed: int | None) -> GaussianMixture:
        settings = {name: getattr(self, name) for name in ("max_iter", "tol", "engine", "device")}
        return GaussianMixture(self.n_components, random_state=seed, **settings)
