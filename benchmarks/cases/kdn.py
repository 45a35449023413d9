"""KDN Fisher vectors of projected descriptors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import OURS, Case, Job, compiled, eager, resident
from benchmarks.cases import fisher
from benchmarks.references import Mixture
from benchmarks.source import Source

CANDIDATES = 20


class Input(NamedTuple):
    sets: np.ndarray
    mixture: Mixture
    directions: np.ndarray
    candidates: int
    keep: int


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    import torch

    from gpuenc.codebooks.directions import principal_directions

    rows = torch.as_tensor(source.project(source.rows), device=source.device)
    directions = principal_directions(rows, source.encoder.encoder_.mixture_.mixture_for(rows))
    candidates = min(CANDIDATES, source.load.components)
    data = Input(*fisher.prepare(source)[0], directions.numpy(force=True), candidates, candidates * 3 // 4)
    return data, reference(data)


def ours(data: Input, device: str) -> Job:
    from gpuenc.functional import kdn_fisher_vector

    return _job(kdn_fisher_vector, data, partial(resident, device=device))


def vlfeat_plain(data: Input, device: str) -> Job:
    return Job(fisher.vlfeat_fisher(fisher.Input(data.sets, data.mixture), device).run)


def torch_batched(mode: Callable[..., Any], data: Input, device: str) -> Job:
    import torch

    from benchmarks.torch_kdn import kdn_fisher_vectors

    return _job(mode(kdn_fisher_vectors), data, partial(torch.as_tensor, device=device))


def _job(function: Callable[..., Any], data: Input, place: Callable[[np.ndarray], Any]) -> Job:
    arrays = map(place, (data.sets, *data.mixture, data.directions))
    encode = partial(function, *arrays, data.candidates, data.keep)
    return Job(encode, lambda: encode()[0])


def reference(data: Input) -> np.ndarray:
    """The first set's improved vector, row by row in float64."""
    x, weights, means, variances, directions = (
        array.astype(np.float64) for array in (data.sets[0], *data.mixture, data.directions)
    )
    angles = np.arccos(np.abs(directions @ directions.T).clip(max=1)) * (1 - np.eye(len(means)))
    bias, sums = np.log(weights) - 0.5 * np.log(variances).sum(axis=1), np.zeros((2, *means.shape))
    for row, distances in zip(x, (means**2).sum(axis=1) - 2 * x @ means.T, strict=True):
        near = np.sort(distances.argsort()[: data.candidates])
        kept = near[_densest(angles[near][:, near], data.keep)]
        z = (row - means[kept]) / np.sqrt(variances[kept])
        logits = bias[kept] - 0.5 * (z**2).sum(axis=1)
        q = np.exp(logits - np.logaddexp.reduce(logits))
        sums[:, kept] += np.where(q < 1e-6, 0, q)[:, None] * [z, z**2 - 1]
    vector = (sums / np.sqrt([weights, 2 * weights])[..., None]).ravel()
    return np.sign(vector) * np.sqrt(np.abs(vector) / np.abs(vector).sum())


def _densest(graph: np.ndarray, keep: int) -> np.ndarray:
    kept = np.ones(len(graph), bool)
    for _ in range(len(graph) - keep):
        kept[np.where(kept, graph @ kept, np.inf).argmin()] = False
    for _ in range(math.ceil(len(graph) / 8)):
        degrees = graph @ kept
        gains = (degrees[:, None] - degrees - graph) * (~kept[:, None] & kept)
        if gains.max() <= 0:
            break
        kept[list(divmod(gains.argmax(), len(graph)))] = True, False
    return kept


KDN = Case(
    "kdn",
    "image",
    "the improved KDN Fisher vector of an image's descriptors at D = 80 and K = 256, keeping 15 of 20 "
    "candidates. VLFeat has no such method: it computes the plain Fisher vector.",
    prepare,
    cpu={OURS: ours, "VLFeat (plain)": vlfeat_plain},
    cuda={
        OURS: ours,
        "torch": partial(torch_batched, eager),
        "torch.compile": partial(torch_batched, compiled),
    },
)
