"""Fitted models as safetensors files. Opening one never runs code from it."""

import json
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import nn

from gpuenc.arrays import Device, resolve_device
from gpuenc.features.deep import DeepFeatures
from gpuenc.io import schema
from gpuenc.io.atomic import write_bytes
from gpuenc.io.consistency import check_feature_width, check_model, estimators_in
from gpuenc.io.weights import AbsentModule, Source, fingerprint, open_weights

FORMAT = 1
MAX_HEADER = 2**24  # bytes
MAX_AXES = 4
MAX_VALUES = 2**34  # in one array, where an empty axis counts as 1

# A single key, because safetensors writes several in an order that varies from save to save.
_KEY = "gpuenc"

# What data of the wrong form raises, in the libraries that read it.
_DAMAGE = (
    safetensors.SafetensorError,
    json.JSONDecodeError,
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
)


def save(model: BaseEstimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted gpuenc estimator, or a scikit-learn Pipeline of them. Equal models give equal bytes."""
    arrays: dict[str, np.ndarray] = {}
    description = schema.describe(model, arrays)
    check_is_fitted(model)
    header = {"format": FORMAT, "model": description, "checksum": _checksum(description, arrays)}
    try:  # a file that `load` would refuse is never written
        for name, array in arrays.items():
            _check_shape(name, array.shape)
        check_model(schema.build(description, "cpu", dict(arrays)))
        content = safetensors.numpy.save(arrays, {_KEY: json.dumps(header, sort_keys=True)})
        _check_header_size(content)
    except ValueError as error:
        raise ValueError(f"cannot save {path}: {error}") from error
    write_bytes(path, content)


def load(
    path: str | os.PathLike[str], *, device: Device = "auto", backbone: Source | list[Source] | None = None
) -> Any:
    """Read a model that `save` wrote, to compute on `device`.

    Args:
        backbone: for a model with `DeepFeatures`, your own module, which no file holds; or the name or folder
            where its timm weights are now. Give a list if it has several, in any order.

    Raises:
        ValueError: the file is damaged, is not a gpuenc model, or has a newer format; or a backbone's
            weights are missing, or differ from those of the fit.
    """
    home = resolve_device(device)
    with Path(path).open("rb") as file:  # Python's errors name the file and the cause; safetensors' do not
        start = file.read(9)
    offered = [] if backbone is None else backbone if isinstance(backbone, list | tuple) else [backbone]
    try:
        _check_header_size(start)
        model = _read(path, device)
        parts = [part for _, part in estimators_in(model)]
        _restore_backbones([part for part in parts if isinstance(part, DeepFeatures)], offered)
        for part in parts:
            if hasattr(part, "features_"):  # only a network may need the device to run at all
                check_feature_width(
                    part, home if isinstance(part.features_, DeepFeatures) else torch.device("cpu")
                )
        return model
    except _DAMAGE as error:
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
        names = file.keys()
        for name in names:
            _check_shape(name, file.get_slice(name).get_shape())
        arrays = {name: file.get_tensor(name) for name in names}
    if header["checksum"] != _checksum(header["model"], arrays):
        raise ValueError("it is damaged: its contents do not match its checksum")
    check_model(schema.build(header["model"], "cpu", dict(arrays)))
    return schema.build(header["model"], device, arrays)


def _check_header_size(content: bytes) -> None:
    """A safetensors file starts with the size of its header, in 8 bytes, and then that header's brace."""
    if (size := int.from_bytes(content[:8], "little")) > MAX_HEADER:
        cause = (
            "its header is too large" if content[8:9] == b"{" else "it is damaged, or is not a gpuenc model"
        )
        raise ValueError(f"{cause}: the header would take {size:,} bytes, and the limit is {MAX_HEADER:,}")


def _check_shape(name: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_AXES:
        raise ValueError(f"its array {name} has {len(shape)} axes, and the limit is {MAX_AXES}")
    if math.prod(max(1, length) for length in shape) > MAX_VALUES:
        raise ValueError(f"its array {name} has shape {tuple(shape)}, and the limit is {MAX_VALUES:,} values")


def _restore_backbones(extractors: list[DeepFeatures], offered: Sequence[Source]) -> None:
    """Put each offered backbone wherever the file names the same weights, and then check all weights."""
    replacements: dict[Source, Source] = {}
    for source in offered:
        is_module = isinstance(source, nn.Module)
        digest = fingerprint(source) if isinstance(source, nn.Module) else open_weights(source).fingerprint
        # A named transformer is built to take any size, so the two kinds cannot stand in for each other.
        alike = [part for part in extractors if isinstance(part.backbone, AbsentModule) == is_module]
        if not alike:
            kind = "a module of your own" if is_module else "a timm name or a folder"
            raise ValueError(f"backbone= gives {kind}, but the model was not fitted on one")
        same = [part for part in alike if _fingerprint_in_file(part) == digest]
        if not same:
            raise ValueError(
                "the weights given as backbone= differ from those that the model was fitted with"
            )
        replacements |= {part.backbone: source for part in same}
    for part in extractors:
        part.backbone = replacements.get(part.backbone, part.backbone)
        if hasattr(part, "fingerprint_") or isinstance(part.backbone, AbsentModule):
            part.weights()


def _fingerprint_in_file(extractor: DeepFeatures) -> str | None:
    """That of the fit; or, without a fit, the one that `save` took of a user's module."""
    return getattr(extractor, "fingerprint_", getattr(extractor.backbone, "fingerprint", None))


def _checksum(description: Any, arrays: dict[str, np.ndarray]) -> int:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    checksum = zlib.crc32(json.dumps([description, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return checksum
