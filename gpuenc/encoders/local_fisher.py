"""Fisher vectors in which each descriptor is shared among a few components only."""

from typing import Any

from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, send, to_numpy
from gpuenc.codebooks.assignment import check_enough_rows
from gpuenc.codebooks.kmeans import KMeans
from gpuenc.codebooks.mixture import Mixture, describe_cells
from gpuenc.encoders.fisher import FisherVector
from gpuenc.encoders.regions import Pyramid
from gpuenc.parameters import check_count


class SparseFisherVector(FisherVector):
    """A Fisher vector that keeps each descriptor's largest posteriors, and renormalises them (Lu et al.).

    Args:
        neighbors: k, how many components share a descriptor. With 1 this is VLFeat's "fast" Fisher vector.

    The other parameters, and the attribute, are those of `FisherVector`.
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        neighbors: int = 5,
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
        super().__init__(
            n_components,
            pyramid=pyramid,
            improved=improved,
            power=power,
            weight_block=weight_block,
            layout=layout,
            n_samples=n_samples,
            max_iter=max_iter,
            tol=tol,
            engine=engine,
            random_state=random_state,
            device=device,
        )
        self.neighbors = neighbors

    def check_parameters(self) -> None:
        super().check_parameters()
        check_count("neighbors", self.neighbors, "n_components", self.n_components)

    def _support(self, x: Tensor, mixture: Mixture) -> Tensor:
        # `set_params` may have changed n_components since the fit.
        check_count("neighbors", self.neighbors, "the fitted n_components", len(mixture.means))
        return self._choose(x, mixture, int(self.neighbors))

    def _choose(self, x: Tensor, mixture: Mixture, k: int) -> Tensor:
        return kernels.likeliest(x, *mixture, k)


class LocalGaussians(SparseFisherVector):
    """A Fisher vector over k-means cells with one diagonal Gaussian each, and no EM (after Nakayama).

    A descriptor is shared among the `neighbors` cells with the nearest centres. `max_iter`, `tol` and
    `engine` are those of `KMeans`, and the other parameters those of `FisherVector`.

    Attributes:
        mixture_: a `GaussianMixture` of the cells' shares of the rows, their centres and their variances.
    """

    def _choose(self, x: Tensor, mixture: Mixture, k: int) -> Tensor:
        return kernels.nearest(x, mixture.means, k)

    def _fit_codebook(self, rows: Tensor, seed: int) -> None:
        check_enough_rows(len(rows), "n_components", self.n_components)
        settings = {name: getattr(self, name) for name in ("max_iter", "tol", "engine", "device")}
        centers = KMeans(self.n_components, random_state=seed, **settings).fit(rows).cluster_centers_
        self.mixture_ = model = self._mixture(seed)
        cells = describe_cells(rows, send(centers, rows.device), model.floor_for(rows))
        model.weights_, model.covariances_ = map(to_numpy, cells)
        model.means_, model.n_features_in_ = centers, rows.shape[1]
