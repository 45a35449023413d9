"""Running a function on torch's own threads.

After each of torch's operations its OpenMP threads spin for some milliseconds. Other threads would have
to fight them for the cores, and a short call would get no more than one.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def on_team(work: Callable[[], None]) -> None:
    """Call `work` once on each of torch's threads, of which the caller's is one."""
    threads, errors = torch.get_num_threads(), []
    if (openmp := _openmp()) is None:
        on_new_threads(work)
        return

    def guarded(_: object) -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    task, start, end = _Task(guarded), openmp.GOMP_parallel_start, openmp.GOMP_parallel_end
    try:
        start(task, None, threads)  # a smaller team would make OpenMP end its other threads
        work()
    finally:
        end()
    if errors:
        raise errors[0]


def on_new_threads(work: Callable[[], None]) -> None:
    """The same on threads that end with it, and so leave the cores to whichever library runs next."""
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads, "gpuenc") as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
    for other in others:
        other.result()


@cache
def _openmp() -> ctypes.CDLL | None:
    """A process may hold several OpenMPs, so this looks among torch's own dependencies. Windows cannot."""
    with suppress(OSError):
        library = ctypes.CDLL(torch._C.__file__)
        return library if hasattr(library, "GOMP_parallel_start") else None
    return None
