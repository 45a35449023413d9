"""A picture as one `ImageEncoder` sees it: its descriptors, and the square that each of them covers."""

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuenc.arrays import resolve_device, to_numpy
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.scales import ScaleEncoder
from gpuenc.features.deep import DeepFeatures
from gpuenc.features.pictures import prepare
from gpuenc.features.stored import StoredFeatures
from gpuenc.io.images import unit_range
from gpuenc.pipeline import ImageEncoder, reduced


class Described(NamedTuple):
    sets: Descriptors  # of the one picture, as the encoder takes them
    boxes: np.ndarray  # (N, 4) left, top, right and bottom, as fractions of the picture's width and height


def image_encoders(encoder: Any) -> list[ImageEncoder]:
    """The encoder, or each one that it joins, provided that their vectors can be traced to pixels."""
    check_is_fitted(encoder)
    if hasattr(encoder, "parts_"):
        return [inner for part in encoder.parts_ for inner in image_encoders(part)]
    if isinstance(encoder.features_, StoredFeatures):
        raise ValueError("the model takes descriptors, so there are no pixels to show; it needs an extractor")
    if isinstance(encoder.encoder_, ScaleEncoder):
        name = type(encoder.encoder_).__name__
        raise ValueError(f"{name} mixes the vectors of several scales, so they cannot be traced to patches")
    return [encoder]


def describe(encoder: ImageEncoder, image: Any, index: int = 0) -> Described:
    features = encoder.features_
    picture = prepare(image, index, not features.color, encoder.max_side)
    sets = features.describe_batch([(index, picture)], resolve_device(encoder.device, picture))
    assert sets.positions is not None
    assert sets.scales is not None
    (height, width), sides = picture.shape[:2], to_numpy(sets.scales).astype(float)
    if isinstance(features, DeepFeatures) and features.sizes is not None:  # it resizes the picture
        stretch = math.sqrt(height / width) if features.keep_aspect else 1
        height, width = features.sizes[0] * stretch, features.sizes[0] / stretch
    centres, halves = to_numpy(sets.positions).astype(float), sides[:, None] / (2 * np.array([width, height]))
    boxes = np.hstack([centres - halves, centres + halves]).clip(0, 1)
    return Described(reduced(sets, encoder.pca_, features.append_xy), boxes)


def pixels_of(image: Any, max_side: int | None) -> np.ndarray:
    """H×W or H×W×3 floats in [0, 1], to show."""
    picture = prepare(image, 0, False, max_side)
    if isinstance(picture, np.ndarray):
        return unit_range(picture)
    return pixels_of(to_numpy(picture.float() if picture.is_floating_point() else picture), max_side)


def in_pixels(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Boxes as whole pixels of a picture of this shape, each with at least one."""
    size = np.array([shape[1], shape[0]])
    starts = np.minimum(np.rint(boxes[..., :2] * size), size - 1)
    stops = np.maximum(np.rint(boxes[..., 2:] * size), starts + 1)
    return np.concatenate([starts, stops], axis=-1).astype(int)
