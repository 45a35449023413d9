"""The boundary between users' arrays and the tensors that gpuenc computes with."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpuenc.operators import guard

Array = Tensor | np.ndarray  # a plain union, for `isinstance`
type Device = str | torch.device

MAX_MAGNITUDE = 1e15  # sums of larger values' squares could overflow float32
MIN_COPY = 2**22  # bytes that are worth a thread
MAX_PINNED = 2**27  # bytes; torch keeps pinned buffers for reuse, so huge ones would stay locked


def resolve_device(device: Device, data: Any = None) -> torch.device:
    """Turn a `device` parameter into a device. "auto" is the GPU that holds `data`, or else the best one."""
    if device == "auto":
        home = device_of(data)
        if home is not None and home.type == "cuda":
            return home
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device '{device}' was asked for, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(device)


def device_of(data: Any) -> torch.device | None:
    """The device of a tensor, a list of tensors or `Descriptors`; None for anything else."""
    if isinstance(data, list | tuple) and data:
        data = data[0]
    device = getattr(data, "device", None)
    return device if isinstance(device, torch.device) else None


def like(result: Tensor, given: Any) -> Any:
    """Return `result` in the caller's terms: a tensor on the device of `given`, or else a NumPy array."""
    device = device_of(given)
    return to_numpy(result) if device is None else result.to(device)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def share(data: Any) -> Tensor:
    """View an array as a tensor of its own type, with a copy only where torch cannot describe its layout."""
    if isinstance(data, Tensor):
        return data
    if isinstance(data, list | tuple) and data and all(isinstance(row, Tensor) for row in data):
        return torch.stack(list(data))
    if is_compiling():  # the compiler has already made a tensor of any array
        return torch.as_tensor(data)
    if hasattr(data, "toarray"):
        raise TypeError("sparse matrices are not supported: pass `matrix.toarray()`")
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected an array of real numbers, not one of {array.dtype}")
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch would warn of a write, which gpuenc never makes to its input
        layout = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=array))
    return torch.from_numpy(array)


def send(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Put an array on `device`. An upload does not wait for the work already queued there."""
    tensor = share(data)
    # Only a private pinned copy is safe in flight: the caller may overwrite memory that they pinned.
    upload = device.type == "cuda" and tensor.is_cpu and not is_compiling()
    upload = upload and tensor.nbytes <= MAX_PINNED and not tensor.is_pinned()
    if upload:
        tensor = tensor.contiguous().pin_memory()
    if tensor.device != device:
        tensor = tensor.to(device, non_blocking=upload)
    return tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)


def send_joined(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """`send` for flat arrays of one type, end to end. They are joined where the upload will read them."""
    size = sum(map(len, parts))
    if device.type != "cuda" or size * parts[0].itemsize > MAX_PINNED:
        return send(np.concatenate(parts), device)
    pinned = torch.empty(size, dtype=getattr(torch, parts[0].dtype.name), device="cpu", pin_memory=True)
    np.concatenate(parts, out=pinned.numpy())
    return pinned.to(device, non_blocking=True)


def even_offsets(count: int, length: int, device: Device) -> Tensor:
    """(count + 1,) offsets of consecutive runs of one length."""
    if is_compiling() or length == 0:  # a step can be neither a symbol nor zero
        return torch.arange(count + 1, device=device) * length
    return torch.arange(0, (count + 1) * length, length, device=device)


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`. On the host NumPy makes it, and asks for huge pages, which are much faster to fill."""
    if device.type != "cpu" or is_compiling():
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, torch.empty(0, dtype=dtype, device=device).numpy().dtype))


def download_ahead[T](batches: Iterable[tuple[T, Tensor]]) -> Iterator[tuple[T, Tensor]]:
    """Bring tagged tensors to the host, each while the GPU already works on the next."""
    in_flight: deque[tuple[T, Tensor, torch.Event]] = deque()

    def arrived() -> tuple[T, Tensor]:
        tag, copy, done = in_flight.popleft()
        done.synchronize()
        return tag, copy

    for tag, tensor in batches:
        if not tensor.is_cuda:
            yield tag, tensor
            continue
        stream = torch.cuda.Stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            in_flight.append((tag, tensor.to("cpu", non_blocking=True), stream.record_event()))
        tensor.record_stream(stream)
        if len(in_flight) > 1:
            yield arrived()
    while in_flight:
        yield arrived()


def filled_with(array: np.ndarray, batches: Iterable[Tensor]) -> np.ndarray:
    """The start of `array`, with the batches in it. Threads copy each while the next is computed.

    One thread could not touch fresh memory as fast as a GPU makes vectors. torch's own would hold up
    the caller, and spin after each copy.
    """
    workers, filled = max(1, torch.get_num_threads() // 2), 0
    with ThreadPoolExecutor(workers) as pool:
        copying: Iterable[None] = ()
        for batch in batches:
            list(copying)
            parts = min(workers, 1 + batch.nbytes // MIN_COPY)
            mapper: Callable[..., Iterable[None]] = pool.map if batch.nbytes >= MIN_COPY else map
            pair = array[filled : filled + len(batch)], to_numpy(batch)
            copying = mapper(np.copyto, *(np.array_split(rows, parts) for rows in pair))
            filled += len(batch)
        list(copying)
    return array[:filled]


def fetch_later(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Each tensor's `tolist`, which waits for them alone, and not for work that a GPU is given meanwhile."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[Any]:
        done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


def as_float(data: Any, device: torch.device | None = None) -> Tensor:
    """A contiguous tensor to compute with: float64 stays float64, and every other type becomes float32."""
    tensor = share(data)
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return send(tensor, device or tensor.device, dtype).contiguous()


def as_rows(data: Any, device: torch.device | None = None, width: int | None = None) -> Tensor:
    """A finite (N, D) matrix to compute with, where D is `width` if that is given."""
    rows = as_float(data, device)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(f"expected a matrix with one row for each sample, not shape {tuple(rows.shape)}")
    if width is not None and rows.shape[1] != width:
        raise ValueError(f"the rows have shape {tuple(rows.shape)}, but the model takes shape (N, {width})")
    return _check_rows(rows)


@guard
def _check_rows(rows: Tensor) -> None:
    if fault := first_bad_row(rows):
        raise ValueError(f"row {fault[0]} holds {fault[1]}")


def first_bad_row(rows: Tensor) -> tuple[int, str] | None:
    """The first row that cannot be computed with, and what it holds."""
    if _within(rows, MAX_MAGNITUDE):
        return None
    rows = rows.detach()
    magnitudes = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1))
    row = int((~(magnitudes <= MAX_MAGNITUDE)).nonzero()[0])
    return row, f"a value beyond ±{MAX_MAGNITUDE:g}" if magnitudes[row].isfinite() else "NaN or infinity"


def _within(values: Tensor, limit: float) -> bool:
    """In one pass, and with one wait for a GPU. NaN is not within any limit."""
    if values.numel() == 0:
        return True
    if values.is_cuda:  # one launch; a CPU is much slower at this norm than at the extremes
        return torch.linalg.vector_norm(_constant(values), torch.inf).item() <= limit
    return all(abs(end) <= limit for end in extremes(values))


def extremes(*tensors: Tensor) -> list[float]:
    """The least and the greatest value of each tensor in turn, with one wait for a GPU."""
    return torch.stack([end for tensor in tensors for end in _constant(tensor).aminmax()]).tolist()


def _constant(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def as_shaped(name: str, data: Any, shape: tuple[int, ...], rows: Tensor) -> Tensor:
    """A finite parameter of a known shape, with the device and type of the `rows` that it goes with."""
    return send(_check_finite(typed_as(name, data, shape, rows), name), rows.device).contiguous()


def typed_as(name: str, data: Any, shape: tuple[int, ...], rows: Tensor) -> Tensor:
    """The same on its own device, and with its values unchecked."""
    tensor = share(data)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for descriptors of shape {tuple(rows.shape)}, "
            f"not {tuple(tensor.shape)}"
        )
    return tensor if tensor.dtype == rows.dtype else tensor.to(rows.dtype)


@guard
def _check_finite(tensor: Tensor, name: str) -> None:
    if not _within(tensor, sys.float_info.max):
        raise ValueError(f"{name} holds NaN or infinity")
