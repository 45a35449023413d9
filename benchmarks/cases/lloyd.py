"""Steps of Lloyd's algorithm for k-means."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import references
from benchmarks.case import OURS, Case, Job, compiled, eager, resident
from benchmarks.source import Source


class Input(NamedTuple):
    rows: np.ndarray
    start: np.ndarray
    steps: int


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    rows, count = source.rows, source.load.clusters
    # Distinct rows leave no cluster empty in the first step, where each contender has its own repair.
    # A zero row lies equally far from all unit rows, so it needs a centre of its own.
    candidates = np.vstack([rows[rows.any(axis=1).argmin()], rows[: 8 * count]])
    _, distinct = np.unique(candidates.round(2), axis=0, return_index=True)
    start = candidates[np.sort(distinct)[:count]]
    return Input(rows, start, source.load.lloyd_steps), references.lloyd_centers(rows, start)


def ours(data: Input, device: str) -> Job:
    import gpuenc as ge

    rows = resident(data.rows, device)

    def fit(steps: int) -> Any:
        return ge.KMeans(len(data.start), init=data.start, max_iter=steps, tol=0, device=device).fit(rows)

    return Job(lambda: fit(data.steps), lambda: fit(1).cluster_centers_, lambda model: model.n_iter_)


def scikit_learn(data: Input, device: str) -> Job:
    from sklearn.cluster import KMeans

    def fit(steps: int) -> Any:
        return KMeans(len(data.start), init=data.start, n_init=1, max_iter=steps, tol=0).fit(data.rows)

    return Job(lambda: fit(data.steps), lambda: fit(1).cluster_centers_, lambda model: model.n_iter_ + 1)


def faiss_kmeans(data: Input, device: str) -> Job:
    import faiss

    def fit(steps: int) -> Any:
        clusters, width = data.start.shape
        every_row = {"min_points_per_centroid": 1, "max_points_per_centroid": len(data.rows)}
        model = faiss.Kmeans(width, clusters, niter=steps, **every_row)
        model.train(data.rows, init_centroids=data.start)
        return model

    return Job(lambda: fit(data.steps), lambda: fit(1).centroids, lambda model: len(model.obj))


def plain_torch(mode: Callable[..., Any], data: Input, device: str) -> Job:
    import torch

    from benchmarks.torch_peers import lloyd_step

    step = mode(lloyd_step)
    rows, start = (torch.as_tensor(array, device=device) for array in (data.rows, data.start))

    def fit(steps: int) -> Any:
        centers = start
        for _ in range(steps):
            centers = step(rows, centers)
        return centers

    return Job(lambda: fit(data.steps), lambda: fit(1), lambda _: data.steps)


def flash_kmeans(dtype: type, data: Input, device: str) -> Job:
    from flash_kmeans import batch_kmeans_Euclid  # type: ignore[import-not-found]

    rows, start = (resident(array[None].astype(dtype), device) for array in (data.rows, data.start))

    def fit(steps: int) -> Any:  # gives the labels, the centres and the number of steps
        return batch_kmeans_Euclid(rows, len(data.start), max_iters=steps, tol=0, init_centroids=start)

    return Job(lambda: fit(data.steps), lambda: fit(1)[1][0], lambda result: result[2])


LLOYD = Case(
    "lloyd",
    "step",
    "128,000 × 128 rows and 1,024 clusters, from one start; the error is that of the first step's centres. "
    "A peer's closing pass counts as a whole step.",
    prepare,
    cpu={OURS: ours, "scikit-learn": scikit_learn, "faiss": faiss_kmeans},
    cuda={
        OURS: ours,
        "torch": partial(plain_torch, eager),
        "torch.compile": partial(plain_torch, compiled),
        "flash-kmeans, TF32": partial(flash_kmeans, np.float32),
        "flash-kmeans, float16": partial(flash_kmeans, np.float16),
    },
)
