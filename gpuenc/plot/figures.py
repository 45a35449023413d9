"""The figures, drawn with matplotlib."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuenc.features.pictures import as_items
from gpuenc.io.images import luma
from gpuenc.io.text import printable
from gpuenc.parameters import check_number
from gpuenc.plot.attribution import MAX_SIDE, explain
from gpuenc.plot.described import in_pixels, pixels_of
from gpuenc.plot.patches import find_patches

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 1024

_GREY: dict[str, Any] = {"cmap": "gray", "vmin": 0, "vmax": 1}
_TINTS = [(0, (0, 0.3, 1, 0.85)), (0.5, (0, 0.3, 1, 0)), (0.5, (1, 0, 0, 0)), (1, (1, 0, 0, 0.85))]
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a class may have $ in its name


def heat_map(
    model: Any, image: Any, label: Any = None, *, tiles: int = 24, ax: "Axes | None" = None
) -> "Figure":
    """Colour a picture red where it speaks for a class, and blue where it speaks against it.

    `ax` is where to draw; by default a new figure. The other arguments are those of `explain`.
    """
    pyplot = _pyplot()
    from matplotlib.colors import LinearSegmentedColormap

    name, score, baseline, heat, pixels = explain(model, image, label, tiles=tiles)
    if ax is None:
        height = np.clip(4.5 * heat.shape[0] / heat.shape[1], 2, 6)
        ax = pyplot.subplots(figsize=(5.8, height + 0.6), layout="constrained")[1]
    density = heat * heat.size  # what a whole picture of such pixels would add to the score
    limit = float(np.quantile(np.abs(density), 0.995) or np.abs(density).max() or 1)
    grey = luma(*np.moveaxis(pixels, 2, 0)) if pixels.ndim == 3 else pixels
    ax.imshow(0.2 + 0.8 * grey, **_GREY)
    tints = LinearSegmentedColormap.from_list("heat", _TINTS)
    overlay = ax.imshow(density, cmap=tints, vmin=-limit, vmax=limit)
    ax.figure.colorbar(overlay, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="score density")
    title = f"{printable(name)}\nscore {score:.2f}: baseline {baseline:.2f}, picture {score - baseline:+.2f}"
    ax.set_title(title, fontsize="medium", **_AS_TEXT)
    ax.set_axis_off()
    return ax.figure.figure


def nearest_patches(
    model: Any, images: Any, words: int | Sequence[int], count: int = 8, *, part: int = 0, margin: float = 0.5
) -> "Figure":
    """Show one row of patches for each word, from the nearest.

    Each patch is outlined, within `margin` times its side of its surroundings. The other arguments are
    those of `find_patches`.
    """
    pyplot, items = _pyplot(), as_items(images)
    check_number("margin", margin, allow_zero=True)
    if not 0 < (panels := np.size(words) * count) <= MAX_PANELS:
        raise ValueError(f"words × count must be from 1 to {MAX_PANELS:,}, not {panels:,}")
    found = find_patches(model, items, words, count, part=part)
    size = (0.9 * count + 0.7, 0.9 * len(found))
    figure, grid = pyplot.subplots(len(found), count, figsize=size, squeeze=False, layout="constrained")
    for row, (word, patches) in zip(grid, found.items(), strict=True):
        for ax in row:
            ax.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(f"word {word}", rotation=0, ha="right", va="center", fontsize="small")
        for ax, patch in zip(row, patches, strict=False):
            _draw_patch(ax, pixels_of(items[patch.image], MAX_SIDE), np.array(patch.box), margin)
    return figure


def _draw_patch(ax: "Axes", pixels: np.ndarray, box: np.ndarray, margin: float) -> None:
    left, top, right, bottom = in_pixels(box, pixels.shape)
    x0, x1 = left - round(margin * (right - left)), right + round(margin * (right - left))
    y0, y1 = top - round(margin * (bottom - top)), bottom + round(margin * (bottom - top))
    x, y = max(x0, 0), max(y0, 0)
    crop = pixels[y:y1, x:x1]
    ax.imshow(crop, extent=(x, x + crop.shape[1], y + crop.shape[0], y), **_GREY)
    ax.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color="gold", linewidth=0.8)
    ax.set(xlim=(x0, x1), ylim=(y1, y0))


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("drawing needs matplotlib: in the checkout, pip install '.[plot]'") from error
    return pyplot
