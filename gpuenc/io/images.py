"""Pictures from files, PIL images and arrays. Worker processes import this, so it leaves torch alone."""

import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from gpuenc.errors import ItemError
from gpuenc.io.items import SOURCES, Source, name_of, open_source, system_reason
from gpuenc.parameters import check_integer

type Size = tuple[int, int]  # width and height, as Pillow orders them

MAX_PIXELS = 89_000_000  # just under the size at which Pillow starts to warn

# A fixed list, because some of Pillow's other readers start external programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")

# HEIC cannot be read. It is listed so that such photographs are reported, not overlooked.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jp2", ".avif", ".heic", ".heif"),
)

# ImageOps.exif_transpose also rewrites the metadata, which fails on some cameras' tags.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 2**18
_FLOAT_SLACK = 0.01  # filters overshoot [0, 1] a little
_loading = threading.Lock()


def read_image(
    path: str | os.PathLike[str], *, max_side: int | None = None, grey: bool = False
) -> np.ndarray:
    """Read a picture as it looks: upright, and with any transparency over white.

    Args:
        max_side: larger pictures are scaled down, with antialiasing, to this longer side.
        grey: return ITU-R 601 luma.

    Returns:
        H×W or H×W×3 pixels in the file's depth: uint8, uint16 for 16-bit grey, or float32 in [0, 1].

    Raises:
        ItemError: the file cannot be read, or has more than `MAX_PIXELS` pixels.
    """
    if max_side is not None:
        check_integer("max_side", max_side)
    stored, size = _decode(path, max_side)
    picture = _render(stored, size, grey)
    if picture.dtype == stored.dtype:
        return picture
    return np.rint(picture * np.iinfo(stored.dtype).max).astype(stored.dtype)


def as_picture(item: Any, *, max_side: int | None = None, grey: bool = False) -> np.ndarray:
    """Like `read_image`, for a path, a tar's member, a PIL image or an array, without rounding the result.

    Arrays are H×W, H×W×1, H×W×3, H×W×4, 1×H×W or 3×H×W, in uint8, uint16, bool or floats in [0, 1].
    Pixels that need no work keep their integer type; all others come back as float32 in [0, 1].
    """
    if isinstance(item, SOURCES):
        return _render(*_decode(item, max_side), grey)
    pixels = _pixels_of(_loaded(item)) if isinstance(item, Image.Image) else _checked(np.asarray(item))
    return _render(pixels, _fitted(_size_of(pixels), max_side), grey)


def read_each[T](
    read: Callable[[Any, int], T], items: list[tuple[int, Any]]
) -> list[tuple[int, T | ItemError]]:
    """`read(item, index)` for each numbered item, or the error of one that cannot be read."""
    results: list[tuple[int, T | ItemError]] = []
    for index, item in items:
        try:
            results.append((index, read(item, index)))
        except ItemError as error:
            # Its traceback would keep the decoded pictures in a cycle, which commands seldom collect.
            results.append((index, ItemError(error.item, error.reason)))
    return results


def read_file(path: Source, index: int, *, folder: Path, max_side: int | None, grey: bool) -> np.ndarray:
    """`as_picture` for `read_each`, in a worker process that must not wait for torch to load."""
    os.chdir(folder)  # the worker outlives the caller's changes of folder
    return as_picture(path, max_side=max_side, grey=grey)


def _decode(path: Source, max_side: int | None) -> tuple[np.ndarray, Size]:
    """A file's upright pixels, and the size to scale them to."""
    try:
        # Given a name, Pillow would map an uncompressed TIFF into memory, and scramble a rotated one.
        with open_source(path) as file, Image.open(file, formats=FORMATS) as image:
            _check_size(image)
            width, height = _fitted(image.size, max_side)
            image.draft(None, (2 * width, 2 * height))  # a JPEG can be decoded at 1/2, 1/4 or 1/8 size
            pixels = _pixels_of(image)
            return pixels, (width, height) if _size_of(pixels) == image.size else (height, width)
    except ItemError:
        raise
    except Exception as error:  # Pillow's readers raise many types on damaged files
        raise ItemError(name_of(path), _reason(error)) from error


def _loaded(image: Image.Image) -> Image.Image:
    """A caller's image, which Pillow may have opened without decoding it."""
    try:
        _check_size(image)
        with _loading:  # a list may hold one image twice, and two threads would share its file
            image.load()
            image.getexif()
    except Exception as error:
        raise ValueError(_reason(error)) from error
    return image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"the picture has more than the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return "not a picture in a supported format"
    return system_reason(error) or f"the picture cannot be read: {error}"


def _pixels_of(image: Image.Image) -> np.ndarray:
    """Upright pixels, with alpha as a second or fourth channel where there is any."""
    image.load()  # before the tag is read: Pillow turns a TIFF itself, and then drops its tag
    deep_pgm = image.mode == "I" and image.format == "PPM"
    if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    if deep_pgm or image.mode.startswith("I;16"):  # `convert` would clip these at 255
        pixels = np.array(image, np.uint16)
        if "transparency" in image.info:
            pixels[pixels == image.info["transparency"]] = 65535
        return pixels
    if image.mode in ("I", "F"):
        return _checked(np.array(image))
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return _as_array(image if image.mode == mode else image.convert(mode))


def _as_array(image: Image.Image) -> np.ndarray:
    """`np.array` would pass a large picture through two more copies of its size."""
    (width, height), bands = image.size, len(image.getbands())
    if (rows := _STRIP_PIXELS // max(width, 1) + 1) >= height:
        return np.array(image)
    pixels = np.empty((height, width, bands) if bands > 1 else (height, width), np.uint8)
    for top in range(0, height, rows):
        pixels[top : top + rows] = np.asarray(image.crop((0, top, width, min(top + rows, height))))
    return pixels


def channels_last(array: Any) -> Any:
    """A user's array or tensor as H×W, H×W×3 or H×W×4."""
    if array.ndim == 2 and 0 not in array.shape:
        return array
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3):
        array = array.swapaxes(0, 1).swapaxes(1, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shape = tuple(array.shape)
    if array.ndim < 2 or shape[2:] not in ((), (3,), (4,)):
        raise ValueError(f"a picture must be H×W, H×W×1, H×W×3, H×W×4, 1×H×W or 3×H×W, not {shape}")
    if 0 in shape:
        raise ValueError(f"the picture has no pixels: its shape is {shape}")
    return array


def _checked(array: np.ndarray) -> np.ndarray:
    """A user's array as H×W, H×W×3 or H×W×4, in uint8, uint16 or float32."""
    array = channels_last(array)
    if array.dtype.type in (np.uint8, np.uint16):
        return array.astype(array.dtype.type, copy=False)  # in this machine's byte order
    if array.dtype.kind not in "bf":
        raise ValueError(
            f"the scale of {array.dtype} pixels is unknown: use uint8, uint16 or floats in [0, 1]"
        )
    array = array.astype(np.float32, copy=False)
    low, high = array.min(), array.max()
    check_float_range(low, high)
    return array.clip(0, 1) if low < 0 or high > 1 else array


def check_float_range(low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("the pixels hold NaN or infinity")
    if low < -_FLOAT_SLACK or high > 1 + _FLOAT_SLACK:
        raise ValueError(
            f"float pixels must lie in [0, 1], but these run from {low:g} to {high:g}; "
            "divide values in 0..255 by 255, and clip what a filter has overshot"
        )


def _size_of(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]


def _fitted(size: Size, max_side: int | None) -> Size:
    if max_side is None or max(size) <= max_side:
        return size
    width, height = (max(1, round(side * int(max_side) / max(size))) for side in size)
    return width, height


def _render(pixels: np.ndarray, size: Size, grey: bool) -> np.ndarray:
    """Flatten transparency, make grey and scale, in steps that give the same bits from every depth."""
    channels = np.atleast_3d(pixels).transpose(2, 0, 1)
    resize = size != _size_of(pixels)
    if not resize and (len(channels) == 1 or (len(channels) == 3 and not grey)):
        return np.ascontiguousarray(pixels)
    planes = list(map(unit_range, channels))
    if len(planes) in (2, 4):
        alpha = planes.pop()
        planes = [plane * alpha + (1 - alpha) for plane in planes]
    if grey and len(planes) == 3:
        planes = [luma(*planes)]
    if resize:
        planes = [_resized(plane, size) for plane in planes]
    return planes[0] if len(planes) == 1 else np.stack(planes, axis=2)


def unit_range(pixels: Any) -> np.ndarray:
    """Pixels as float32 in [0, 1]."""
    white = 1 if pixels.dtype == np.float32 else np.iinfo(pixels.dtype).max
    return np.divide(pixels, white, dtype=np.float32, order="C")


def luma(red: Any, green: Any, blue: Any) -> Any:
    """0.299 R + 0.587 G + 0.114 B, arranged so that a grey pixel keeps its exact value."""
    return green + 0.299 * (red - green) + 0.114 * (blue - green)


def _resized(plane: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)
