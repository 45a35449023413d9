"""Users' images as one flat array of pixels on a device."""

import os
import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuenc.arrays import Array, as_float, extremes, send, send_joined, to_numpy
from gpuenc.errors import ItemError, SmallImageWarning
from gpuenc.features.items import as_sequence, without_label
from gpuenc.io.images import as_picture, channels_last, check_float_range, luma, unit_range
from gpuenc.io.items import DescriptorFile, name_of

type Numbered = tuple[int, Array]  # a picture with its place in the caller's list

WHITE = {torch.uint8: 255, torch.uint16: 65535}
TOO_SMALL = "too small for any descriptor"


def as_items(images: Any) -> Sequence[Any]:
    """The items of a collection, refusing a lone picture, whose rows or letters would pass for items."""
    if isinstance(images, str | os.PathLike | Image.Image):
        raise TypeError(f"expected a list of images, not the single item {images!r}; pass it as [item]")
    if isinstance(images, np.ndarray | Tensor) and (
        images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (1, 3, 4))
    ):
        raise ValueError(
            f"expected several images, not one of shape {tuple(images.shape)}; pass it as [image]"
        )
    if isinstance(images, np.ndarray | Tensor) and images.ndim == 3 and len(images) == 3:
        message = f"shape {tuple(images.shape)} is read as three grey images; pass a colour image as [image]"
        warnings.warn(message, stacklevel=3)
    return as_sequence(images)


def prepare(item: Any, index: int, grey: bool, max_side: int | None = None) -> Array:
    """An H×W or H×W×3 picture. A tensor that needs no scaling stays on its device."""
    item = without_label(item)
    try:
        if isinstance(item, DescriptorFile):
            raise ValueError("it holds descriptors, not a picture; read it with StoredFeatures")
        if not isinstance(item, Tensor):
            return as_picture(item, max_side=max_side, grey=grey)
        item = channels_last(item)
        small = max_side is None or max(item.shape[:2]) <= max_side
        if (
            small
            and (item.ndim == 2 or item.shape[2] == 3)
            and (item.is_floating_point() or item.dtype == torch.uint8)
        ):
            return item
        return as_picture(
            to_numpy(as_float(item) if item.is_floating_point() else item), max_side=max_side, grey=grey
        )
    except ItemError:
        raise
    except (TypeError, ValueError) as error:
        raise ItemError(name_of(item, index), str(error)) from error


def pack(batch: Sequence[Numbered], device: torch.device, grey: bool) -> tuple[Tensor, np.ndarray]:
    """All pixels in [0, 1], as (P,) if `grey` or else (P, 3), and the (B, 2) heights and widths."""
    sizes = np.array([side for _, picture in batch for side in picture.shape[:2]], np.int64).reshape(-1, 2)
    if not batch:
        return torch.empty((0,) if grey else (0, 3), dtype=torch.float32, device=device), sizes
    if device.type == "cpu" and all(isinstance(picture, np.ndarray) for _, picture in batch):
        batch = _of_one_type(batch)
    groups: dict[Any, list[Numbered]] = {}
    runs: list[tuple[Any, int]] = []  # of consecutive pictures of one kind, with their number of pixels
    for kind, members in groupby(batch, _kind):
        groups.setdefault(kind, []).extend(run := list(members))
        runs.append((kind, sum(picture.shape[0] * picture.shape[1] for _, picture in run)))
    packed = {kind: _pack_alike(group, device, grey) for kind, group in groups.items()}
    if len(runs) == 1:
        return packed[runs[0][0]], sizes
    pieces = {kind: iter(packed[kind].split([n for other, n in runs if other == kind])) for kind in packed}
    return torch.cat([next(pieces[kind]) for kind, _ in runs]), sizes


def _of_one_type(batch: Sequence[Numbered]) -> Sequence[Numbered]:
    """With no upload to shrink, converting each array is cheaper than a second copy of them all."""
    mixed = len({picture.dtype for _, picture in batch}) > 1
    return [(index, unit_range(picture)) for index, picture in batch] if mixed else batch


def _kind(member: Numbered) -> tuple[Any, ...]:
    picture = member[1]
    return picture.device if isinstance(picture, Tensor) else None, picture.dtype, picture.ndim


def _pack_alike(batch: Sequence[Numbered], device: torch.device, grey: bool) -> Tensor:
    """The pixels of pictures of one kind, which travel in their own type and in one upload."""
    flat: list[Any] = [picture.ravel() for _, picture in batch]
    on_host = isinstance(flat[0], np.ndarray)
    stored = send_joined(flat, device) if on_host else send(torch.cat(flat), device)
    stored = stored.view(-1, *batch[0][1].shape[2:])
    if stored.dtype in WHITE:
        pixels = stored.float()
        # Given a plain number, CUDA would multiply by its reciprocal, which rounds differently.
        pixels.div_(pixels.new_full((), WHITE[stored.dtype]))
    else:
        pixels = stored if on_host else _checked(as_float(stored), batch)
    if pixels.ndim == 1:
        return pixels if grey else pixels[:, None].expand(-1, 3)
    return luma(*pixels.unbind(1)) if grey else pixels


def _checked(pixels: Tensor, batch: Sequence[Numbered]) -> Tensor:
    """Check float tensors for the whole batch, since each look at a GPU's values is a wait."""
    try:
        check_float_range(*extremes(pixels))
    except ValueError:
        for index, picture in batch:
            prepare(to_numpy(as_float(picture)), index, grey=False)
        raise
    return pixels.clamp(0, 1)


def warn_too_small(items: Sequence[Any], indices: Sequence[int], cause: str = TOO_SMALL) -> None:
    if names := [name_of(without_label(items[index]), index) for index in indices[:20]]:
        listed = ", ".join(names) + (f" and {len(indices) - 20} more" if len(indices) > 20 else "")
        warnings.warn(f"{cause}, so encoded as zeros: {listed}", SmallImageWarning, stacklevel=3)
