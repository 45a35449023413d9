"""The places where `encode_shards` can run: this process, a process for each device, or a Ray cluster."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch

from gpuenc.arrays import resolve_device
from gpuenc.jobs.ranks import Rank
from gpuenc.jobs.shards import Job, Progress, Report, Stretch, encode_shards


class WorkerLostError(Exception):
    """A worker died. What it was given can be given again."""


class Worker(Protocol):
    def submit(self, job: Job, stretch: Stretch, progress: Progress) -> Future[Report]: ...
    def result(self, future: Future[Report]) -> Report: ...
    def stop(self) -> None: ...


type Starter = Callable[[], Worker]


@contextmanager
def starters(device: str, ray_address: str | None, rank: Rank) -> Iterator[list[Starter]]:
    """One function for each worker that there is room for, which starts or replaces it."""
    if ray_address is not None:
        with _ray_cluster(ray_address, device) as found:
            yield found
    elif len(devices := _devices(device, rank)) == 1:
        yield [partial(_ThisProcess, *devices)]
    else:
        threads = max(1, torch.get_num_threads() // len(devices))
        yield [partial(_OwnProcess, name, threads) for name in devices]


def _devices(device: str, rank: Rank) -> list[str]:
    gpus = torch.cuda.device_count()
    if device == "all":
        return [f"cuda:{index}" for index in range(gpus)] or ["cpu"]
    if rank.ranks > 1 and device in ("auto", "cuda") and gpus:
        return [f"cuda:{rank.local % gpus}"]  # Slurm may show each rank only its own GPU
    return [str(resolve_device(name.strip())) for name in device.split(",")]


class _ThisProcess:
    def __init__(self, device: str) -> None:
        self._device = device

    def submit(self, job: Job, stretch: Stretch, progress: Progress) -> Future[Report]:
        future: Future[Report] = Future()
        future.set_result(encode_shards(job, self._device, stretch, progress))
        return future

    def result(self, future: Future[Report]) -> Report:
        return future.result()

    def stop(self) -> None:
        pass


class _OwnProcess:
    def __init__(self, device: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._device, (self._far_end, self._lifeline) = device, context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(1, context, _prepare_process, (self._far_end, threads))
        self._last: Future[Report] | None = None

    def submit(self, job: Job, stretch: Stretch, progress: Progress) -> Future[Report]:
        try:
            self._last = self._pool.submit(encode_shards, job, self._device, stretch)
        except BrokenProcessPool as error:  # it died while it was idle
            self._last = Future()
            self._last.set_exception(error)
        return self._last

    def result(self, future: Future[Report]) -> Report:
        try:
            return future.result()
        except BrokenProcessPool as error:
            raise WorkerLostError(f"the process for {self._device} was killed, or crashed") from error

    def stop(self) -> None:
        if self._last is not None and self._last.done():
            with suppress(BrokenProcessPool):
                self._pool.submit(_dismiss_readers)
        else:
            self._lifeline.close()
        self._pool.shutdown()
        self._lifeline.close()
        self._far_end.close()


def _prepare_process(lifeline: Connection, threads: int) -> None:
    """The process ends when the command lets go of it or is killed, and so never keeps a GPU."""

    def end_with_the_command() -> None:
        lifeline.poll(None)
        for reader in multiprocessing.active_children():
            reader.terminate()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_command, daemon=True).start()
    torch.set_num_threads(threads)


def _dismiss_readers() -> None:
    """A process waits for its children as it ends, and those that read for a GPU idle for a while."""
    if loky := sys.modules.get("loky"):
        loky.get_reusable_executor(reuse=True).shutdown()


@contextmanager
def _ray_cluster(address: str, device: str) -> Iterator[list[Starter]]:
    try:
        import ray
    except ImportError as error:
        raise ImportError("--ray needs Ray: in the checkout, pip install '.[ray]'") from error
    if device not in ("auto", "all", "cpu", "cuda"):
        raise ValueError(f"Ray chooses the GPUs, so --device must be auto, cpu or cuda, not {device}")
    with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield [partial(_RayActor, **needs) for needs in ray_needs(nodes, device)]


def ray_needs(nodes: list[dict[str, float]], device: str) -> list[dict[str, int]]:
    """What each worker reserves: a GPU with its share of the cores that read for it, or else one core."""
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if device == "cpu" or (device != "cuda" and not with_gpus):
        needs = [{"num_gpus": 0, "num_cpus": 1}] * sum(int(node.get("CPU", 0)) for node in nodes)
    else:
        # Equal needs let any worker be replaced on any node.
        cores = min((int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus), default=0)
        needs = [{"num_gpus": 1, "num_cpus": cores}] * sum(int(node["GPU"]) for node in with_gpus)
    if not needs:
        raise ValueError(f"the Ray cluster has no {'GPU' if device == 'cuda' else 'CPU'} to work on")
    return needs


class _RayActor:
    """An actor, because Ray may give a process that runs plain tasks another GPU for each."""

    def __init__(self, num_gpus: int, num_cpus: int) -> None:
        import ray

        self._device = "cuda" if num_gpus else "cpu"
        self._actor = ray.remote(num_gpus=num_gpus, num_cpus=num_cpus)(ShardEncoder).remote()

    def submit(self, job: Job, stretch: Stretch, progress: Progress) -> Future[Report]:
        return self._actor.encode.remote(job, self._device, stretch).future()

    def result(self, future: Future[Report]) -> Report:
        from ray.exceptions import RayError, RayTaskError

        try:
            return future.result()
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            raise WorkerLostError(" ".join(str(error).split())) from error

    def stop(self) -> None:
        import ray

        ray.kill(self._actor)


class ShardEncoder:
    """The body of a Ray actor."""

    def encode(self, job: Job, *arguments: Any) -> Report:
        if not job.folder.path.is_dir():
            raise ValueError(f"a Ray worker cannot see {job.folder.path}; all nodes must share the files")
        return encode_shards(job, *arguments)
