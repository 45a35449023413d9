"""Trying each item of a data set, for callers that cannot skip one later without misplacing the labels."""

from typing import Any

from gpuenc.errors import ItemError
from gpuenc.io.descriptor_files import read_header
from gpuenc.io.images import as_picture
from gpuenc.io.items import DescriptorFile

MAX_SIDE = 300  # as in `ImageEncoder`; a JPEG is decoded much faster when it is to be scaled down


def flaw_of(item: Any, min_side: int) -> str | None:
    """Why an item is no use for training, or None. Of a descriptor file, only the header is read."""
    try:
        if isinstance(item, DescriptorFile):
            return "it has no descriptors" if 0 in read_header(item).shape else None
        side = min(as_picture(item, max_side=MAX_SIDE, grey=True).shape)
    except ItemError as error:
        return error.reason
    return f"its shorter side has {side} pixels, under min_side={min_side}" if side < min_side else None
