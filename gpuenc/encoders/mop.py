"""Multi-scale orderless pooling (Gong et al., 2014)."""

import math
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, send
from gpuenc.codebooks.pca import PCA
from gpuenc.descriptors import Descriptors, as_descriptors
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.regions import Regions
from gpuenc.encoders.scales import ScaleEncoder, at_scale, distinct_scales
from gpuenc.encoders.vlad import VLAD
from gpuenc.normalize import unit_rows
from gpuenc.parameters import check_flags, check_integer
from gpuenc.sampling import draw_seed, sample_rows


class MOP(ScaleEncoder):
    """Encode each scale with a PCA and a codebook of its own, and join the levels from the largest scale.

    Each level is scaled to length 1 / √levels, before any reduction.

    Args:
        encoder: for each level; `VLAD(100, power=0.5, per_block=False)` by default.
        whole_image: the largest scale is the whole image, whose activation is taken as it is.
        pca: reduce a level's descriptors to at most this width; None keeps them.
        reduce: reduce a level's vector to at most this length, by a PCA; None keeps it.
        n_samples, random_state, device: replace those of `encoder`.

    Attributes:
        scales_: the levels' scales, from the largest.
        pcas_, encoders_, reductions_: the fitted parts of each level, or None where it has no such part.
    """

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        whole_image: bool = True,
        pca: int | None = 500,
        reduce: int | None = None,
        n_samples: int = 256_000,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.encoder = encoder
        self.whole_image = whole_image
        self.pca = pca
        self.reduce = reduce
        self.n_samples = n_samples
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        super().check_parameters()
        check_flags(whole_image=self.whole_image)
        for name in ("pca", "reduce"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))

    def _default_encoder(self) -> Encoder:
        return VLAD(100, power=0.5, per_block=False)

    @property
    def dimension(self) -> int:
        check_is_fitted(self)
        return sum(
            reduction.n_components_ if reduction else encoder.dimension if encoder else self.n_features_in_
            for encoder, reduction in zip(self.encoders_, self.reductions_, strict=True)
        )

    @property
    def footprint(self) -> int:
        return (
            max((encoder.footprint for encoder in self.encoders_ if encoder), default=0) + 2 * self.dimension
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        self.check_parameters()
        sets = as_descriptors(X)
        scales, rng = distinct_scales(sets), np.random.default_rng(draw_seed(self.random_state))
        if len(scales) <= self.whole_image:
            raise ValueError(
                f"MOP needs windows{' beside the whole image' * self.whole_image}, "
                f"but these descriptors have only the scales {scales}"
            )
        levels: list[tuple[Any, Any, Any]] = [(None, None, None)] if self.whole_image else []
        levels += [self._fit_level(at_scale(sets, scale), rng) for scale in scales[len(levels) :]]
        self.pcas_, self.encoders_, self.reductions_ = map(list, zip(*levels, strict=True))
        self.scales_, self.n_features_in_ = np.array(scales), sets.values.shape[1]
        return self

    def _fit_level(
        self, sets: Descriptors, rng: np.random.Generator
    ) -> tuple[PCA | None, Encoder, PCA | None]:
        pca = reduction = None
        if self.pca is not None:
            pca = self._fit_pca(sample_rows(sets.values.detach(), self.n_samples, rng), self.pca)
            sets = pca.transform(sets)
        encoder = self._fit_inner(sets, int(rng.integers(2**31)))
        if self.reduce is not None:
            vectors = encoder.transform(sets[sets.lengths > 0]).detach()
            reduction = self._fit_pca(unit_rows(vectors), self.reduce)
        return pca, encoder, reduction

    def _fit_pca(self, rows: Tensor, limit: int) -> PCA:
        """A few rows span fewer directions than were asked for."""
        return PCA(max(1, min(limit, len(rows) - 1, rows.shape[1])), device=self.device).fit(rows)

    def encode(self, sets: Descriptors) -> Tensor:
        if unknown := sorted(set(distinct_scales(sets)) - set(self.scales_.tolist())):
            raise ValueError(
                f"the descriptors have the scales {unknown}, but the fit saw only {self.scales_}"
            )
        levels = zip(self.scales_.tolist(), self.pcas_, self.encoders_, self.reductions_, strict=True)
        vectors = [_encode_level(at_scale(sets, scale), *parts) for scale, *parts in levels]
        return torch.cat(vectors, dim=1) / math.sqrt(len(vectors))


def _encode_level(
    sets: Descriptors, pca: PCA | None, encoder: Encoder | None, reduction: PCA | None
) -> Tensor:
    if encoder is None:
        origin = sets.values.new_zeros(1, sets.values.shape[1])
        return unit_rows(kernels.sum_residuals(sets.values, Regions.of(None).segments(sets), origin))
    vectors = unit_rows(encoder.encode(sets if pca is None else sets.with_values(pca.project(sets.values))))
    if reduction is None:
        return vectors
    return reduction.project(vectors) * send(sets.lengths > 0, sets.device)[:, None]  # empty sets stay zeros
