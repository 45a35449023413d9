"""The patches of some pictures that lie nearest to the words of a codebook."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import send, to_numpy
from gpuenc.encoders.fisher import FisherVector
from gpuenc.encoders.sparse import SparseCoding
from gpuenc.features.pictures import as_items
from gpuenc.jobs.apply import parts_of
from gpuenc.normalize import unit_rows
from gpuenc.parameters import check_integer
from gpuenc.plot.described import describe, image_encoders

Box = tuple[float, float, float, float]


class Patch(NamedTuple):
    """`box` is its left, top, right and bottom, as fractions of the picture at `images[image]`."""

    distance: float
    image: int
    box: Box


def find_patches(
    model: Any, images: Any, words: int | Sequence[int], count: int = 8, *, part: int = 0
) -> dict[int, list[Patch]]:
    """For each word, its `count` nearest patches, from the nearest. No two of them overlap.

    Distances are Euclidean, between descriptors as the encoder takes them. For a Gaussian they are in its
    standard deviations. For cosine VLAD and sparse coding, descriptors have unit length, and an atom has
    either sign.

    Args:
        model: a fitted `ImageEncoder`, or a pipeline that starts with one.
        images: paths, PIL images, arrays, tensors or a data set. They are read one at a time.
        words: the numbers of centres, Gaussians or atoms.
        part: which of the parts of a `ConcatenatedEncoder`.
    """
    parts, items = image_encoders(parts_of(model)[0][0]), as_items(images)
    check_integer("count", count)
    _check_place("part", part, len(parts))
    encoder, asked = parts[part].encoder_, np.atleast_1d(words).tolist()
    for word in asked:
        _check_place("a word", word, len(_codebook(encoder)))
    found: dict[int, list[Patch]] = {word: [] for word in asked}
    for index, item in enumerate(items):
        sets, boxes = describe(parts[part], item, index)
        for word, best in found.items():
            distances = to_numpy(_distances(encoder, sets.values, word))
            found[word] = sorted(best + _apart(distances, boxes, index, count))[:count]
    return found


def _check_place(name: str, value: Any, size: int) -> None:
    check_integer(name, value, minimum=0)
    if value >= size:
        raise ValueError(f"{name} must be from 0 to {size - 1}, not {value}")


def _codebook(encoder: Any) -> np.ndarray:
    if isinstance(encoder, FisherVector):
        return encoder.mixture_.means_
    return (
        encoder.dictionary_.components_
        if isinstance(encoder, SparseCoding)
        else encoder.kmeans_.cluster_centers_
    )


def _distances(encoder: Any, rows: Tensor, word: int) -> Tensor:
    center = send(_codebook(encoder)[word], rows.device, rows.dtype)
    if isinstance(encoder, FisherVector):
        deviations = send(encoder.mixture_.covariances_[word], rows.device, rows.dtype).sqrt()
        return ((rows - center) / deviations).norm(dim=1)
    signless = isinstance(encoder, SparseCoding)
    if signless or getattr(encoder, "assignment", None) == "cosine":
        rows, center = unit_rows(rows), unit_rows(center)
    distances = (rows - center).norm(dim=1)
    return torch.minimum(distances, (rows + center).norm(dim=1)) if signless else distances


def _apart(distances: np.ndarray, boxes: np.ndarray, image: int, count: int) -> list[Patch]:
    """The nearest patches of one picture. On a dense grid they would otherwise all show one spot."""
    patches: list[Patch] = []
    while len(distances) and len(patches) < count:
        box = boxes[distances.argmin()]
        patches.append(Patch(float(distances.min()), image, tuple(box.tolist())))
        shared = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        clear = (shared < 1e-6).any(axis=1)  # patches that only touch differ by rounding
        distances, boxes = distances[clear], boxes[clear]
    return patches
