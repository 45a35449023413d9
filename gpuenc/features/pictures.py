"""Users' images as one flat array of pixels on a device."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuenc.arrays import Array, as_float, send, to_numpy
from gpuenc.errors import ItemError, SmallImageWarning
from gpuenc.features.items import as_sequence, without_label
from gpuenc.io.images import as_picture, channels_last, check_float_range, luma, unit_range
from gpuenc.io.items import DescriptorFile, name_of

Numbered: TypeAlias = tuple[int, Array]  # a picture with its place in the caller's list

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
    pictures = [picture for _, picture in batch]
    sizes = np.array([side for picture in pictures for side in (*picture.shape,)[:2]], np.int64).reshape(
        -1, 2
    )
    if all(isinstance(picture, np.ndarray) for picture in pictures) and len({p.dtype for p in pictures}) > 1:
        pictures = list(map(unit_range, pictures))  # scaled pictures are floats; one upload still serves all
    if len({(type(picture), picture.dtype, picture.ndim, picture.device) for picture in pictures}) != 1:
        parts = [pack([member], device, grey)[0] for member in batch]
        return torch.cat(parts or [torch.empty((0,) if grey else (0, 3), device=device).float()]), sizes

    flat: list[Any] = [picture.ravel() for picture in pictures]
    on_host = isinstance(flat[0], np.ndarray)
    stored = send(np.concatenate(flat) if on_host else torch.cat(flat), device).view(
        -1, *pictures[0].shape[2:]
    )
    if stored.dtype in WHITE:
        pixels = stored.float().div_(WHITE[stored.dtype])
    else:
        pixels = stored if on_host else _checked(as_float(stored), batch)
    if pixels.ndim == 1:
        return pixels if grey else pixels[:, None].expand(-1, 3), sizes
    return luma(*pixels.unbind(1)) if grey else pixels, sizes


def _checked(pixels: Tensor, batch: Sequence[Numbered]) -> Tensor:
    """Check float tensors for the whole batch, since each look at a GPU's values is a wait."""
    try:
        check_float_range(*torch.stack(pixels.detach().aminmax()).tolist())
    except ValueError:
        for index, picture in batch:
            prepare(to_numpy(as_float(picture)), index, grey=False)
        raise
    return pixels.clamp(0, 1)


def warn_too_small(items: Sequence[Any], indices: Sequence[int], cause: str = TOO_SMALL) -> None:
    if names := [name_of(without_label(items[index]), index) for index in indices[:20]]:
        listed = ", ".join(names) + (f" and {len(indices) - 20} more" if len(indices) > 20 else "")
        warnings.warn(f"{cause}, so encoded as zeros: {listed}", SmallImageWarning, stacklevel=3)
