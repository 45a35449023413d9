"""What the encoders that treat each scale apart share."""

from typing import Any

import torch
from sklearn.base import clone

from gpuenc.arrays import send
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.regions import Regions
from gpuenc.parameters import check_integer

MAX_SCALES = 64


class ScaleEncoder(Encoder):
    """An encoder that applies another one, `encoder`, to the rows of each of `Descriptors.scales`."""

    encoder: Encoder | None

    def _default_encoder(self) -> Encoder:
        raise NotImplementedError

    def check_parameters(self) -> None:
        check_integer("n_samples", self.n_samples)
        if not isinstance(self.encoder, Encoder | None):
            raise ValueError(f"encoder must be one of gpuenc's Encoder classes, not {self.encoder!r}")
        (self.encoder or self._default_encoder()).check_parameters()

    @property
    def regions(self) -> Regions:
        return (self.encoder or self._default_encoder()).regions

    def _fit_inner(self, sets: Descriptors, seed: int) -> Encoder:
        settings: dict[str, Any] = {"n_samples": self.n_samples, "random_state": seed, "device": self.device}
        return clone(self.encoder or self._default_encoder()).set_params(**settings).fit(sets)


def distinct_scales(sets: Descriptors) -> list[float]:
    """The scales that occur, from the largest."""
    if sets.scales is None:
        raise ValueError(
            "this encoder needs scales, but these descriptors have none; "
            "take them from DeepFeatures, or pass Descriptors(values, offsets, positions, scales)"
        )
    if not sets.scales.isfinite().all():
        raise ValueError("scales hold NaN or infinity")
    scales = sets.scales.float().unique().flip(0)
    if len(scales) > MAX_SCALES:
        raise ValueError(f"there may be at most {MAX_SCALES} distinct scales, not {len(scales)}; round them")
    return scales.tolist()


def at_scale(sets: Descriptors, scale: float) -> Descriptors:
    """The same images, with only their rows of this scale."""
    assert sets.scales is not None
    rows = (sets.scales.float() == scale).nonzero()[:, 0]
    return sets.take_rows(rows, torch.searchsorted(rows, send(sets.offsets, sets.device)))
