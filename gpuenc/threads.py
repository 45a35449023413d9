"""Working on later items in threads while the caller takes the earlier ones."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], tasks: Iterable[T], workers: int) -> Generator[R, None, None]:
    """`map` in order, at most two tasks ahead for each worker. Within a task, torch and Numba are serial."""
    pool = ThreadPoolExecutor(workers, "gpuenc", initializer=_run_serially)
    pending: deque[Future[R]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(copy_context().run, function, task))  # carries `use_backend` along
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _run_serially() -> None:
    """OpenMP's limit binds this thread alone, whereas `torch.set_num_threads` is global."""
    torch.get_num_threads()  # on its first call in a thread, torch would overwrite the limit
    _openmp().limit(limits=1)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
