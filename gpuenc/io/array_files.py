"""The arrays in NumPy, torch, HDF5, MATLAB and .fvecs files: their shapes first, and values on request.

No reader here unpickles code.
"""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from gpuenc.io.items import Member, open_source, suffix_of

HDF5_SUFFIXES = (".h5", ".hdf5")
VECS_TYPES = {".fvecs": "<f4", ".bvecs": "u1"}
SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".mat", *HDF5_SUFFIXES, *VECS_TYPES)

_MATLAB_NUMBERS = {
    "double",
    "single",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]


type Arrays = dict[str, Entry]  # a format that has no names uses ""


@contextmanager
def open_arrays(source: str | Member, group: str | None = None) -> Iterator[Arrays]:
    """The arrays of real numbers in a file, or in one of its HDF5 groups. Anything else in it is left out."""
    suffix = suffix_of(source)
    with open_source(source) as file, ExitStack() as stack:
        if suffix == ".npy":
            yield _npy("", lambda: nullcontext(file))
        elif suffix == ".npz":
            yield _npz(stack.enter_context(zipfile.ZipFile(file)))
        elif suffix in VECS_TYPES:
            yield _vecs(file, np.dtype(VECS_TYPES[suffix]))
        elif suffix in HDF5_SUFFIXES:
            yield _hdf5(stack.enter_context(open_hdf5(file))[group or "/"])
        elif suffix == ".mat":
            yield _matlab(file, stack)
        elif suffix in (".pt", ".pth"):
            yield _torch(file)
        else:
            raise ValueError(f"its name ends in none of {', '.join(SUFFIXES)}")


def open_hdf5(file: BinaryIO) -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(
            "HDF5 and MATLAB 7.3 files need h5py: in the checkout, pip install '.[hdf5]'"
        ) from error
    return h5py.File(file, "r")


def _npy(name: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> Arrays:
    def load() -> np.ndarray:
        with opener() as file:
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    with opener() as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return {name: Entry(shape, load)} if dtype.kind in "biuf" else {}


def _npz(archive: zipfile.ZipFile) -> Arrays:
    arrays: Arrays = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            arrays |= _npy(name.removesuffix(".npy"), partial(archive.open, name))
    return arrays


def _vecs(file: BinaryIO, dtype: np.dtype) -> Arrays:
    """Each row is its length as an int32, and then its values."""
    width = int.from_bytes(file.read(4), "little", signed=True)
    size = file.seek(0, io.SEEK_END)
    if width < 1 or size % (4 + width * dtype.itemsize):
        raise ValueError(f"its {size:,} bytes are not whole rows of {width:,} values")

    def load() -> np.ndarray:
        file.seek(0)
        rows = np.frombuffer(file.read(), [("width", "<i4"), ("values", dtype, (width,))])
        if (rows["width"] != width).any():
            raise ValueError("its rows differ in length")
        return rows["values"]

    return {"": Entry((size // (4 + width * dtype.itemsize), width), load)}


def _hdf5(group: Any) -> Arrays:
    return {name: Entry(data.shape, partial(data.__getitem__, ())) for name, data in _datasets(group).items()}


def _datasets(group: Any) -> dict[str, Any]:
    """The numeric data sets under an HDF5 group. `visititems` follows no link to another file."""
    nodes: dict[str, Any] = {}
    group.visititems(nodes.__setitem__)
    return {
        name: node
        for name, node in nodes.items()
        if getattr(node, "shape", None) is not None and node.dtype.kind in "biuf"
    }


def _matlab(file: BinaryIO, stack: ExitStack) -> Arrays:
    from scipy.io import matlab

    def load(name: str) -> np.ndarray:
        if np.iscomplexobj(array := matlab.loadmat(file, variable_names=[name])[name]):
            raise ValueError(f"{name} holds complex numbers")  # its header calls it "double"
        return array

    if matlab.matfile_version(file)[0] < 2:
        return {
            name: Entry(shape, partial(load, name))
            for name, shape, kind in matlab.whosmat(file)
            if kind in _MATLAB_NUMBERS
        }
    return {
        name: _matlab_entry(data)
        for name, data in _datasets(stack.enter_context(open_hdf5(file))).items()
        if not name.startswith("#")  # the contents of cells
        and np.bytes_(data.attrs.get("MATLAB_class", "double")).decode() in _MATLAB_NUMBERS
    }


def _matlab_entry(data: Any) -> Entry:
    """Version 7.3 is HDF5 with the axes reversed. In place of an empty array it stores the shape."""
    if data.attrs.get("MATLAB_empty"):
        return Entry((0, 0), partial(np.empty, (0, 0)))
    return Entry(data.shape[::-1], lambda: data[()].T)


def _torch(file: BinaryIO) -> Arrays:
    import torch

    def tensors(device: str) -> dict[str, torch.Tensor]:
        file.seek(0)
        try:
            content = torch.load(file, map_location=device, weights_only=True)
        except pickle.UnpicklingError as error:  # torch's message suggests ways to run the code
            fault = "holds more than tensors" if zipfile.is_zipfile(file) else "is from torch before 1.6"
            raise ValueError(f"it is damaged, or {fault}; code is never unpickled") from error
        parts = content.items() if isinstance(content, Mapping) else [("", content)]
        return {str(name): part for name, part in parts if torch.is_tensor(part) and not part.is_complex()}

    loaded: dict[str, torch.Tensor] = {}

    def load(name: str) -> np.ndarray:
        loaded.update(loaded or tensors("cpu"))
        return loaded[name].detach().float().numpy()

    return {name: Entry(tuple(part.shape), partial(load, name)) for name, part in tensors("meta").items()}
