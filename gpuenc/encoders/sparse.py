"""Max-pooled sparse codes: ScSPM (Yang et al., 2009), and its Laplacian and Hessian variants."""

from typing import Any, Self

import numpy as np
from torch import Tensor

from gpuenc.arrays import Device, resolve_device, send, share
from gpuenc.codebooks.dictionary import DictionaryLearning
from gpuenc.codebooks.lasso import Codes, widened
from gpuenc.descriptors import Descriptors, as_descriptors
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.encoders.words import bins_of
from gpuenc.normalize import unit_blocks, unit_rows
from gpuenc.sampling import choose, draw_seed


def pool_magnitudes(codes: Codes, sets: Descriptors, regions: Regions, K: int) -> Tensor:
    """The largest absolute value of each atom in each region, scaled to unit length."""
    bins = bins_of(sets, regions, codes.words, K).flatten()
    maxima = codes.values.new_zeros(len(sets) * regions.cells * K)
    maxima = maxima.scatter_reduce(0, bins, codes.values.abs().flatten(), "amax")
    return unit_blocks(regions.merge(maxima.view(-1, K), "max").flatten(1)[:, None])


class SparseCoding(Encoder):
    """Encode each set by the largest weight that each atom takes in the sparse codes of its rows.

    Rows are scaled to unit length first, so `alpha` means the same for any kind of descriptor.

    Args:
        n_components: K, the number of atoms and of values in a region. A whole vector has unit length.
        pyramid: (rows, columns) grids of regions, such as [(1, 1), (2, 2), (4, 4)]. It needs positions.
        n_samples: the atoms are fitted on at most this many rows, drawn at random.
        alpha, regularizer, smoothness, neighbors, tangent_dimensions, scale_blocks, max_iter, tol:
            as in `DictionaryLearning`.

    Attributes:
        dictionary_: the fitted `DictionaryLearning`.
    """

    def __init__(
        self,
        n_components: int = 1024,
        *,
        alpha: float = 0.15,
        regularizer: str | None = None,
        smoothness: float = 0.03,
        neighbors: int | None = None,
        tangent_dimensions: int = 2,
        scale_blocks: bool = True,
        pyramid: Pyramid = None,
        n_samples: int = 200_000,
        max_iter: int = 20,
        tol: float = 1e-3,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.regularizer = regularizer
        self.smoothness = smoothness
        self.neighbors = neighbors
        self.tangent_dimensions = tangent_dimensions
        self.scale_blocks = scale_blocks
        self.pyramid = pyramid
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        super().check_parameters()
        self._dictionary(None).check_parameters()

    @property
    def region_dimension(self) -> int:
        return len(self.dictionary_.components_)

    def fit(self, X: Any, y: Any = None) -> Self:
        """The sample keeps its sets, because a regularizer links rows within them."""
        self.check_parameters()
        sets = as_descriptors(X)
        self.regions.check(sets)
        rng = np.random.default_rng(draw_seed(self.random_state))
        rows = choose(len(sets.values), self.n_samples, rng)
        sample = send(sets.values.detach()[send(rows, sets.device)], resolve_device(self.device, sets))
        by_set = Descriptors(unit_rows(sample), share(rows.searchsorted(sets.offsets.numpy())))
        self.dictionary_ = self._dictionary(int(rng.integers(2**31))).fit(by_set)
        self.n_features_in_ = sets.values.shape[1]
        return self

    def codes(self, sets: Descriptors) -> Codes:
        """The code of each row, before pooling."""
        coder = self._dictionary(None)  # settings may have changed since the fit
        coder.components_ = self.dictionary_.components_
        return coder.code(sets.with_values(unit_rows(widened(sets.values, share(coder.components_)))))

    def encode(self, sets: Descriptors) -> Tensor:
        codes = self.codes(sets)
        return pool_magnitudes(codes, sets, self.regions, self.region_dimension).to(sets.values.dtype)

    def _dictionary(self, seed: int | None) -> DictionaryLearning:
        settings = {name: getattr(self, name) for name in DictionaryLearning._get_param_names()}
        return DictionaryLearning(**settings).set_params(random_state=seed)
