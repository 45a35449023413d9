"""Principal component analysis."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, as_float, as_rows, like, resolve_device, send, to_numpy
from gpuenc.chunks import chunks
from gpuenc.descriptors import Descriptors
from gpuenc.estimator import Estimator
from gpuenc.kernels.layout import LARGE_AXES
from gpuenc.parameters import check_flags, check_integer, check_number
from gpuenc.rows import Rows


class PCA(TransformerMixin, Estimator):
    """Project rows, or the values of `Descriptors`, onto their directions of largest variance.

    Args:
        n_components: directions to keep; None keeps as many as the data has.
        whiten: scale each direction to unit variance. A direction without variance gives zeros.
        regularization: this fraction of the largest variance is added to each before whitening.

    Attributes:
        mean_: (D,), in float64.
        components_: (n_components, D) unit axes, each with its largest entry positive.
        explained_variance_, explained_variance_ratio_: (n_components,).
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        regularization: float = 0.0,
        device: Device = "auto",
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.regularization = regularization
        self.device = device

    def check_parameters(self) -> None:
        if self.n_components is not None:
            check_integer("n_components", self.n_components)
        check_number("regularization", self.regularization, allow_zero=True)
        check_flags(whiten=self.whiten)

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._blocks_to_fit(X.values if isinstance(X, Descriptors) else X).detached()
        (N, D), count = x.shape, self.n_components or min(x.shape)
        if not 0 < count <= min(N, D):
            raise ValueError(f"PCA cannot find {count} components in {N} rows of width {D}")
        mean, scatter, axes = _tall_axes(x.kept(), count) if N >= D else _wide_axes(x.whole(), count)
        axes *= axes.gather(1, axes.abs().argmax(dim=1, keepdim=True)).sign()
        variances = to_numpy(scatter).clip(min=0) / max(N - 1, 1)

        self.mean_, self.components_ = to_numpy(mean), to_numpy(axes.to(x.dtype).contiguous())
        self.explained_variance_ = variances[:count]
        self.explained_variance_ratio_ = variances[:count] / (variances.sum() or 1)
        # What rounding the rows to their type, and the eigensolver, leave in a direction without variance.
        rounding = torch.finfo(x.dtype).eps ** 2 * (np.square(self.mean_).max() + 100 * variances[0])
        self.rounding_variance_ = float(rounding + 1e-14 * variances[0])
        self.n_components_, self.n_features_in_ = count, D
        return self

    def transform(self, X: Any) -> Any:
        if isinstance(X, Descriptors):
            return X.with_values(self.transform(X.values))
        return like(self._blocks_to_apply(X).apply(self.project), X)

    def inverse_transform(self, X: Any) -> Any:
        """The rows, within the span of the components, that have these coordinates."""
        check_is_fitted(self)
        y = as_rows(X, resolve_device(self.device, X), self.n_components_)
        axes = self.components_.T * (self.deviations() if self.whiten else 1)
        parameters = np.zeros(self.n_components_), axes, self.mean_
        return like(kernels.project(y, *(as_float(send(a, y.device, y.dtype)) for a in parameters)), X)

    def deviations(self) -> np.ndarray:
        """What whitening divides each coordinate by, or 0 for a direction without variance."""
        variances = self.explained_variance_
        return np.sqrt(variances + self.regularization * variances[0]) * (variances > self.rounding_variance_)

    def project(self, x: Tensor) -> Tensor:
        """`transform` for checked rows, on their own device."""
        axes, deviations = self.components_, self.deviations()[:, None]
        divisors = np.where(deviations > 0, deviations, np.inf)
        square = np.square(self.mean_).sum()  # a product would wake the BLAS's threads, which then spin
        far = square > 100 * self.explained_variance_.sum()
        if axes.size > LARGE_AXES and not far:  # a pass over these would take as long as a batch's product
            coordinates = _project(x, self.mean_, axes, np.zeros(len(axes)))
            return coordinates / send(divisors.T, x.device, x.dtype) if self.whiten else coordinates
        # Only data far from zero needs centring first. Without it, the zero descriptors of flat areas land on
        # the same bits on every device, which matters to the very narrow Gaussian that takes them.
        axes, origin = axes / divisors if self.whiten else axes, (self.mean_ * far).astype(np.float32)
        return _project(x, origin, axes, (axes * (origin - self.mean_)).sum(axis=1))


def _project(x: Tensor, *parameters: np.ndarray) -> Tensor:
    return kernels.project(x, *(send(array, x.device, x.dtype) for array in parameters))


def _tall_axes(rows: Rows, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, all eigenvalues of the scatter matrix, largest first, and its first `count` axes."""
    N, D = rows.shape
    origin, total = torch.zeros(2, D, dtype=torch.float64, device=rows.device)
    scatter = origin.new_zeros(D, D)
    for place, x in rows.blocks():
        if place.start == 0:  # a point near the mean keeps the digits, and saves a pass
            origin = x[:: len(x) // 256 + 1].double().mean(dim=0)
        sums, products = kernels.scatter_about(x, origin)
        total, scatter = total + sums, scatter.add_(products)
    mean, scatter = origin + total / N, scatter.addr_(total, total, alpha=-1 / N)
    values, vectors = torch.linalg.eigh(scatter)
    return mean, values.flip(0), vectors.flip(1).T[:count]


def _wide_axes(x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same from the N × N Gram matrix, which shares the scatter matrix's eigenvalues."""
    mean = x.sum(dim=0, dtype=torch.float64) / len(x)
    strips = chunks(x.shape[1], min(len(x), 1024), x.device)
    gram = mean.new_zeros(len(x), len(x))
    for columns in strips:
        centred = x[:, columns] - mean[columns]
        gram.addmm_(centred, centred.T)
    values, vectors = torch.linalg.eigh(gram)
    mixes = vectors.flip(1)[:, :count]
    axes = torch.cat([(x[:, columns] - mean[columns]).T @ mixes for columns in strips])
    return mean, values.flip(0), torch.linalg.qr(axes).Q.T  # QR also completes the axes without variance
