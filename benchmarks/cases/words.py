"""The encodings over a k-means vocabulary: bag of words, VLAD and LLC."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import vlfeat
from benchmarks.case import OURS, Case, Contender, Job, compiled, eager, on_all_cores, resident
from benchmarks.source import Source

NEIGHBORS, RIDGE = 5, 1e-4
TOKENS, TOKEN_CLUSTERS = 256, 32  # a vision transformer's patches, and the usual vocabulary over them

Search = Callable[[np.ndarray, int], np.ndarray]  # (N, k) nearest centres of (N, D) rows
Encoding = Callable[[np.ndarray, np.ndarray, Search], np.ndarray]


class Input(NamedTuple):
    sets: np.ndarray
    centers: np.ndarray


def bag_of_words(x: np.ndarray, centers: np.ndarray, search: Search) -> np.ndarray:
    return np.bincount(search(x, 1)[:, 0], minlength=len(centers)) / len(x)


def vlad(x: np.ndarray, centers: np.ndarray, search: Search) -> np.ndarray:
    members = np.eye(len(centers), dtype=x.dtype)[search(x, 1)[:, 0]]
    blocks = members.T @ x - members.sum(axis=0)[:, None] * centers
    blocks /= np.linalg.norm(blocks, axis=1, keepdims=True).clip(min=1e-30)
    return blocks.ravel() / np.linalg.norm(blocks)


def llc(x: np.ndarray, atoms: np.ndarray, search: Search) -> np.ndarray:
    words = search(x, NEIGHBORS)
    z = atoms[words] - x[:, None]
    systems = z @ z.mT
    systems += RIDGE * np.einsum("nii->n", systems)[:, None, None] * np.eye(NEIGHBORS, dtype=x.dtype)
    codes = np.linalg.solve(systems, np.ones(NEIGHBORS, x.dtype))
    pooled = np.zeros(len(atoms), x.dtype)
    np.maximum.at(pooled, words.ravel(), (codes / codes.sum(axis=1, keepdims=True)).ravel())
    return pooled / np.linalg.norm(pooled)


def prepare(encoding: Encoding, projected: bool, source: Source) -> tuple[Input, np.ndarray]:
    import gpuenc as ge

    # The batched peers hold N × K distances, and K is large for the rows that are not projected.
    count = source.load.sets if projected else min(source.load.sets, 64)
    # A centre on the zeroed rows would leave VLAD a block of nothing but rounding, scaled to unit length.
    rows, training = source.descriptors(count), source.rows[source.rows.any(axis=1)]
    if projected:
        rows, training = source.project(rows), source.project(training)
    K = source.load.components if projected else source.load.clusters
    centers = ge.KMeans(K, max_iter=5, random_state=0, device=source.device).fit(training).cluster_centers_
    sets = rows[: len(rows) // count * count].reshape(count, -1, rows.shape[1])
    return Input(sets, centers), _reference(encoding, sets[0], centers)


def prepare_tokens(width: int, cosine: bool, source: Source) -> tuple[Input, np.ndarray]:
    """Random rows whose variances fall along their axes, around a shared mean, as a network's do."""
    import gpuenc as ge

    rng = np.random.default_rng(0)
    spreads = np.arange(1, width + 1) ** -0.5 * np.sqrt(width)
    sets = (rng.normal(size=(source.load.sets, TOKENS, width)) * spreads + 1).astype(np.float32)
    model = ge.VLAD(TOKEN_CLUSTERS, assignment="cosine" if cosine else "hard", max_iter=5, random_state=0)
    centers = model.set_params(device=source.device).fit(sets).kmeans_.cluster_centers_
    x = sets[0].astype(np.float64)
    return Input(sets, centers), _reference(
        vlad, x / np.linalg.norm(x, axis=1)[:, None] if cosine else x, centers
    )


def _reference(encoding: Encoding, x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    exact = centers.astype(np.float64)
    return encoding(
        x.astype(np.float64),
        exact,
        lambda x, k: ((exact**2).sum(axis=1) - 2 * x @ exact.T).argpartition(k - 1)[:, :k],
    )


def ours(name: str, data: Input, device: str, **settings: Any) -> Job:
    from gpuenc import functional

    encode = partial(getattr(functional, name), *(resident(array, device) for array in data), **settings)
    return Job(encode, lambda: encode()[0])


def with_faiss(encoding: Encoding, data: Input, device: str) -> Job:
    import faiss

    index = faiss.IndexFlatL2(data.centers.shape[1])
    index.add(data.centers)

    def search(x: np.ndarray, k: int) -> np.ndarray:
        return index.search(x, k)[1]

    encode = on_all_cores(lambda x: encoding(x, data.centers, search), len(data.sets))
    return Job(lambda: encode(data.sets), lambda: encode(data.sets[:1])[0])


def vlfeat_vlad(data: Input, device: str) -> Job:
    vlfeat.set_threads(1)
    marks = np.eye(len(data.centers), dtype=np.float32)
    encode = on_all_cores(lambda x: vlfeat.vlad(x, data.centers, marks[vlfeat.nearest(x, data.centers)]))
    return Job(lambda: encode(data.sets), lambda: encode(data.sets[:1])[0])


def torch_batched(name: str, mode: Callable[..., Any], data: Input, device: str) -> Job:
    import torch

    from benchmarks import torch_words

    arguments = [torch.as_tensor(array, device=device) for array in data]
    encode = partial(mode(getattr(torch_words, name)), *arguments)
    return Job(encode, lambda: encode()[0])


def _case(name: str, encoding: Encoding, projected: bool, note: str, peers: dict[str, Contender]) -> Case:
    function = encoding.__name__
    return Case(
        name,
        "image",
        note,
        partial(prepare, encoding, projected),
        cpu={OURS: partial(ours, function), **peers},
        cuda={
            OURS: partial(ours, function),
            "torch": partial(torch_batched, function, eager),
            "torch.compile": partial(torch_batched, function, compiled),
        },
    )


def _token_case(width: int, cosine: bool) -> Case:
    function, metric = ("cosine_vlad", "cosine") if cosine else ("vlad", "Euclidean")
    contenders: dict[str, Contender] = {
        OURS: partial(ours, "vlad", assignment="cosine" if cosine else "hard"),
        "torch loop": partial(torch_batched, f"{function}_loop", eager),
        "torch": partial(torch_batched, function, eager),
    }
    return Case(
        f"vlad-{width}" + "-cosine" * cosine,
        "image",
        f"{TOKENS} generated tokens at D = {width:,} and K = {TOKEN_CLUSTERS}, by {metric} distance.",
        partial(prepare_tokens, width, cosine),
        cpu=contenders,
        cuda={**contenders, "torch.compile": partial(torch_batched, function, compiled)},
    )


BOW = _case(
    "bow",
    bag_of_words,
    False,
    "the histogram of an image's descriptors at D = 128 and K = 1,024.",
    {"faiss": partial(with_faiss, bag_of_words)},
)
VLAD = _case(
    "vlad",
    vlad,
    True,
    "an image's descriptors at D = 80 and K = 256, normalised by block. VLFeat assigns with its k-d tree.",
    {"VLFeat": vlfeat_vlad, "faiss + NumPy": partial(with_faiss, vlad)},
)
LLC = _case(
    "llc",
    llc,
    False,
    "the max-pooled codes of an image's descriptors at D = 128, K = 1,024 and 5 neighbours.",
    {"faiss + NumPy": partial(with_faiss, llc)},
)
TOKEN_VLAD = [_token_case(width, cosine) for width in (384, 1536) for cosine in (False, True)]
