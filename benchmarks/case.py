"""What a benchmark case is made of, and helpers for writing contenders."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.source import Source

OURS = "gpuenc"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Job:
    """One contender, ready to work.

    Attributes:
        run: the call that is timed.
        sample: makes a result to compare with the case's reference; None where they do not compare.
        count: the images or steps that a call of `run` stands for, given what it returned.
    """

    run: Callable[[], Any]
    sample: Callable[[], Any] | None = None
    count: Callable[[Any], int] = len


type Contender = Callable[[Any, str], Job]  # takes the case's input and the device


@dataclass(frozen=True)
class Case:
    """One operation, and those who compete at it on each kind of device.

    Attributes:
        unit: what the times are divided by.
        note: the load and any terms of the comparison, shown under the table.
        prepare: makes the contenders' input and the float64 reference.
        once: time a single call, with `Job.sample` as its only warm-up.
    """

    name: str
    unit: str
    note: str
    prepare: Callable[[Source], tuple[Any, np.ndarray]]
    cpu: Mapping[str, Contender]
    cuda: Mapping[str, Contender]
    once: bool = False

    def contenders(self, device: str) -> Mapping[str, Contender]:
        if device == "cpu":
            return self.cpu
        return {OURS: self.cuda[OURS], f"{OURS}, Triton": partial(_on_triton, self.cuda[OURS]), **self.cuda}


def _on_triton(contender: Contender, data: Any, device: str) -> Job:
    os.environ["GPUENC_BACKEND"] = "triton"  # a contender has a process of its own
    return contender(data, device)


def resident(array: np.ndarray, device: str) -> Any:
    """The array itself on a CPU, and a tensor that is already uploaded on a GPU."""
    if device == "cpu":
        return array
    import torch

    return torch.as_tensor(array, device=device)


def on_all_cores(function: Callable[[Any], Any], items: int = CORES) -> Callable[[Iterable[Any]], list[Any]]:
    """Map `function` over items, one item to a core, with BLAS and OpenMP each held to one thread.

    For peers this beats threading inside each call, since much of their work is serial. Only the
    libraries that are already loaded are held. Where there are fewer items than cores, each
    gets its share of the libraries' own threads.
    """
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    if items == 1:
        return lambda items: list(map(function, items))
    # OpenMP's limit belongs to the calling thread, so each thread sets its own.
    limit = partial(ThreadpoolController().limit, limits=max(CORES // items, 1))
    pool = ThreadPoolExecutor(CORES, initializer=limit)
    return lambda items: list(pool.map(function, items))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `torch.compile`, specialised to its shapes."""
    import torch

    return torch.compile(function, fullgraph=True, dynamic=False)


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
