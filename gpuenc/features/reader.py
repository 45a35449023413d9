"""Decoding pictures ahead of the code that describes them."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

from gpuenc.arrays import Array
from gpuenc.errors import ItemError
from gpuenc.features.pictures import prepare

OnError: TypeAlias = Callable[[int, ItemError], None] | None

PIXELS_PER_TASK = 2**20
MAX_TASK = 32


def read_ahead(
    items: Sequence[Any], indices: Sequence[int], grey: bool, max_side: int | None, on_error: OnError
) -> Generator[tuple[int, Array], None, None]:
    """The pictures at `indices`, in that order. A bad one goes to `on_error`, or is raised."""
    workers = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="gpuenc-read")
    pending: deque[Future[list[tuple[int, Array | ItemError]]]] = deque()
    submitted, task_size = 0, 1
    try:
        while pending or submitted < len(indices):
            while len(pending) < 2 * workers and submitted < len(indices):
                task = [(index, items[index]) for index in indices[submitted : submitted + task_size]]
                pending.append(pool.submit(_read, task, grey, max_side))
                submitted += len(task)
            for index, picture in pending.popleft().result():
                if not isinstance(picture, ItemError):
                    task_size = min(MAX_TASK, 1 + PIXELS_PER_TASK // (picture.shape[0] * picture.shape[1]))
                    yield index, picture
                elif on_error is None:
                    raise picture
                else:
                    on_error(index, picture)
    finally:
        pool.shutdown(cancel_futures=True)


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
