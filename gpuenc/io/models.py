"""Fitted models as safetensors files. Opening one never runs code from it."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpuenc.arrays import Device, resolve_device
from gpuenc.io import schema
from gpuenc.io.atomic import write_bytes

FORMAT = 1

# A single key, because safetensors writes several in an order that varies from save to save.
_KEY = "gpuenc"


def save(model: BaseEstimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted gpuenc estimator, or a scikit-learn Pipeline of them. Equal models give equal bytes."""
    arrays: dict[str, np.ndarray] = {}
    description = schema.describe(model, arrays)
    check_is_fitted(model)
    header = {"format": FORMAT, "model": description, "checksum": _checksum(description, arrays)}
    write_bytes(path, safetensors.numpy.save(arrays, {_KEY: json.dumps(header, sort_keys=True)}))


def load(path: str | os.PathLike[str], *, device: Device = "auto") -> Any:
    """Read a model that `save` wrote, to compute on `device`.

    Raises:
        ValueError: the file is damaged, is not a gpuenc model, or has a newer format.
    """
    resolve_device(device)
    Path(path).open("rb").close()  # Python's errors name the file and the cause; safetensors' do not
    try:
        return _read(path, device)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: it is damaged, or is not a gpuenc model ({error})") from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _read(path: str | os.PathLike[str], device: Device) -> Any:
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        if _KEY not in metadata:
            raise ValueError("it is a safetensors file, but not a gpuenc model")
        header = json.loads(metadata[_KEY])
        if header["format"] != FORMAT:
            raise ValueError(
                f"it has format {header['format']}, and this gpuenc reads format {FORMAT}; upgrade gpuenc"
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if header["checksum"] != _checksum(header["model"], arrays):
        raise ValueError("it is damaged: its contents do not match its checksum")
    return schema.build(header["model"], device, arrays)


def _checksum(description: Any, arrays: dict[str, np.ndarray]) -> int:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    checksum = zlib.crc32(json.dumps([description, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return checksum
