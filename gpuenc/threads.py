"""Working on later items while the caller takes the earlier ones."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


def map_ahead[T, R](function: Callable[[T], R], tasks: Iterable[T], workers: int) -> Generator[R, None, None]:
    """`map` in order, at most two tasks ahead for each worker. Within a task, torch and Numba are serial."""
    with ThreadPoolExecutor(workers, "gpuenc", initializer=_run_serially) as pool:
        # The context carries `use_backend` along.
        yield from _in_order((pool.submit(copy_context().run, function, task) for task in tasks), 2 * workers)


def map_ahead_in_processes[T, R](
    function: Callable[[T], R], tasks: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """The same for work that holds the GIL. loky's workers are not forked, and need no `__main__` guard."""
    from loky import get_reusable_executor

    pool = get_reusable_executor(workers)
    yield from _in_order((pool.submit(function, task) for task in tasks), 4 * workers)


def _in_order[R](futures: Iterable[Future[R]], ahead: int) -> Generator[R, None, None]:
    pending: deque[Future[R]] = deque()
    try:
        for future in futures:
            pending.append(future)
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _run_serially() -> None:
    """OpenMP's limit binds this thread alone, whereas `torch.set_num_threads` is global."""
    torch.get_num_threads()  # on its first call in a thread, torch would overwrite the limit
    _openmp().limit(limits=1)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
