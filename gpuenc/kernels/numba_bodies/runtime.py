"""Compiling serial functions, and running them on as many threads as torch uses.

Numba's own `parallel=True` would change torch's thread count and kill forked DataLoader workers.
"""

import contextlib
import inspect
import math
import zlib
from collections.abc import Callable, Hashable, Iterable
from ctypes import addressof, c_char
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import numba
import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import Segments
from gpuenc.kernels.numba_bodies.team import on_team

type Float = Any  # a number of the data's type in compiled code, where Python's float would mean float64
type Constant = Annotated[int, "known when compiling, as the length of a vector must be"]

# Compiled code never allocates, so its arrays need no reference counts (_nrt).
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "nsz"}, "no_cfunc_wrapper": True, "_nrt": False}
_SOURCES = [*sorted(Path(__file__).parent.rglob("*.py")), Path(__file__).parents[1] / "layout.py"]
_REVISION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
MAX_IDLE = 2**22  # bytes of scratch that a kernel may keep
_idle_scratch: dict[Callable[..., None], tuple[Hashable, tuple[Any, ...]]] = {}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk where possible."""
    function.__qualname__ += f"_{_REVISION:x}"  # Numba alone would miss changes to helpers in other files
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call.

    Numba would compile it again for each constant that it is passed. Only a `Constant` parameter needs that.
    """
    compiled = numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    kept = [parameter.annotation is Constant for parameter in inspect.signature(function).parameters.values()]
    typed_for = compiled.get_call_template

    def typed_loosely(kinds: Any, keywords: Any) -> Any:
        return typed_for(
            [k if keep else numba.types.unliteral(k) for k, keep in zip(kinds, kept, strict=True)], keywords
        )

    compiled.get_call_template = typed_loosely
    return compiled


def view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def row_order(segments: Segments, rows: int) -> np.ndarray:
    return np.arange(rows) if segments.order is None else view(segments.order)


def blank(*shape: int, dtype: Any = np.float32, zeroed: bool = True) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = (np.zeros if zeroed else np.empty)(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-addressof(c_char.from_buffer(memory.data)) % 64)


def aligned(array: np.ndarray) -> np.ndarray:
    return padded(array, 1)


def padded(array: np.ndarray, multiple: int, fill: float = 0) -> np.ndarray:
    """An aligned copy whose last axis is extended to a multiple."""
    width = array.shape[-1]
    result = blank(*array.shape[:-1], width + -width % multiple, dtype=array.dtype)
    result[..., :width], result[..., width:] = array, fill
    return result


def even_spans(count: int, pieces: int) -> list[tuple[int, int]]:
    return list(pairwise(count * piece // pieces for piece in range(pieces + 1)))


def spans(count: int, smallest: int) -> list[tuple[int, int]]:
    """Cut range(count) into a few (start, stop) pairs for each thread, none much under `smallest`."""
    threads = torch.get_num_threads()
    if threads == 1 or count < 4 * threads * smallest:
        return even_spans(count, max(1, min(count // smallest, threads)))
    # Rows differ in cost, so the spans shrink towards the end, and no thread is left with a long one.
    cuts, smallest = [0], max(smallest, count // (32 * threads))
    while (left := count - cuts[-1]) >= 2 * smallest:
        cuts.append(cuts[-1] + max(smallest, left // (2 * threads)))
    return list(pairwise([*cuts, count]))


def run(
    function: Callable[..., None],
    tasks: Iterable[tuple[Any, ...]],
    *shared: Any,
    scratch: Callable[[], tuple[Any, ...]] = tuple,
    reuse_for: Hashable = None,
    on_threads: Callable[[Callable[[], None]], None] = on_team,
) -> None:
    """Call `function(*task, *shared, *scratch())` for every task, with one scratch for each thread.

    A lone task's scratch serves the next call with the same `reuse_for`, since making it can take longer.
    """
    queue = list(tasks)
    if len(queue) == 1 and reuse_for is not None:
        purpose, private = _idle_scratch.pop(function, (None, ()))
        private = private if purpose == reuse_for else scratch()
        function(*queue[0], *shared, *private)
        if purpose == reuse_for or _bytes_in(private) <= MAX_IDLE:
            _idle_scratch[function] = reuse_for, private
        return
    remaining = iter(queue)

    def drain() -> None:
        try:
            private = None
            for task in remaining:
                private = private or scratch()
                function(*task, *shared, *private)
        finally:
            queue.clear()  # an interrupt stops the other threads after their current task

    if len(queue) > 1 and torch.get_num_threads() > 1:
        on_threads(drain)
    else:
        drain()


def _bytes_in(arrays: Any) -> int:
    return sum(map(_bytes_in, arrays)) if isinstance(arrays, tuple) else arrays.nbytes


class Latest[T]:
    """Keeps the tables made from one codebook, since calls come in long runs with the same one."""

    _kept: tuple[Any, T] | None = None

    def get(self, make: Callable[[], T], arrays: Iterable[np.ndarray], *settings: Any) -> T:
        key = settings, [(array.shape, array.tobytes()) for array in arrays]
        if (kept := self._kept) is None or kept[0] != key:
            self._kept = kept = key, make()
        return kept[1]
