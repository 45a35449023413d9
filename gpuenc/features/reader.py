"""Decoding pictures ahead of the code that describes them."""

import multiprocessing
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import torch

from gpuenc.errors import ItemError
from gpuenc.features.pictures import Numbered, prepare
from gpuenc.io.images import read_each, read_file
from gpuenc.threads import map_ahead, map_ahead_in_processes

OnError: TypeAlias = Callable[[int, ItemError], None] | None

PIXELS_PER_TASK = 2**20
MAX_TASK = 32
MANY_FILES = 2000  # enough to pay for starting processes


def read_ahead(
    items: Sequence[Any],
    indices: Sequence[int],
    grey: bool,
    max_side: int | None,
    on_error: OnError,
    device: torch.device,
) -> Generator[Numbered, None, None]:
    """The pictures at `indices`, in that order, for work on `device`. A bad one is raised, or handed over."""
    size, workers = 1, torch.get_num_threads()

    def tasks() -> Iterator[list[tuple[int, Any]]]:
        waiting = iter(indices)
        while task := [(index, items[index]) for index in islice(waiting, size)]:
            yield task

    in_processes = _needs_processes(items, device)
    read_one: Any = partial(read_file, folder=Path.cwd()) if in_processes else prepare
    read = partial(read_each, partial(read_one, grey=grey, max_side=max_side))
    if any(isinstance(item, torch.Tensor) and item.is_cuda for item in items):
        # Another thread would not wait for the caller's CUDA stream, which may still be writing the pixels.
        results: Generator[Any, None, None] = (read(task) for task in tasks())
    elif in_processes:
        results = map_ahead_in_processes(read, tasks(), max(1, workers - 2))
    else:
        results = map_ahead(read, tasks(), workers)
    with closing(results):
        for index, picture in chain.from_iterable(results):
            if not isinstance(picture, ItemError):
                size = min(MAX_TASK, 1 + PIXELS_PER_TASK // (picture.shape[0] * picture.shape[1]))
                yield index, picture
            elif on_error is None:
                raise picture
            else:
                on_error(index, picture)


def _needs_processes(items: Sequence[Any], device: torch.device) -> bool:
    """Threads that share the GIL decode about 2,000 small files a second, which starves a GPU."""
    files = len(items) >= MANY_FILES and all(isinstance(item, str | os.PathLike) for item in items)
    return files and device.type == "cuda" and not multiprocessing.current_process().daemon
