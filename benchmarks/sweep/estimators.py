"""Fitting and applying the estimators that take rows, beside scikit-learn's with the same settings."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.case import OURS, Job, resident
from benchmarks.cases import em, lloyd
from benchmarks.sweep.corpus import Corpus
from benchmarks.sweep.probe import Probe, one_call

STEPS = 4
SCIKIT_LEARN = {"KMeans": "cluster", "GaussianMixture": "mixture", "PCA": "decomposition", "LinearSVC": "svm"}
DICTIONARY = {"n_components": 256, "max_iter": 3, "tol": 0, "random_state": 0}
PEER_SETTINGS = {"GaussianMixture": {"covariance_type": "diag"}}


def call(library: str, name: str, settings: dict[str, Any], method: str, data: Any, device: str) -> Job:
    """`fit` on all rows; or else fit on the first few, and apply `method` to all."""
    ours, (rows, labels) = library == "gpuenc", data
    extra = {"device": device} if ours else PEER_SETTINGS.get(name, {})
    model = getattr(import_module(library), name)(**settings, **extra)
    rows = resident(rows, device) if ours else rows
    if method == "fit":
        return one_call(partial(model.fit, rows, labels))
    model.fit(rows[:2000], labels[:2000])
    return one_call(partial(getattr(model, method), rows))


def mixture_by_hand(settings: dict[str, Any], data: Any, device: str) -> Job:
    """scikit-learn's own start would take up to 300 steps of k-means, where gpuenc takes 20."""
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture

    def fit() -> Any:
        means = KMeans(settings["n_components"], max_iter=20, random_state=0).fit(data[0]).cluster_centers_
        start = {"means_init": means, "init_params": "random_from_data"}
        return GaussianMixture(**settings, **start, covariance_type="diag").fit(data[0])

    return one_call(fit)


def search(queries: int, rows: Any, device: str) -> Job:
    import gpuenc as ge

    return one_call(partial(ge.open_collection(rows[0]).search, rows[0][:queries], 10))


def faiss_search(queries: int, rows: Any, device: str) -> Job:
    import faiss

    return one_call(partial(faiss.knn, rows[0][:queries], rows[0], 10, faiss.METRIC_INNER_PRODUCT))


def kernel_svc_by_hand(data: Any, device: str) -> Job:
    import faiss
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import SVC

    rows, labels = data

    def fit() -> Any:
        sums = rows.sum(axis=1)
        gram = (sums[:, None] + sums - faiss.pairwise_distances(rows, rows, faiss.METRIC_L1)) / 2
        return OneVsRestClassifier(SVC(kernel="precomputed")).fit(gram, labels)

    return one_call(fit)


def _labelled(rows: int, width: int, dtype: str, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    samples, labels = corpus.labelled(rows, width, classes=10)
    return samples.astype(dtype, copy=False), labels


def _lloyd(rows: int, width: int, words: int, dtype: str, corpus: Corpus) -> lloyd.Input:
    samples = corpus.rows(rows, width, seed=0)
    arrays = samples, samples[:words]  # no cluster is empty, which each contender would mend in its own way
    return lloyd.Input(*(array.astype(dtype, copy=False) for array in arrays), 2 if words > 4096 else STEPS)


def _em(rows: int, width: int, words: int, dtype: str, corpus: Corpus) -> em.Input:
    samples = corpus.rows(rows, width, seed=3).astype(dtype)  # those of the start, so no component is empty
    return em.Input(samples, corpus.mixture(words, width), STEPS)


def _sizes(rows: int, width: int, words: int | None, dtype: str) -> str:
    return f"{rows:,} × {width:,}" + f", K {words or 0:,}" * bool(words) + ", float64" * (dtype == "float64")


def _beside_scikit_learn(
    name: str, method: str, rows: int, width: int, words: int | None = None, dtype: str = "float32"
) -> Probe:
    steps = {"max_iter": 10, "tol": 0, "random_state": 0}
    settings = {
        "KMeans": {"n_clusters": words, "n_init": 1, **steps},
        "GaussianMixture": {"n_components": words, **steps},
        "PCA": {"n_components": words},
        "LinearSVC": {},
    }[name]
    contenders = {
        OURS: partial(call, "gpuenc", name, settings, method),
        "scikit-learn": partial(call, f"sklearn.{SCIKIT_LEARN[name]}", name, settings, method),
    }
    if (name, method) == ("GaussianMixture", "fit"):
        contenders["scikit-learn"] = partial(mixture_by_hand, settings)
    title = f"{name}.{method}: {_sizes(rows, width, words, dtype)}"
    return Probe(title, partial(_labelled, rows, width, dtype), contenders)


def probes() -> Iterator[Probe]:
    single, double = "float32", "float64"
    for shape in (
        *((200_000, 16, 16, single), (2_000_000, 16, 16, single), (100_000, 16, 256, single)),
        *((10_000, 1536, 16, single), (10_000, 1536, 256, single), (70_000, 16, 65_536, single)),
        (20_000, 128, 256, double),
    ):
        peers = {"scikit-learn": lloyd.scikit_learn} | (
            {"faiss": lloyd.faiss_kmeans} if single in shape else {}
        )
        tenth = f"Lloyd steps: {_sizes(200_000, *shape[1:])}" if shape[0] == 2_000_000 else None
        name = f"Lloyd steps: {_sizes(*shape)}"
        yield Probe(name, partial(_lloyd, *shape), {OURS: lloyd.ours, **peers}, tenth)
    for shape in ((100_000, 16, 16, single), (5000, 1536, 16, single), (20_000, 80, 64, double)):
        contenders = {OURS: em.ours, "scikit-learn": em.scikit_learn}
        yield Probe(f"EM steps: {_sizes(*shape)}", partial(_em, *shape), contenders)

    for name in ("KMeans", "GaussianMixture"):
        yield _beside_scikit_learn(name, "fit", 1000, 16, 16)
        yield _beside_scikit_learn(name, "fit", 20_000, 128, 64)
    for method in ("predict", "transform", "score"):
        yield _beside_scikit_learn("KMeans", method, 100_000, 64, 64)
    for method in ("predict", "predict_proba", "score_samples"):
        yield _beside_scikit_learn("GaussianMixture", method, 100_000, 64, 64)
    for shape in ((1000, 16, 8), (200_000, 128, 80), (10_000, 1536, 128), (500, 32_768, 256)):
        yield _beside_scikit_learn("PCA", "fit", *shape)
    for shape in ((200_000, 128, 80), (10_000, 1536, 128), (300, 32_768, 256), (100_000, 128, 80, double)):
        yield _beside_scikit_learn("PCA", "transform", *shape)
    for shape in ((200, 16), (50_000, 16), (5000, 512), (200, 32_768)):
        yield _beside_scikit_learn("LinearSVC", "fit", *shape)
    for shape in ((200_000, 128), (2000, 32_768)):
        yield _beside_scikit_learn("LinearSVC", "predict", *shape)
    for shape in ((200, 128), (1500, 4096)):
        contenders = {OURS: partial(call, "gpuenc", "KernelSVC", {}, "fit"), "faiss": kernel_svc_by_hand}
        yield Probe(
            f"KernelSVC.fit: {_sizes(*shape, None, single)}", partial(_labelled, *shape, single), contenders
        )
    for queries in (1, 200):
        contenders = {OURS: partial(search, queries), "faiss": partial(faiss_search, queries)}
        yield Probe(
            f"search: {queries} among 100,000 × 256", partial(_labelled, 100_000, 256, single), contenders
        )
    # No library has the next two methods, so only their growth is judged.
    for name, settings in (("DictionaryPairClassifier", {}), ("DictionaryLearning", DICTIONARY)):
        small, large = (f"{name}.fit: {_sizes(rows, 128, None, single)}" for rows in (2000, 20_000))
        contenders = {OURS: partial(call, "gpuenc", name, settings, "fit")}
        yield Probe(small, partial(_labelled, 2000, 128, single), contenders)
        yield Probe(large, partial(_labelled, 20_000, 128, single), contenders, small)
