"""k-means."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import mse_loss, normalize

from gpuenc import kernels
from gpuenc.arrays import Device, as_shaped, fetch_later, like, send, share, to_numpy
from gpuenc.chunks import chunks
from gpuenc.codebooks.assignment import assign, check_enough_rows, column_variances, squared_distances
from gpuenc.codebooks.faiss_engine import faiss_lloyd, import_faiss
from gpuenc.codebooks.seeding import kmeans_plus_plus
from gpuenc.estimator import Estimator
from gpuenc.kernels.layout import Clusters, Segments
from gpuenc.parameters import check_choice, check_integer, check_number
from gpuenc.rows import Rows
from gpuenc.sampling import choose, draw_seed


class KMeans(ClusterMixin, TransformerMixin, Estimator):
    """Lloyd's algorithm. A cluster that empties restarts at one of the rows farthest from their centres.

    The rows may be a memory map or lazy rows of any size and type: each step is one exact pass.

    Args:
        init: "k-means++", "random", or (n_clusters, D) centres.
        n_init: starts to try; the one that ends with the least inertia is kept.
        tol: stop when the centres' squared moves sum to this fraction of the data's mean variance.
        metric: "euclidean", or "cosine", which keeps rows and centres at unit length.
        engine: "torch", or "faiss" to run the steps in faiss from the same start. faiss ignores `tol`,
            and uses a GPU only in its GPU build. It needs all rows in memory; others get the torch steps.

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
        x = self._rows_in_metric(self._blocks_to_fit(X)).kept()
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
        rows, centers = self._rows_and_centers(X)
        return like(rows.apply(lambda x: assign(x, centers)), X)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        return like(share(self.fit(X).labels_), X)

    def transform(self, X: Any) -> Any:
        """(N, n_clusters) distances to the centres."""
        rows, centers = self._rows_and_centers(X)
        origin = centers.double().mean(dim=0)
        centred = centers - origin
        squares = centred.square().sum(dim=1)

        def measure(x: Tensor) -> Tensor:
            distances = x.new_empty(len(x), len(centers))
            for part in chunks(len(x), 4 * max(centers.shape), x.device):
                y = x[part] - origin
                expanded = torch.addmm(squares, y, centred.T, alpha=-2).add_(vecdot(y, y)[:, None])
                distances[part] = expanded.clamp_(min=0)
            return distances.sqrt_()

        return like(rows.apply(measure), X)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of squared distances to the nearest centres."""
        return -_inertia(*self._rows_and_centers(X))[0]

    def _rows_and_centers(self, X: Any) -> tuple[Rows, Tensor]:
        rows = self._rows_in_metric(self._blocks_to_apply(X).detached())
        return rows, send(self.cluster_centers_, rows.device, rows.dtype).contiguous()

    def _rows_in_metric(self, rows: Rows) -> Rows:
        return rows.changed(normalize) if self.metric == "cosine" else rows

    def _in_metric(self, centers: Tensor) -> Tensor:
        return normalize(centers) if self.metric == "cosine" else centers

    def _run(self, rows: Rows, rng: np.random.Generator) -> tuple[float, Tensor, Tensor, int]:
        if not isinstance(self.init, str):
            shape = (self.n_clusters, rows.shape[1])
            centers = self._in_metric(as_shaped("init", self.init, shape, rows.template).detach())
        elif self.init == "random":
            centers = rows.take(choose(len(rows), self.n_clusters, rng))
        else:
            centers = kmeans_plus_plus(rows, self.n_clusters, rng)
        if self.engine == "faiss" and rows.held:
            x = rows.whole()
            centers, steps = faiss_lloyd(x, centers, self.max_iter, self.metric == "cosine")
            if len(assign(x, centers).unique()) < len(centers):  # faiss's own repair fails near the origin
                centers, _ = self._lloyd(rows, centers)
        else:
            centers, steps = self._lloyd(rows, centers)
        inertia, labels = _inertia(rows, centers)
        return inertia, centers, labels, steps

    def _lloyd(self, rows: Rows, centers: Tensor) -> tuple[Tensor, int]:
        tolerance = self.tol and self.tol * float(column_variances(rows).mean())
        before, counts_before, ahead = centers.new_empty(0), None, None
        for step in range(1, self.max_iter + 1):
            residuals, sizes, labels = ahead or _total_clusters(rows, centers)
            moved = self._in_metric(centers.addcdiv(residuals[0], sizes.T.clamp(min=1)).to(centers.dtype))
            numbers, centers = fetch_later(mse_loss(moved, centers, reduction="sum"), sizes), moved
            ahead = _total_clusters(rows, centers) if rows.on_gpu and step < self.max_iter else None
            shift, [counts] = numbers()
            if 0 in counts and _restart_empty(rows, centers, labels, sizes[0]):
                ahead = None
            # With the same labels any shift is rounding. They can be the same only if the counts are.
            elif shift <= tolerance or (counts == counts_before and torch.equal(labels, before)):
                return centers, step
            before, counts_before = labels, counts
        return centers, self.max_iter


def _total_clusters(rows: Rows, centers: Tensor) -> Clusters:
    """The clusters of all rows as one segment. Several blocks give float64 sums and int32 words."""
    for place, x in rows.blocks():
        block = kernels.sum_clusters(x, Segments.whole(x), centers, False)
        if place.start == 0:
            residuals, counts, words = block
            if place.stop == len(rows):
                continue  # a pass must run to its end, or its values would be checked again
            words = torch.empty(len(rows), dtype=torch.int32, device=rows.device)
        else:
            residuals, counts = residuals.double() + block.residuals, counts + block.counts
        words[place] = block.words
    return Clusters(residuals, counts, words)


def _inertia(rows: Rows, centers: Tensor) -> tuple[float, Tensor]:
    total = centers.new_zeros((), dtype=torch.float64)

    def label(x: Tensor) -> Tensor:
        labels = assign(x, centers)
        total.add_(squared_distances(x, centers, labels).sum(dtype=torch.float64))
        return labels

    labels = rows.apply(label)
    return float(total), labels


def _restart_empty(rows: Rows, centers: Tensor, labels: Tensor, sizes: Tensor) -> bool:
    """Move the empty clusters' centres onto distinct far rows, in place. Returns whether any moved."""
    empty = (sizes == 0).nonzero()[:, 0]
    distances, farthest = centers.new_empty(0), empty.new_empty(0)
    for place, x in rows.blocks():
        distances = torch.cat([distances, squared_distances(x, centers, labels[place])])
        farthest = torch.cat([farthest, torch.arange(place.start, place.stop, device=x.device)])
        distances, order = distances.sort(descending=True, stable=True)
        # Copies of a row have one distance, and only the first of them could keep a cluster alive.
        distinct = (distances > 0) & (distances != torch.cat([distances.new_zeros(1), distances[:-1]]))
        distances, farthest = distances[distinct][: len(empty)], farthest[order[distinct][: len(empty)]]
    if len(farthest):
        centers[empty[: len(farthest)]] = rows.take(farthest.cpu())
    return len(farthest) > 0
