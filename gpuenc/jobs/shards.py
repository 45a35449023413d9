"""The one function that turns items into shards, whether in this process, on a rank or on a Ray worker."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuenc.arrays import resolve_device
from gpuenc.io.datasets import Dataset
from gpuenc.io.manifest import file_fingerprint
from gpuenc.io.models import load
from gpuenc.io.shard import ShardWriter
from gpuenc.io.shard_folder import ShardFolder
from gpuenc.io.stamps import stamp
from gpuenc.jobs.apply import Batch, encode_batches
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.resume import lacking
from gpuenc.threads import map_ahead

type Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Job:
    model: Path
    folder: ShardFolder


class Stretch(NamedTuple):
    """Some shards to encode in one stream, and all their items."""

    numbers: list[int]
    data: Dataset


class Report(NamedTuple):
    """`busy` are the shards that another process is writing."""

    busy: list[int]
    skipped: dict[str, str]
    warnings: list[str]


class _Target(NamedTuple):
    """A shard in the making. `places` are those among its ids that are to be encoded, from `items`."""

    number: int
    writer: ShardWriter
    places: np.ndarray
    items: list[Any]


# Places, vectors and stamps for a shard, or None when it has had them all.
type _Piece = tuple[_Target, tuple[np.ndarray, np.ndarray, np.ndarray] | None]


class _Recorder(Monitor):
    """Keeps what there is to say for the report, since a worker's terminal is not the user's."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def say(self, message: str) -> None:
        pass

    @contextmanager
    def stage(self, title: str) -> Iterator[Progress]:
        yield self._progress


def encode_shards(job: Job, device: str, stretch: Stretch, progress: Progress = lambda *_: None) -> Report:
    """Write the shards that are missing, and try again the items that the finished ones lack.

    It is safe to call at any time, from any number of processes. An empty stretch only loads the model.
    """
    model, recorder = _model(job.model, job.folder.manifest.model, device), _Recorder(progress)
    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        if (chosen := resolve_device(device)).type == "cuda":  # or else every worker would start up GPU 0
            stack.enter_context(torch.cuda.device(chosen))
        claim = stack.enter_context(job.folder.claims())
        busy = [number for number in stretch.numbers if not claim(number)]
        targets, data = _plan(job.folder, stretch, set(busy))
        for target in targets:
            stack.callback(target.writer.discard)
        if targets:
            batches = stack.enter_context(closing(encode_batches(model, data, recorder)))
            busy += _write(job.folder, targets, batches, recorder.skipped)
    return Report(busy, recorder.skipped, [str(warning.message) for warning in caught])


@lru_cache(maxsize=1)
def _model(path: Path, fingerprint: str, device: str) -> Any:
    model = load(path, device=device)
    if file_fingerprint(path) != fingerprint:
        raise ValueError(f"{path} has changed since the command started")
    return model


def _plan(folder: ShardFolder, stretch: Stretch, busy: set[int]) -> tuple[list[_Target], Dataset]:
    """The shards that need work, and the items to encode for them."""
    targets, wanted, stop = [], [], 0
    for number in stretch.numbers:
        start, stop = stop, stop + len(folder.manifest.places(number))
        if number in busy:
            continue
        part = stretch.data.take(range(start, stop))
        old = folder.shard(number) if folder.has(number) else None
        if old is not None and old.read_ids() is None:
            old.restore_ids(part.ids)
        if places := range(len(part)) if old is None else lacking(old, part):
            writer = ShardWriter(folder.path, number, folder.manifest, part.ids, old)
            targets.append(_Target(number, writer, np.array(places), part.take(places).items))
            wanted += [start + place for place in places]
    return targets, stretch.data.take(wanted)


def _write(
    folder: ShardFolder, targets: Sequence[_Target], batches: Iterator[Batch], reasons: dict[str, str]
) -> list[int]:
    """Stamp, write and sync, each on its own thread, while this one encodes. Returns shards to do again."""

    def write(piece: _Piece) -> _Target | None:
        target, rows = piece
        if rows is None:
            return target
        target.writer.add(*rows)
        return None

    def commit(target: _Target) -> list[int]:
        try:
            target.writer.commit(reasons)
        except FileNotFoundError:  # where locks do not work, another process may take a draft for stale
            if not folder.path.is_dir():
                raise
            return [target.number]
        return []

    with (
        closing(map_ahead(stamp, (target.items for target in targets), 1)) as stamps,
        closing(map_ahead(write, _pieces(folder, targets, stamps, batches), 1)) as full,
        closing(map_ahead(commit, filter(None, full), 1)) as committed,
    ):
        return [number for lost in committed for number in lost]


def _pieces(
    folder: ShardFolder, targets: Sequence[_Target], stamps: Iterator[np.ndarray], batches: Iterator[Batch]
) -> Iterator[_Piece]:
    """Cut the batches at the borders of the shards."""
    stop, batch = 0, None
    for target, sources in zip(targets, stamps, strict=True):
        start, stop = stop, stop + len(target.places)
        if start == 0:
            batch = next(batches, None)
            folder.begin()  # only now, so that a model that cannot encode this data leaves the folder free
        while batch is not None:
            places, vectors = batch
            if cut := int(places.searchsorted(stop)):
                rows = places[:cut] - start
                yield target, (target.places[rows], vectors[:cut], sources[rows])
            if cut < len(places):
                batch = places[cut:], vectors[cut:]
                break
            batch = next(batches, None)
        yield target, None
