"""Decoding pictures ahead of the code that describes them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, TypeAlias

import torch

from gpuenc.arrays import Array
from gpuenc.errors import ItemError
from gpuenc.features.pictures import Numbered, prepare
from gpuenc.threads import map_ahead

OnError: TypeAlias = Callable[[int, ItemError], None] | None

PIXELS_PER_TASK = 2**20
MAX_TASK = 32


def read_ahead(
    items: Sequence[Any], indices: Sequence[int], grey: bool, max_side: int | None, on_error: OnError
) -> Generator[Numbered, None, None]:
    """The pictures at `indices`, in that order. A bad one goes to `on_error`, or is raised."""
    size = 1

    def tasks() -> Iterator[list[tuple[int, Any]]]:
        waiting = iter(indices)
        while task := [(index, items[index]) for index in islice(waiting, size)]:
            yield task

    read = partial(_read, grey=grey, max_side=max_side)
    # Another thread would not wait for the caller's CUDA stream, which may still be writing the pixels.
    on_gpu = any(isinstance(item, torch.Tensor) and item.is_cuda for item in items)
    results = (
        (read(task) for task in tasks()) if on_gpu else map_ahead(read, tasks(), torch.get_num_threads())
    )
    with closing(results):
        for index, picture in chain.from_iterable(results):
            if not isinstance(picture, ItemError):
                size = min(MAX_TASK, 1 + PIXELS_PER_TASK // (picture.shape[0] * picture.shape[1]))
                yield index, picture
            elif on_error is None:
                raise picture
            else:
                on_error(index, picture)


def _read(
    task: list[tuple[int, Any]], grey: bool, max_side: int | None
) -> list[tuple[int, Array | ItemError]]:
    pictures: list[tuple[int, Array | ItemError]] = []
    for index, item in task:
        try:
            pictures.append((index, prepare(item, index, grey, max_side)))
        except ItemError as error:
            pictures.append((index, error))
    return pictures
