"""Diagonal Gaussian mixtures, fitted by expectation-maximisation."""

import math
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, Self

import torch
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, as_shaped, extremes, fetch_later, like, send, share, to_numpy, typed_as
from gpuenc.chunks import chunks
from gpuenc.codebooks.assignment import assign, check_enough_rows, column_variances
from gpuenc.codebooks.kmeans import KMeans
from gpuenc.estimator import Estimator
from gpuenc.kernels.layout import Moments, Segments
from gpuenc.operators import guard
from gpuenc.parameters import check_integer, check_number
from gpuenc.rows import Rows

KMEANS_STEPS = 20
STARVED = 0.5  # rows' worth of posterior under which a component is restarted


class Mixture(NamedTuple):
    weights: Tensor  # (K,)
    means: Tensor  # (K, D)
    variances: Tensor  # (K, D)

    @classmethod
    def checked(cls, weights: Any, means: Any, variances: Any, rows: Tensor) -> "Mixture":
        """A user's arrays, with the device and type of `rows`."""
        shape = (share(weights).numel(), rows.shape[1])
        if 0 in shape:
            raise ValueError(f"a mixture needs components and dimensions, but its means would be {shape}")
        given = zip(cls._fields, (weights, means, variances), (shape[:1], shape, shape), strict=True)
        weights, means, variances = (send(typed_as(*part, rows), rows.device).contiguous() for part in given)
        return cls(_check_values(weights, means, variances), means, variances)


@guard
def _check_values(weights: Tensor, means: Tensor, variances: Tensor) -> None:
    """With one wait for a GPU."""
    lightest, heaviest, _, _, narrowest, _ = ends = extremes(weights, means, variances)
    for place, end in enumerate(ends):
        if not math.isfinite(end):
            raise ValueError(f"{Mixture._fields[place // 2]} holds NaN or infinity")
    if lightest < 0 or heaviest == 0 or narrowest <= 0:
        raise ValueError(f"variances must be above 0, and weights at least 0 and not all 0, in {means.dtype}")


class GaussianMixture(DensityMixin, Estimator):
    """A mixture of Gaussians with diagonal covariances, started by k-means.

    A component that starves is restarted by splitting a heavy one. The rows may be a memory map or lazy
    rows of any size and type: each step is one exact pass.

    Args:
        tol: stop when a step changes the mean log-likelihood by less. A `ConvergenceWarning` says when
            `max_iter` steps were too few, unless `tol` is 0.
        variance_floor: no variance falls under this fraction of the data's largest variance.
        engine: the k-means engine for the start, "torch" or "faiss".
        weights_init, means_init, precisions_init: a start of shapes (K,), (K, D) and (K, D). Whatever is
            not given comes from the k-means cells, or from the cells around `means_init`.

    Attributes:
        weights_, means_, covariances_, lower_bound_, converged_, n_iter_: as in scikit-learn.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        max_iter: int = 100,
        tol: float = 1e-3,
        variance_floor: float = 1e-4,
        engine: str = "torch",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_components = n_components
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.engine = engine
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        check_integer("n_components", self.n_components)
        check_integer("max_iter", self.max_iter)
        check_number("tol", self.tol, allow_zero=True)
        check_number("variance_floor", self.variance_floor)
        self._kmeans(self.device).check_parameters()

    def fit(self, X: Any, y: Any = None) -> Self:
        self.fit_within_budget(X)
        if self.tol and not self.converged_:
            message = f"GaussianMixture did not converge in {self.n_iter_} steps: raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def fit_within_budget(self, X: Any) -> Self:
        """`fit` for a codebook, where running out of steps is no cause for a warning."""
        x = self._blocks_to_fit(X).kept()
        check_enough_rows(len(x), "n_components", self.n_components)
        floor = self.floor_for(x)
        mixture, likelihood, ahead = self._start(x, floor), -torch.inf, None
        for self.n_iter_ in range(1, self.max_iter + 1):  # noqa: B020
            moments, last = ahead or _total_moments(x, mixture), self.n_iter_ == self.max_iter
            mixture = _maximize(mixture, moments, floor)
            numbers = fetch_later(moments.log_likelihood, moments.mass)
            ahead = _total_moments(x, mixture) if x.on_gpu and not last else None  # or else it would idle
            [total], [masses] = numbers()
            change, likelihood, lightest = total / len(x) - likelihood, total / len(x), min(masses)
            restarted = lightest < STARVED and not last and _restart_starved(mixture, moments.mass[0], floor)
            ahead = None if restarted else ahead
            self.converged_ = abs(change) < self.tol and not restarted
            if self.converged_:
                break

        self.weights_, self.means_, self.covariances_ = map(to_numpy, mixture)
        self.lower_bound_, self.n_features_in_ = likelihood, x.shape[1]
        if lightest < STARVED:
            empty = int((moments.mass < STARVED).sum())
            message = f"{empty} of {self.n_components} components stay empty: too few rows are distinct"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def predict(self, X: Any) -> Any:
        """(N,) index of each row's likeliest component."""
        rows = self._blocks_to_apply(X).detached()
        mixture = self.mixture_for(rows)
        return like(rows.apply(lambda x: kernels.likeliest(x, *mixture, 1)[:, 0]), X)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        return self.fit(X).predict(X)

    def predict_proba(self, X: Any) -> Any:
        """(N, K) posteriors."""
        return self._from_densities(X, lambda densities: densities.softmax(dim=1))

    def score_samples(self, X: Any) -> Any:
        """(N,) log-densities."""
        return self._from_densities(X, lambda densities: densities.logsumexp(dim=1))

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-density."""
        rows = self._blocks_to_apply(X).detached()
        return float(_total_moments(rows, self.mixture_for(rows)).log_likelihood[0] / len(rows))

    def floor_for(self, x: Rows | Tensor) -> float:
        """The smallest variance allowed on these rows."""
        return self.variance_floor * (float(column_variances(Rows.of(x)).max()) or 1)

    def mixture_for(self, x: Rows | Tensor) -> Mixture:
        """The fitted arrays, with the device and type of `x`."""
        arrays = self.weights_, self.means_, self.covariances_
        return Mixture(*(send(array, x.device, x.dtype).contiguous() for array in arrays))

    def _from_densities(self, X: Any, finish: Callable[[Tensor], Tensor]) -> Any:
        rows = self._blocks_to_apply(X)
        mixture = self.mixture_for(rows)

        def from_block(x: Tensor) -> Tensor:
            pieces = chunks(max(len(x), 1), max(mixture.means.shape), x.device)
            return torch.cat([finish(kernels.mixture_densities(x[piece], *mixture)) for piece in pieces])

        return like(rows.apply(from_block), X)

    def _kmeans(self, device: Device) -> KMeans:
        return KMeans(
            self.n_components,
            max_iter=KMEANS_STEPS,
            engine=self.engine,
            random_state=self.random_state,
            device=device,
        )

    def _start(self, rows: Rows, floor: float) -> Mixture:
        shape, x = (self.n_components, rows.shape[1]), rows.template
        if self.means_init is not None:
            means = as_shaped("means_init", self.means_init, shape, x).detach()
        else:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # `fit` has its own
                means = send(self._kmeans(x.device).fit(rows).cluster_centers_, x.device)
        if self.weights_init is None or self.precisions_init is None:
            weights, variances = describe_cells(rows, means, floor)
        if self.weights_init is not None:
            weights = as_shaped("weights_init", self.weights_init, shape[:1], x).detach()
        if self.precisions_init is not None:
            variances = 1 / as_shaped("precisions_init", self.precisions_init, shape, x).detach()
        return Mixture.checked(weights, means, variances, x)


def describe_cells(rows: Rows | Tensor, means: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """The share of the rows that lie nearest to each mean, and their variances around it."""
    sizes, squares = (means.new_zeros(shape, dtype=torch.float64) for shape in (len(means), means.shape))
    for _, x in Rows.of(rows).blocks():
        labels = assign(x, means)
        cells, residuals = Segments.by_key(labels, len(means)), means.index_select(0, labels).sub_(x)
        squares += kernels.sum_residuals(residuals.square_(), cells, torch.zeros_like(means))
        sizes += cells.lengths
    variances = (squares / sizes.clamp(min=1)[:, None]).clamp(min=floor)
    return (sizes / len(rows)).to(means.dtype), variances.to(means.dtype)


def _total_moments(rows: Rows, mixture: Mixture) -> Moments:
    """The moments of all rows as one segment. The blocks' shares are added in float64."""
    shares = (kernels.mixture_moments(x, Segments.whole(x), *mixture) for _, x in rows.blocks())
    mass, deviations, log_likelihood = reduce(_add_in_float64, shares)
    return Moments(mass.to(rows.dtype), deviations.to(rows.dtype), log_likelihood)


def _add_in_float64(first: Moments, second: Moments) -> Moments:
    return Moments(*(a.double() + b for a, b in zip(first, second, strict=True)))


def _maximize(mixture: Mixture, moments: Moments, floor: float) -> Mixture:
    """The M step, from moments that are measured in each component's old means and deviations."""
    mass = moments.mass[0].clamp(min=1e-10)
    shift, growth = moments.deviations[0] / mass[:, None]
    means = mixture.means.addcmul(mixture.variances.sqrt(), shift)
    variances = mixture.variances.addcmul(mixture.variances, growth.addcmul(shift, shift, value=-1))
    return Mixture(mass / mass.sum(), means, variances.clamp_(min=floor))


def _restart_starved(mixture: Mixture, mass: Tensor, floor: float) -> bool:
    """Give each starved component half of a heavy one, in place. Returns whether any could be split."""
    weights, means, variances = mixture
    widest, axes = variances.max(dim=1)
    splittable = (widest > floor) & (mass >= 4)
    donors = (mass * splittable).argsort(descending=True, stable=True)[: int(splittable.sum())]
    starved = (mass < STARVED).nonzero()[: len(donors), 0]
    donors = donors[: len(starved)]
    step = torch.zeros_like(means[donors]).scatter_(1, axes[donors, None], widest[donors, None].sqrt() / 2)
    means[starved], means[donors] = means[donors] + step, means[donors] - step
    variances[starved] = variances[donors] = (variances[donors] - step.square()).clamp(min=floor)
    weights[starved] = weights[donors] = (weights[starved] + weights[donors]) / 2
    return len(starved) > 0
