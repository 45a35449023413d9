"""The histogram intersection kernel between two collections."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import OURS, Case, Job, compiled, eager, resident
from benchmarks.source import Source

SHAPE = (1500, 4200)  # Scene-15's training images, and 200 words in 21 regions
MATRICES = 2  # in a call
CHECKED_ROWS = 8


class Input(NamedTuple):
    a: np.ndarray
    b: np.ndarray


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    count = min(SHAPE[0], source.load.files)
    counts = np.random.default_rng(0).poisson(0.7, (2, count, SHAPE[1]))
    a, b = (counts / counts.sum(axis=2, keepdims=True)).astype(np.float32)
    return Input(a, b), np.array([np.minimum(row, b).sum(axis=1, dtype=float) for row in a[:CHECKED_ROWS]])


def _job(gram: Callable[[], Any]) -> Job:
    return Job(lambda: [gram() for _ in range(MATRICES)], lambda: gram()[:CHECKED_ROWS])


def ours(data: Input, device: str) -> Job:
    from gpuenc.functional import intersection_kernel

    return _job(partial(intersection_kernel, *(resident(array, device) for array in data)))


def faiss_l1(data: Input, device: str) -> Job:
    import faiss

    return _job(lambda: _from_l1(*data, faiss.pairwise_distances(*data, faiss.METRIC_L1)))


def torch_cdist(data: Input, device: str) -> Job:
    import torch

    a, b = (torch.as_tensor(array, device=device) for array in data)
    return _job(lambda: _from_l1(a, b, torch.cdist(a, b, p=1)))


def torch_minimum(mode: Callable[..., Any], rows: int, data: Input, device: str) -> Job:
    import torch

    a, b = (torch.as_tensor(array, device=device) for array in data)
    block = mode(lambda part: torch.minimum(part[:, None], b).sum(dim=2))
    return _job(lambda: torch.cat([block(part) for part in a.split(rows)]))


def _from_l1(a: Any, b: Any, distances: Any) -> Any:
    return (a.sum(1)[:, None] + b.sum(1) - distances) / 2


GRAM = Case(
    "gram",
    "call",
    "the intersections of 1,500 random histograms of 4,200 bins with 1,500 others. "
    "faiss and `torch.cdist` get them from L1 distances.",
    prepare,
    cpu={OURS: ours, "faiss": faiss_l1, "torch.cdist": torch_cdist},
    cuda={
        OURS: ours,
        "torch.cdist": torch_cdist,
        "torch": partial(torch_minimum, eager, 50),
        "torch.compile": partial(torch_minimum, compiled, SHAPE[0]),  # fused, so it needs no chunks
    },
)
