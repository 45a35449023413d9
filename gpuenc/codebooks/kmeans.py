"""k-means."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import normalize

from gpuenc import kernels
from gpuenc.arrays import Device, as_shaped, like, send, share, to_numpy
from gpuenc.codebooks.assignment import assign, check_enough_rows, column_variances, squared_distances
from gpuenc.codebooks.faiss_engine import faiss_lloyd, import_faiss
from gpuenc.codebooks.seeding import kmeans_plus_plus
from gpuenc.estimator import Estimator
from gpuenc.kernels.layout import Segments
from gpuenc.parameters import check_choice, check_integer, check_number
from gpuenc.sampling import choose, draw_seed


class KMeans(ClusterMixin, TransformerMixin, Estimator):
    """Lloyd's algorithm. A cluster that empties restarts at one of the rows farthest from their centres.

    Args:
        init: "k-means++", "random", or (n_clusters, D) centres.
        n_init: starts to try; the one that ends with the least inertia is kept.
        tol: stop when the centres' squared moves sum to this fraction of the data's mean variance.
        metric: "euclidean", or "cosine", which keeps rows and centres at unit length.
        engine: "torch", or "faiss" to run the steps in faiss from the same start. faiss ignores `tol`,
            and uses a GPU only in its GPU build.

    Attributes:
        cluster_centers_, labels_, inertia_, n_iter_: as in scikit-learn.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int = 1,
        max_iter: int = 100,
        tol: float = 1e-4,
        metric: str = "euclidean",
        engine: str = "torch",
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.metric = metric
        self.engine = engine
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        for name in ("n_clusters", "n_init", "max_iter"):
            check_integer(name, getattr(self, name))
        check_number("tol", self.tol, allow_zero=True)
        check_choice("metric", self.metric, ("euclidean", "cosine"))
        check_choice("engine", self.engine, ("torch", "faiss"))
        if self.engine == "faiss":
            import_faiss()
        if isinstance(self.init, str):
            check_choice("init", self.init, ("k-means++", "random"))

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._in_metric(self._rows_to_fit(X).detach())
        check_enough_rows(len(x), "n_clusters", self.n_clusters)
        rng = np.random.default_rng(draw_seed(self.random_state))
        runs = (self._run(x, rng) for _ in range(self.n_init))
        self.inertia_, centers, labels, self.n_iter_ = min(runs, key=lambda run: run[0])
        self.cluster_centers_, self.labels_ = to_numpy(centers), to_numpy(labels)
        self.n_features_in_ = x.shape[1]
        if empty := self.n_clusters - np.count_nonzero(np.bincount(self.labels_)):
            message = f"{empty} of {self.n_clusters} clusters stay empty: the data has too few distinct rows"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        return like(assign(*self._rows_and_centers(X)), X)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        return like(share(self.fit(X).labels_), X)

    def transform(self, X: Any) -> Any:
        """(N, n_clusters) distances to the centres."""
        x, centers = self._rows_and_centers(X)
        origin = centers.double().mean(dim=0)
        return like(torch.cdist(x - origin, centers - origin).to(x.dtype), X)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of squared distances to the nearest centres."""
        return -_inertia(*self._rows_and_centers(X))[0]

    def _rows_and_centers(self, X: Any) -> tuple[Tensor, Tensor]:
        x = self._in_metric(self._rows_to_apply(X).detach())
        return x, send(self.cluster_centers_, x.device, x.dtype)

    def _in_metric(self, rows: Tensor) -> Tensor:
        return normalize(rows) if self.metric == "cosine" else rows

    def _run(self, x: Tensor, rng: np.random.Generator) -> tuple[float, Tensor, Tensor, int]:
        if not isinstance(self.init, str):
            centers = self._in_metric(as_shaped("init", self.init, (self.n_clusters, x.shape[1]), x).detach())
        elif self.init == "random":
            centers = x[choose(len(x), self.n_clusters, rng)]
        else:
            centers = kmeans_plus_plus(x, self.n_clusters, rng)
        if self.engine == "faiss":
            centers, steps = faiss_lloyd(x, centers, self.max_iter, self.metric == "cosine")
            if len(assign(x, centers).unique()) < len(centers):  # faiss's own repair fails near the origin
                centers, _ = self._lloyd(x, centers)
        else:
            centers, steps = self._lloyd(x, centers)
        inertia, labels = _inertia(x, centers)
        return inertia, centers, labels, steps

    def _lloyd(self, x: Tensor, centers: Tensor) -> tuple[Tensor, int]:
        tolerance = self.tol and self.tol * float(column_variances(x).mean())
        labels = x.new_full((len(x),), -1, dtype=torch.int64)
        for step in range(1, self.max_iter + 1):
            previous, labels = labels, assign(x, centers)
            clusters = Segments.by_key(labels, len(centers))
            sizes = clusters.lengths
            moved = centers + kernels.sum_residuals(x, clusters, centers) / sizes.clamp(min=1)[:, None]
            moved = self._in_metric(moved)
            shift = (moved - centers).square().sum() * (labels != previous).any()  # or else it is rounding
            shift, smallest = torch.stack([shift, sizes.min()]).tolist()
            restarted = smallest == 0 and _restart_empty(x, moved, labels, sizes)
            centers = moved
            if shift <= tolerance and not restarted:
                return centers, step
        return centers, self.max_iter


def _inertia(x: Tensor, centers: Tensor) -> tuple[float, Tensor]:
    labels = assign(x, centers)
    return float(squared_distances(x, centers, labels).sum(dtype=torch.float64)), labels


def _restart_empty(x: Tensor, centers: Tensor, labels: Tensor, sizes: Tensor) -> bool:
    """Move the empty clusters' centres onto distinct far rows, in place. Returns whether any moved."""
    empty = (sizes == 0).nonzero()[:, 0]
    distances, rows = squared_distances(x, centers, labels).sort(descending=True, stable=True)
    # Copies of a row have one distance, and only the first of them could keep a cluster alive.
    distinct = (distances > 0) & (distances != torch.cat([distances.new_zeros(1), distances[:-1]]))
    rows = rows[distinct][: len(empty)]
    centers[empty[: len(rows)]] = x[rows]
    return len(rows) > 0
