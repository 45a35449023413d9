"""Users' collections as sequences of items, without loading those that are read on demand."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from PIL import Image

from gpuenc.descriptors import Descriptors
from gpuenc.io.items import Unreadable


class LazyItems(Sequence[Any]):
    """The images of a map-style data set, each fetched when it is asked for."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        try:
            return self.dataset[index]
        except Exception as error:  # its loader and transforms are the user's code
            return Unreadable(f"item {index}", f"the data set raised {type(error).__name__}: {error}")


def as_sequence(items: Any) -> Sequence[Any]:
    """Any collection as items that can be taken by their places, in any order."""
    if isinstance(items, list | tuple | LazyItems):
        return items
    if isinstance(items, Descriptors):  # a slice keeps the positions
        return [items[index : index + 1] for index in range(len(items))]
    # Arrays, and pandas' columns, whose brackets take labels, have `__array__`.
    by_place = hasattr(items, "__getitem__") and not (hasattr(items, "__array__") or hasattr(items, "keys"))
    if by_place and hasattr(items, "__len__"):
        return _plain_paths(items) or LazyItems(items)
    return list(items)


def without_label(item: Any) -> Any:
    """The image of an (image, label) pair. A picture or a matrix given as a tuple of rows stays whole."""
    if not (isinstance(item, tuple) and item):
        return item
    is_image = isinstance(item[0], str | os.PathLike | Image.Image) or getattr(item[0], "ndim", 0) >= 2
    return item[0] if is_image else item


def _plain_paths(dataset: Any) -> list[str] | None:
    """The files of an `ImageFolder` that only opens them. Read as paths, they are decoded in parallel."""
    folders = sys.modules.get("torchvision.datasets.folder")  # whoever has such a data set has imported it
    if folders is None or type(dataset) is not folders.ImageFolder:
        return None
    plain = dataset.transform is None and dataset.loader is folders.default_loader
    return [path for path, _ in dataset.samples] if plain else None
