"""Trainable encoders, as torch modules that start from fitted ones.

They take a (B, N, D) tensor, a (B, D, H, W) feature map, `Descriptors` or a list of (N_i, D) tensors, and
give (B, dimension) vectors: in float64 for float64 input, and otherwise in float32, under autocast too.
"""

from copy import deepcopy
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn import Buffer, Module, Parameter

from gpuenc.arrays import as_float, as_shaped, to_numpy
from gpuenc.codebooks.mixture import Mixture
from gpuenc.descriptors import Descriptors, as_descriptors
from gpuenc.encoders import fisher, vlad
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.words import MAX_SIGMA, soft_sums
from gpuenc.normalize import unit_rows
from gpuenc.parameters import check_number

__all__ = ["FisherVector", "NetVLAD"]

_MAX_LOG_VARIANCE = 69.0  # variances within 10^±30 and their reciprocals are safe in float32


class FisherVector(Module):
    """A Fisher vector whose mixture is trained. At the start it gives the vectors of `encoder`.

    Args:
        encoder: a fitted `gpuenc.FisherVector`, or one of its subclasses. Its settings are kept.

    Attributes:
        logits: (K,) the weights are their softmax. A weight that starts at zero stays there.
        means, log_variances: (K, D).
    """

    def __init__(self, encoder: fisher.FisherVector) -> None:
        super().__init__()
        self._encoder = _fitted_copy(encoder, fisher.FisherVector)
        self.dimension = encoder.dimension
        model = encoder.mixture_
        weights, means, variances = map(torch.tensor, (model.weights_, model.means_, model.covariances_))
        self.weightless = Buffer(weights == 0)  # a logit of −∞ would not survive weight decay
        self.logits = _parameter(weights.masked_fill(self.weightless, 1).log())
        self.means = _parameter(means)
        self.log_variances = _parameter(variances.log())

    @property
    def weights(self) -> Tensor:
        return as_float(self.logits).masked_fill(self.weightless, -torch.inf).softmax(dim=0)

    @property
    def variances(self) -> Tensor:
        return as_float(self.log_variances).clamp(-_MAX_LOG_VARIANCE, _MAX_LOG_VARIANCE).exp()

    def forward(self, sets: Any) -> Tensor:
        batch = _checked(sets, self._encoder)
        mixture = Mixture.checked(self.weights, self.means, self.variances, batch.values)
        return self._encoder.encode_by(batch, mixture)

    def to_encoder(self) -> fisher.FisherVector:
        """A fitted encoder with the mixture as it is now, which `gpuenc.save` can write."""
        encoder, trained = deepcopy(self._encoder), (self.weights, as_float(self.means), self.variances)
        model = encoder.mixture_
        model.weights_, model.means_, model.covariances_ = (to_numpy(part).copy() for part in trained)
        return encoder

    def extra_repr(self) -> str:
        return repr(self._encoder)


class NetVLAD(Module):
    """Soft VLAD whose assignment is trained apart from its centres (Arandjelović et al., 2016).

    Block k sums q_k (x − centers_k), where q is the softmax of biases_k − |x − anchors_k|² / 2σ². That is the
    paper's softmax of w_k · x + b_k, written so that no digits cancel far from the origin.

    Args:
        encoder: a fitted `gpuenc.VLAD`. Its regions and normalisations are kept, and with "cosine" assignment
            descriptors are scaled to unit length. A soft one gives the same vectors as this at the start.
        sigma: σ, by default the encoder's. As it shrinks, the start approaches hard assignment.

    Attributes:
        centers, anchors: (K, D) both start at the encoder's centres.
        biases: (K,) they start at zero.
    """

    def __init__(self, encoder: vlad.VLAD, sigma: float | None = None) -> None:
        super().__init__()
        self._encoder = _fitted_copy(encoder, vlad.VLAD)
        if sigma is not None:
            check_number("sigma", sigma, maximum=MAX_SIGMA)
        self.dimension, self.sigma = encoder.dimension, float(encoder.soft_sigma(sigma or encoder.sigma))
        centers = torch.tensor(encoder.kmeans_.cluster_centers_)
        if encoder.assignment == "cosine":
            centers = unit_rows(centers)
        self.centers, self.anchors = _parameter(centers), _parameter(centers)
        self.biases = _parameter(centers.new_zeros(len(centers)))

    def forward(self, sets: Any) -> Tensor:
        encoder, batch = self._encoder, _checked(sets, self._encoder)
        if encoder.assignment == "cosine":
            batch = batch.with_values(unit_rows(batch.values))
        centers, anchors, biases = (
            as_shaped(name, part, tuple(part.shape), batch.values)
            for name, part in (("centers", self.centers), ("anchors", self.anchors), ("biases", self.biases))
        )
        regions = encoder.regions
        mass, residuals = soft_sums(batch, anchors, regions, self.sigma, biases.softmax(dim=0))
        residuals = residuals + mass[..., None] * ((anchors - centers) / self.sigma)
        return vlad.normalized(mass, residuals, regions, encoder.by_mass, encoder.power, encoder.per_block)

    def extra_repr(self) -> str:
        return f"{self._encoder!r}, sigma={self.sigma:g}"


def _fitted_copy(encoder: Any, kind: type[Encoder]) -> Any:
    if not isinstance(encoder, kind):
        raise TypeError(f"expected a fitted gpuenc.{kind.__name__}, not {type(encoder).__name__}")
    check_is_fitted(encoder)
    return deepcopy(encoder)


def _parameter(start: Tensor) -> Parameter:
    return Parameter(start.to(torch.get_default_dtype(), copy=True))


def _checked(sets: Any, encoder: Encoder) -> Descriptors:
    batch = as_descriptors(_columns(sets) if isinstance(sets, Tensor) and sets.ndim == 4 else sets)
    encoder.check_width(batch)
    return encoder.regions.check(batch)


def _columns(maps: Tensor) -> Descriptors:
    """The columns of (B, D, H, W) maps, row by row, each at the centre of its cell."""
    B, D, H, W = maps.shape
    # In float64 a centre that lies on a region's border rounds as the border does.
    y, x = ((torch.arange(side, dtype=torch.float64, device=maps.device) + 0.5) / side for side in (H, W))
    positions = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).view(-1, 2).float().repeat(B, 1)
    offsets = torch.arange(B + 1, device="cpu") * (H * W)
    return Descriptors(maps.permute(0, 2, 3, 1).reshape(-1, D), offsets, positions)
