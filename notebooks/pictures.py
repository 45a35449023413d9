"""The notebooks' pictures: from a folder of your own, or tiles of photographs that libraries ship."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import skimage.data
from sklearn.datasets import load_sample_image

import gpuenc as ge

TILE = 80  # pixels


def load(folder: str | None, per_class: int = 30, classes: int = 12) -> tuple[list[np.ndarray], np.ndarray]:
    """Pictures and their labels: few enough, by default, for all their descriptors to fit in memory."""
    items, labels = _tiles() if folder is None else _listed(folder)
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)[:classes]]
    chosen = np.concatenate([rng.permutation(places)[:per_class] for places in members])
    pictures = [items[i] if folder is None else ge.read_image(items[i], max_side=300) for i in chosen]
    return pictures, labels[chosen]


def _listed(folder: str) -> tuple[list[Any], np.ndarray]:
    data = ge.read_dataset(folder)
    return data.items, np.array(data.labels)


def _tiles() -> tuple[list[np.ndarray], np.ndarray]:
    """Squares that do not overlap, each labelled with the photograph that it was cut from."""
    photographs = {
        "brick": skimage.data.brick(),
        "coffee": skimage.data.coffee(),
        "galaxies": skimage.data.hubble_deep_field(),
        "grass": skimage.data.grass(),
        "gravel": skimage.data.gravel(),
        "motorcycle": skimage.data.stereo_motorcycle()[0],
        "landscape": load_sample_image("china.jpg"),
        "tissue": skimage.data.immunohistochemistry(),
    }
    tiles, labels = [], []
    for label, pixels in photographs.items():
        for y, x in np.ndindex(pixels.shape[0] // TILE, pixels.shape[1] // TILE):
            tiles.append(pixels[y * TILE : (y + 1) * TILE, x * TILE : (x + 1) * TILE])
            labels.append(label)
    return tiles, np.array(labels)


def show(pictures: Sequence[np.ndarray], titles: Sequence[str], columns: int = 8) -> None:
    rows = -(-len(pictures) // columns) or 1
    _, grid = plt.subplots(rows, columns, figsize=(1.25 * columns, 1.55 * rows), layout="constrained")
    for ax in grid.flat:
        ax.set_axis_off()
    for ax, picture, title in zip(grid.flat, pictures, titles, strict=False):
        ax.imshow(picture, cmap="gray", vmin=0, vmax=np.iinfo(picture.dtype).max)
        ax.set_title(title, fontsize="small")
    plt.show()
