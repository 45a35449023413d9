"""The notebooks' pictures: from a folder of your own, or tiles of photographs that libraries ship."""

import warnings
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import skimage.data
from sklearn.datasets import load_sample_image

import gpuenc as ge

TILE = 80  # pixels


def load(folder: str | None, per_class: int = 30, classes: int = 12) -> tuple[list[np.ndarray], np.ndarray]:
    """Pictures and their labels: few enough, by default, for all their descriptors to fit in memory."""
    if folder is None:
        tiles, labels = _tiles()
        chosen = _choose(labels, per_class, classes)
        return [tiles[i] for i in chosen], labels[chosen]
    data = ge.read_dataset(folder)
    data = data.take(_choose(np.array(data.labels), per_class, classes)).usable()
    data = data.take(_choose(np.array(data.labels), per_class, classes))  # a class may now be too small
    return [ge.read_image(item, max_side=300) for item in data.items], np.array(data.labels)


def _choose(labels: np.ndarray, per_class: int, classes: int) -> np.ndarray:
    """Random places in the first classes that have a picture to train on and one to test."""
    names, sizes = np.unique(labels[labels != ""], return_counts=True)
    if np.sum(sizes > 1) < 2:
        raise ValueError(f"the folder needs two subfolders of two pictures or more, and has {names.tolist()}")
    if single := names[sizes == 1].tolist():
        warnings.warn(f"these classes have one picture, and are left out: {single}", stacklevel=3)
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(labels == name) for name in names[sizes > 1][:classes]]
    return np.concatenate([rng.permutation(places)[:per_class] for places in members])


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
