"""Small copies of pictures, as addresses that hold their own data."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from gpuenc.errors import ItemError
from gpuenc.io.images import as_picture, unit_range
from gpuenc.io.items import DescriptorFile

SIDE = 200


def thumbnail(item: Any) -> str | None:
    """None for a descriptor file, and for a picture that can no longer be read."""
    if isinstance(item, DescriptorFile):
        return None
    try:
        pixels = unit_range(as_picture(item, max_side=SIDE))
    except ItemError:
        return None
    content = io.BytesIO()
    Image.fromarray(np.rint(255 * pixels).astype(np.uint8)).save(content, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
