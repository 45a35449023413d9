"""Reading items ahead of the code that describes them."""

import multiprocessing
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from gpuenc.arrays import device_of
from gpuenc.errors import ItemError
from gpuenc.features.items import LazyItems, without_label
from gpuenc.features.pictures import Numbered, prepare
from gpuenc.io.images import read_each, read_file
from gpuenc.io.items import SOURCES
from gpuenc.threads import map_ahead, map_ahead_in_processes

type OnError = Callable[[int, ItemError], None] | None

VALUES_PER_TASK = 2**20
MAX_TASK = 32
MANY_FILES = 2000  # enough to pay for starting processes


def pictures_ahead(
    items: Sequence[Any],
    indices: Iterable[int],
    grey: bool,
    max_side: int | None,
    on_error: OnError,
    device: torch.device,
) -> Generator[Numbered, None, None]:
    """The pictures at `indices`, in that order, for work on `device`."""
    workers = torch.get_num_threads()
    if not _needs_processes(items, device):
        return read_ahead(items, indices, partial(prepare, grey=grey, max_side=max_side), on_error, workers)
    read = partial(read_file, folder=Path.cwd(), grey=grey, max_side=max_side)
    return read_ahead(items, indices, read, on_error, max(1, workers - 2), map_ahead_in_processes)


def read_ahead(
    items: Sequence[Any],
    indices: Iterable[int],
    read_one: Callable[[Any, int], Any],
    on_error: OnError,
    workers: int,
    mapper: Callable[..., Generator[Any, None, None]] = map_ahead,
) -> Generator[Numbered, None, None]:
    """`read_one(item, index)` in the order of `indices`. A bad item is raised, or handed over."""
    size, read = 1, partial(read_each, read_one)

    def tasks() -> Iterator[list[tuple[int, Any]]]:
        # Items are fetched in the caller's thread: a data set may share one file handle among them.
        waiting = map(int, indices)
        while task := [(index, items[index]) for index in islice(waiting, size)]:
            yield task

    # Another thread would not wait for the caller's CUDA stream, which may still be writing the values.
    # A lone item is not worth starting one.
    here = len(items) == 1 or _on_a_gpu(items)
    results = (read(task) for task in tasks()) if here else mapper(read, tasks(), workers)
    with closing(results):
        for index, loaded in chain.from_iterable(results):
            if not isinstance(loaded, ItemError):
                size = min(MAX_TASK, 1 + VALUES_PER_TASK // max(1, loaded.shape[0] * loaded.shape[1]))
                yield index, loaded
            elif on_error is None:
                raise loaded
            else:
                on_error(index, loaded)


def _on_a_gpu(items: Sequence[Any]) -> bool:
    if not torch.cuda.is_initialized():
        return False
    known = islice(items, 1) if isinstance(items, LazyItems) else items
    return any((device := device_of(without_label(item))) and device.type == "cuda" for item in known)


def _needs_processes(items: Sequence[Any], device: torch.device) -> bool:
    """Threads that share the GIL decode about 2,000 small files a second, which starves a GPU."""
    if device.type != "cuda" or len(items) < MANY_FILES or isinstance(items, LazyItems):
        return False
    return all(isinstance(item, SOURCES) for item in items) and not multiprocessing.current_process().daemon
