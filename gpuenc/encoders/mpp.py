"""Multi-scale pyramid pooling (Yoo et al., 2015)."""

from typing import Any, Self

from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import Device
from gpuenc.descriptors import Descriptors, as_descriptors
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.fisher import FisherVector
from gpuenc.encoders.scales import ScaleEncoder, at_scale, distinct_scales
from gpuenc.normalize import power_up_to_scale, unit_rows
from gpuenc.parameters import check_number
from gpuenc.sampling import draw_seed


class MPP(ScaleEncoder):
    """Average one unit vector for each scale, so that the many rows of fine scales do not drown the rest.

    Args:
        encoder: one codebook for all scales; `FisherVector(256, improved=False)` by default.
        power: the average takes sign(v) |v|^power, and is then scaled to unit length.
        n_samples, random_state, device: replace those of `encoder`.

    Attributes:
        encoder_: a fitted copy of `encoder`.
    """

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        power: float = 0.5,
        n_samples: int = 256_000,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.encoder = encoder
        self.power = power
        self.n_samples = n_samples
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        super().check_parameters()
        check_number("power", self.power)

    def _default_encoder(self) -> Encoder:
        return FisherVector(256, improved=False)

    @property
    def dimension(self) -> int:
        check_is_fitted(self)
        return self.encoder_.dimension

    @property
    def footprint(self) -> int:
        return self.encoder_.footprint + 2 * self.dimension

    def fit(self, X: Any, y: Any = None) -> Self:
        self.check_parameters()
        sets = as_descriptors(X)
        distinct_scales(sets)
        self.encoder_ = self._fit_inner(sets, draw_seed(self.random_state))
        self.n_features_in_ = sets.values.shape[1]
        return self

    def encode(self, sets: Descriptors) -> Tensor:
        total = sets.values.new_zeros(len(sets), self.dimension)
        for scale in distinct_scales(sets):
            total += unit_rows(self.encoder_.encode(at_scale(sets, scale)))
        return unit_rows(power_up_to_scale(total, self.power))  # this also cancels the average's divisor
