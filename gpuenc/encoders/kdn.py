"""KDN-FV: the Fisher vector over each descriptor's k-densest neighbourhood (Ji, Hu, Yang, Tian and Wang)."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, as_shaped, send, to_numpy
from gpuenc.codebooks.directions import principal_directions
from gpuenc.codebooks.mixture import Mixture
from gpuenc.descriptors import as_descriptors
from gpuenc.encoders.fisher import FisherVector
from gpuenc.encoders.regions import Pyramid
from gpuenc.kernels.torch_bodies.subset import MAX_DEGREE
from gpuenc.operators import guard
from gpuenc.parameters import check_count, check_flags


@torch.no_grad()
def densest_neighborhoods(
    x: Tensor, mixture: Mixture, directions: Tensor, candidates: int, keep: int, keep_best: bool
) -> Tensor:
    """(N, keep) components, among each row's nearest means, whose directions lie at the widest angles."""
    m, k = int(candidates), int(keep)  # Triton takes no NumPy integers
    neighbors = kernels.nearest(x, mixture.means, m)
    best = kernels.likeliest(x, *mixture, 1)[:, 0] if keep_best else None
    return kernels.densest_subset(neighbors, angle_graph(directions, MAX_DEGREE // m), k, best)


def angle_graph(directions: Tensor, right_angle: int) -> Tensor:
    """(K, K) arccos |p_i · p_j| in whole units, so that their sums are exact in any order."""
    units = directions.double()
    units = units / torch.linalg.vector_norm(units, dim=1, keepdim=True)
    angles = (units @ units.T).abs_().clamp_(max=1).acos_().mul_(right_angle / (math.pi / 2))
    upper = angles.round_().int().triu_(1)
    return upper + upper.T


def check_neighborhood(candidates: int, keep: int, keep_best: bool, n_components: int) -> None:
    check_count("candidates", candidates, "n_components", n_components)
    check_count("keep", keep, "candidates", candidates)
    check_flags(keep_best=keep_best)


def checked_directions(directions: Any, mixture: Mixture, rows: Tensor) -> Tensor:
    """A user's (K, D) directions, with the device and type of `rows`."""
    return _check_directions(as_shaped("directions", directions, tuple(mixture.means.shape), rows))


@guard
def _check_directions(directions: Tensor) -> None:
    if not directions.any(dim=-1).all():
        raise ValueError("directions must not have a row of zeros")


class KDNFisherVector(FisherVector):
    """A Fisher vector that shares each descriptor among nearby components of diverse orientation.

    Args:
        candidates: m, the nearest means that a descriptor chooses from.
        keep: k, how many of them it keeps: those whose principal directions have the largest sum of
            pairwise angles. Its posteriors are normalised over these alone.
        keep_best: make the descriptor's likeliest component one of the k, even if it is no candidate.

    The other parameters are those of `FisherVector`.

    Attributes:
        mixture_: the fitted `GaussianMixture`.
        directions_: (K, D) unit top eigenvectors of the components' full covariances.
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        candidates: int = 20,
        keep: int = 15,
        keep_best: bool = False,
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
        self.candidates = candidates
        self.keep = keep
        self.keep_best = keep_best

    @classmethod
    def from_mixture(cls, mixture: Any, *, sets: Any = None, **parameters: Any) -> Self:
        """As for `FisherVector`, with sets of descriptors to take the components' directions from."""
        if sets is None:
            raise ValueError("a diagonal mixture has no principal directions: pass descriptors as sets=")
        encoder = super().from_mixture(mixture, **parameters)
        batch = as_descriptors(sets)
        encoder.check_width(batch)
        encoder._fit_directions(encoder._sample(batch)[0])
        return encoder

    def check_parameters(self) -> None:
        super().check_parameters()
        check_neighborhood(self.candidates, self.keep, self.keep_best, self.n_components)

    def _support(self, x: Tensor, mixture: Mixture) -> Tensor:
        # `set_params` may have changed n_components since the fit.
        check_count("candidates", self.candidates, "the fitted n_components", len(mixture.means))
        directions = send(self.directions_, x.device).contiguous()
        return densest_neighborhoods(x, mixture, directions, self.candidates, self.keep, self.keep_best)

    def _fit_codebook(self, rows: Tensor, seed: int) -> None:
        super()._fit_codebook(rows, seed)
        self._fit_directions(rows)

    def _fit_directions(self, rows: Tensor) -> None:
        self.directions_ = to_numpy(principal_directions(rows, self.mixture_.mixture_for(rows)))
