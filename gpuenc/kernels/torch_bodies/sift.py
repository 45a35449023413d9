from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.chunks import budget
from gpuenc.kernels.layout import (
    ANGLE_CUBIC,
    ANGLE_LINEAR,
    CLIP,
    EPSILON,
    HOG,
    MIN_SQUARED_GRADIENT,
    SIFT,
    Cells,
    SiftFrames,
)


def orientation_cells(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool, hog: bool = False
) -> tuple[Tensor, Tensor]:
    """Pool gradient orientations into 4 × 4 cells at every frame, as VLFeat's flat-window dense SIFT does.

    `pixels` holds grey images one after another, row by row. Returns (N, 128) normalised descriptors,
    zero where the contrast is under `min_contrast`, and their (N, 2) positions.
    With `hog` they are (N, 36): 2 × 2 cells of 9 unsigned orientations, without a window.
    """
    device, width = pixels.device, (HOG if hog else SIFT).width
    values, positions = pixels.new_empty(frames.total, width), pixels.new_empty(frames.total, 2)
    for members in _similar_sizes(frames, budget(device) // 8):
        sizes = send(frames.sizes[members], device)
        images = _pad(pixels, send(frames.first_pixels[members], device), sizes, frames.sizes[members].max(0))
        for index, scale in enumerate(frames.scales):
            if not (count := int(frames.counts[members, index].sum())):
                continue
            grids = send(frames.grids[members, index], device)
            image = torch.repeat_interleave(grids.prod(dim=1), output_size=count)
            rank = torch.arange(count, device=device) - torch.searchsorted(image, image)
            corners = torch.stack([rank // grids[image, 1], rank % grids[image, 1]], dim=1) * scale.step

            blurred, cells = smooth(images, scale.blur_taps()), scale.cells(hog)
            histograms = _gather_cells(_orientation_maps(blurred, sizes, hog), cells, image, corners)
            rows = send(frames.first_rows[members, index], device)[image] + rank
            values[rows] = _normalize(histograms, min_contrast * cells.span**2, root)
            centres = corners.to(pixels.dtype) + (scale.start + 1.5 * scale.bin_size)
            positions[rows] = ((centres + 0.5) / sizes[image]).flip(1)
    return values, positions


def smooth(maps: Tensor, taps: np.ndarray, start: int = 0, stride: int = 1) -> Tensor:
    """Filter the last two axes, with replicated borders, at places start, start + stride, and so on.

    Shifted sums stand in for a convolution, which cuDNN would run in TF32.
    """
    radius = len(taps) // 2
    for _ in range(2):
        length = maps.shape[-2]
        reach = torch.arange(start - radius, length + radius, device=maps.device).clamp(0, length - 1)
        windows = maps.index_select(-2, reach).unfold(-2, len(taps), stride)
        total = windows[..., 0] * taps[0]
        for shift in range(1, len(taps)):
            total.add_(windows[..., shift], alpha=taps[shift])
        maps = total.mT
    return maps


def _similar_sizes(frames: SiftFrames, max_pixels: int) -> Iterator[np.ndarray]:
    """Groups of the images that have frames, each within `max_pixels` when padded to one size."""
    waiting = np.lexsort(frames.sizes.T)
    waiting = waiting[frames.counts[waiting].any(axis=1)]
    while len(waiting):
        padded = np.maximum.accumulate(frames.sizes[waiting]).prod(axis=1) * np.arange(1, len(waiting) + 1)
        members, waiting = np.split(waiting, [max(1, (padded <= max_pixels).sum())])
        yield members


def _pad(pixels: Tensor, first_pixels: Tensor, sizes: Tensor, shape: np.ndarray) -> Tensor:
    """(B, H, W) images, each extended by its own last row and column."""
    y, x = (_clamped(int(shape[axis]), sizes[:, axis]) for axis in range(2))
    return pixels[(first_pixels[:, None] + y * sizes[:, 1:])[:, :, None] + x[:, None, :]]


def _clamped(length: int, limits: Tensor) -> Tensor:
    return torch.arange(length, device=limits.device).minimum(limits[:, None] - 1)


def _orientation_maps(images: Tensor, sizes: Tensor, hog: bool) -> Tensor:
    """(B, orientations, H, W) gradient magnitude, split between the two nearest orientations."""
    image = torch.arange(len(images), device=images.device)[:, None, None]
    heights, widths = sizes.T[:, :, None, None]
    y = _clamped(images.shape[1], sizes[:, 0])[:, :, None]
    x = _clamped(images.shape[2], sizes[:, 1])[:, None, :]
    up, down = (y - 1).clamp(min=0), (y + 1).minimum(heights - 1)
    left, right = (x - 1).clamp(min=0), (x + 1).minimum(widths - 1)
    gy = (images[image, down, x] - images[image, up, x]) / (down - up)
    gx = (images[image, y, right] - images[image, y, left]) / (right - left)

    magnitude = _sqrt(gx.square() + gy.square(), MIN_SQUARED_GRADIENT)
    rise = gy.abs() + EPSILON
    r = torch.where(gx >= 0, gx - rise, gx + rise) / (gx.abs() + rise)
    angle = torch.where(gx >= 0, 1, 3) + (ANGLE_CUBIC * r.square() - ANGLE_LINEAR) * r
    angle = torch.where(gy < 0, -angle, angle)
    bins = torch.arange((HOG if hog else SIFT).orientations, device=images.device)[:, None, None]
    if hog:
        distance = (torch.where(angle < 0, angle + 4, angle)[:, None] * (9 / 4) - (bins + 0.5)).abs()
    else:
        distance = (angle[:, None] - ((bins + 3) % 8 - 3)).abs()
    return magnitude[:, None] * (1 - distance.minimum(len(bins) - distance)).clamp(min=0)


def _gather_cells(maps: Tensor, cells: Cells, image: Tensor, corners: Tensor) -> Tensor:
    """The raw histograms of the frames whose first cells lie `corners` (y, x) past the grid's start."""
    b, side = cells.size, len(cells.weights)
    pooled = smooth(maps, 1 - np.abs(np.arange(1 - b, b)) / b, cells.start, cells.pitch).permute(0, 2, 3, 1)
    y, x = ((corners[..., None] + b * torch.arange(side, device=maps.device)) // cells.pitch).unbind(1)
    window = send(np.outer(cells.weights, cells.weights), maps.device, maps.dtype)
    return (pooled[image[:, None, None], y[:, :, None], x[:, None, :]] * window[..., None]).flatten(1)


def _normalize(histograms: Tensor, min_mass: float, root: bool) -> Tensor:
    clipped = (histograms / (histograms.norm(dim=1, keepdim=True) + EPSILON)).clamp(max=CLIP)
    if root:
        values = _sqrt(clipped / (clipped.sum(dim=1, keepdim=True) + EPSILON), 1e-30)
    else:
        values = clipped / (clipped.norm(dim=1, keepdim=True) + EPSILON)
    return values * (histograms.sum(dim=1, keepdim=True) >= min_mass)


def _sqrt(squares: Tensor, smallest: float) -> Tensor:
    """The root, or zero under `smallest`, with a finite derivative."""
    return squares.clamp(min=smallest).sqrt() * (squares >= smallest)
