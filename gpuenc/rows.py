"""Users' rows, checked and read in blocks, so that one loop serves matrices of any size."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import first_bad_row, large_empty, send, share
from gpuenc.threads import map_ahead

type FindFault = Callable[[Tensor], tuple[int, str] | None]

BLOCK_VALUES = 2**23  # on a CPU; a GPU takes four times as many
HELD_BLOCK_VALUES = 2**28  # where a block is only a view, this bounds what is computed from it
MAX_COPY = 2**31  # bytes that the converted copy of an array in host memory may take
MAX_LOAD = 2**27  # the same for rows on disk, which their owner has chosen not to load
GPU_SHARE = 0.5  # of its memory, which rows from anywhere may take


class Rows:
    """An (N, D) matrix that arrives on `device` in contiguous blocks: float64 if it is, and else float32.

    The source is an array, a tensor, a memory map, or lazy rows: any object with a `shape` and a NumPy
    `dtype` that gives arrays for slices and for rising index arrays. Values are checked when first read.
    """

    def __init__(self, data: Any, device: torch.device, find_fault: FindFault = first_bad_row) -> None:
        self._source, self.device = _as_source(data), device
        self.shape = _matrix_shape(self._source)
        wide = str(self._source.dtype) in ("torch.float64", "float64", ">f8")
        self.dtype = torch.float64 if wide else torch.float32
        self._find_fault: FindFault | None = find_fault
        self._change: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, rows: "Rows | Tensor") -> "Rows":
        return rows if isinstance(rows, Rows) else cls(rows, rows.device)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def held(self) -> bool:
        """Whether a pass costs no reading, converting or uploading."""
        x = self._source
        if not isinstance(x, Tensor) or self._change:
            return False
        on_device = x.device.type == self.device.type and self.device.index in (None, x.device.index)
        return on_device and x.dtype == self.dtype and x.is_contiguous()

    @property
    def on_gpu(self) -> bool:
        """Whether a pass is only queued, so that one more costs the host next to nothing."""
        return self.device.type == "cuda" and self.held

    @property
    def is_array(self) -> bool:
        """Whether the source takes any index, as `columns` needs. Lazy rows do not."""
        return isinstance(self._source, Tensor | np.ndarray)

    @property
    def template(self) -> Tensor:
        """A tensor with the shape, type and device of these rows, which takes no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """One pass, in order: each block with its place. No rows give one empty block."""
        values = HELD_BLOCK_VALUES if self.held else BLOCK_VALUES * (4 if self.device.type == "cuda" else 1)
        size = max(values // self.shape[1], 1)
        places = [slice(start, min(start + size, len(self))) for start in range(0, max(len(self), 1), size)]
        if self.held or len(places) == 1:
            yield from ((place, self._read(place)) for place in places)
        else:
            yield from self.read_ahead(places)
        self._find_fault = None

    def read_ahead[Index: (slice, np.ndarray)](
        self, places: Iterable[Index]
    ) -> Iterator[tuple[Index, Tensor]]:
        """The rows at each slice or rising index array. A thread reads on while the caller computes."""
        if isinstance(self._source, Tensor) and self._source.is_cuda:
            yield from ((place, self._read(place)) for place in places)
            return
        uploads = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        def read(place: Index) -> tuple[Index, Tensor]:
            if uploads is None:
                return place, self._read(place, ahead=True)
            with torch.cuda.stream(uploads):
                block = self._read(place)
            uploads.synchronize()
            return place, block

        with closing(map_ahead(read, places, workers=1)) as blocks:
            for place, block in blocks:
                if uploads is not None:
                    work = torch.cuda.current_stream(self.device)
                    work.synchronize()  # or else blocks would pile up behind a busy GPU
                    block.record_stream(work)
                yield place, block

    def take(self, indices: Any) -> Tensor:
        """Some rows, in any order."""
        indices = np.asarray(indices, np.int64)
        if self.is_array:
            return self._read(indices)
        rising, order = np.unique(indices, return_inverse=True)
        return self._read(rising)[send(order, self.device)]

    def columns(self, strip: slice, dtype: torch.dtype) -> Tensor:
        """Some columns as they are stored, unchecked and unchanged."""
        return send(self._source[:, strip], self.device, dtype)

    def apply(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Join the results for each block, which have one row for each of its rows, where the source lies."""
        home = self._source.device if isinstance(self._source, Tensor) else torch.device("cpu")
        return self._join(function, home)

    def whole(self) -> Tensor:
        """All rows at once, whatever that takes."""
        on_gpu = isinstance(self._source, Tensor) and self._source.is_cuda
        if on_gpu or (self.is_array and self.device.type == "cpu"):  # no copy is made unless it is needed
            return self._read(slice(0, len(self)))
        return self._join(lambda block: block, self.device)

    def kept(self) -> Self:
        """For many passes: these rows without gradients, and held on the device if they surely fit there."""
        rows = self.detached()
        if self.device.type == "cuda":
            room = torch.cuda.get_device_properties(self.device).total_memory * GPU_SHARE
        else:
            room = MAX_COPY if isinstance(self._source, Tensor) else MAX_LOAD
        if not rows.held and len(self) * self.shape[1] * self.dtype.itemsize > room:
            return rows
        return rows._with(_source=rows.whole(), _find_fault=None, _change=None)

    def detached(self) -> Self:
        return self._with(_source=self._source.detach()) if isinstance(self._source, Tensor) else self

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        """These rows after `change`, which treats each row on its own and keeps its width."""
        return self._with(_change=change)

    def _with(self, **attributes: Any) -> Self:
        rows = copy(self)
        vars(rows).update(attributes)
        return rows

    def _join(self, function: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        for place, block in self.blocks():
            part = function(block)
            if len(part) == len(self):
                joined = part
                continue
            if place.start == 0:
                joined = large_empty((len(self), *part.shape[1:]), part.dtype, device)
            joined[place] = part
        return joined

    def _read(self, place: slice | np.ndarray, ahead: bool = False) -> Tensor:
        stored = share(self._source[place])
        block = _loaded(stored, self.dtype) if ahead else send(stored, self.device, self.dtype).contiguous()
        if self._find_fault and (fault := self._find_fault(block)):
            row = place.start + fault[0] if isinstance(place, slice) else place[fault[0]]
            raise ValueError(f"row {row} holds {fault[1]}")
        return self._change(block) if self._change else block


def _loaded(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """A block on the host whose values have left the disk, which those of a mere view of a map have not."""
    if stored.dtype == dtype and stored.is_contiguous():
        stored.view(-1)[:: mmap.PAGESIZE // dtype.itemsize].sum()
        return stored
    return large_empty(stored.shape, dtype, stored.device).copy_(stored)


def _as_source(data: Any) -> Any:
    """Rows on disk as they are, and all others as a tensor of their own type."""
    if hasattr(data, "toarray") or (isinstance(data, list | tuple) and data and isinstance(data[0], Tensor)):
        return share(data)
    lazy = isinstance(getattr(data, "dtype", None), np.dtype) and hasattr(data, "__getitem__")
    if not isinstance(data, Tensor) and not lazy:
        data = np.asarray(data)
    if data.is_complex() if isinstance(data, Tensor) else data.dtype.kind == "c":
        raise ValueError("Complex data not supported: the rows must hold real numbers")
    if isinstance(data, np.ndarray) and not _is_mapped(data):
        return share(data.astype(np.float64) if data.dtype == object else data)
    return data


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _matrix_shape(source: Any) -> tuple[int, int]:
    """The messages hold scikit-learn's phrases, which its users search for and its checks ask for."""
    shape = tuple(source.shape)
    expected = "expected a matrix with one row for each sample"
    if len(shape) != 2:
        raise ValueError(f"{expected}, not shape {shape}. Reshape your data: one sample has shape (1, D)")
    if shape[1] == 0:
        raise ValueError(
            f"{expected}, but found 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )
    return shape
