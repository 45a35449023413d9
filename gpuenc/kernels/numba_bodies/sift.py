"""Dense SIFT and HOG in bands of frame rows, with the orientations of a pixel or cell in one vector."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    SiftScale,
    work_list,
)
from gpuenc.kernels.numba_bodies.runtime import Constant, blank, helper, kernel, run, view
from gpuenc.kernels.numba_bodies.simd import (
    STEP,
    absolute,
    item,
    load,
    load_grid,
    maximum,
    minimum,
    sqrt,
    store,
    total,
    zeros,
)

BAND_PIXELS = 512  # height of a band, which bounds the cells held at once
SIFT_BINS = np.array([0, 1, 2, 3, 4, -3, -2, -1], np.float32)
HOG_BINS = np.arange(0.5, HOG.lanes, dtype=np.float32)
f32 = np.float32


def orientation_cells(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool, hog: bool = False
) -> tuple[Tensor, Tensor]:
    histogram, flat, scales = HOG if hog else SIFT, view(pixels), frames.scales
    values, positions = blank(frames.total, histogram.width, zeroed=False), np.empty((frames.total, 2), f32)
    pools, filters = zip(*(_filters(scale, hog) for scale in scales), strict=True)

    steps = np.array([scale.step for scale in scales])
    bands = -(-frames.grids[..., 0] * steps // BAND_PIXELS) * (frames.counts > 0)
    if 0 < bands.sum() < 4 * torch.get_num_threads():  # a lone image must fill every core too
        bands *= torch.get_num_threads() // np.gcd(bands.sum(), torch.get_num_threads())
    bands = bands.clip(max=frames.grids[..., 0])
    tasks, most_cells = [], 0
    for job, band in zip(*(column.tolist() for column in work_list(bands.ravel())), strict=True):
        at = image, index = divmod(job, len(scales))
        (height, width), (rows, columns) = frames.sizes[image].tolist(), frames.grids[at].tolist()
        step, (size, start, pitch, span, _) = scales[index].step, pools[index]
        first, stop = rows * band // bands[at], rows * (band + 1) // bands[at]
        picture = flat[frames.first_pixels[image] :][: height * width].reshape(height, width)
        out = slice(frames.first_rows[at] + first * columns, frames.first_rows[at] + stop * columns)
        grid = (start + first * step, start, stop - first, columns, step, size, pitch, span)
        tasks.append((picture, *filters[index], *grid, values[out], positions[out]))
        reach = (histogram.side - 1) * size // pitch + 1
        cells = [(count - 1) * step // pitch + reach for count in (stop - first, columns)]
        most_cells = max(most_cells, cells[0] * cells[1])

    margin = max(len(taps) + 2 * pool.size for (taps, _), pool in zip(filters, pools, strict=True))
    line = int(frames.sizes[:, 1].max()) + margin + 2 * STEP
    line -= line % STEP
    run(
        _hog_band if hog else _sift_band,
        tasks,
        *(f32(min_contrast), bool(root)),
        scratch=lambda: (
            blank(3, line),
            blank(line),
            blank(3, line),
            blank(2, line * histogram.lanes),
            blank(most_cells * histogram.lanes),
            blank(HOG.side**2 * HOG.lanes),
        ),
    )
    return torch.from_numpy(values), torch.from_numpy(positions)


@lru_cache(maxsize=64)
def _filters(scale: SiftScale, hog: bool) -> tuple[Cells, tuple[np.ndarray, np.ndarray]]:
    """The cells, the blur, and the (side², lanes) weights of a frame, with zeros in the lanes that pad."""
    cells, histogram = scale.cells(hog), HOG if hog else SIFT
    used = np.arange(histogram.lanes) < histogram.orientations
    window = np.outer(np.outer(cells.weights, cells.weights), used)
    return cells, (scale.blur_taps().astype(f32), window.astype(f32))


# A vector's length must be a constant, so each descriptor has its own compiled copy of `_band`.
@kernel
def _sift_band(*arguments: Any) -> None:
    _band(arguments, SIFT_BINS, 4, 8, 8)


@kernel
def _hog_band(*arguments: Any) -> None:
    _band(arguments, HOG_BINS, 2, 9, 16)


@helper
def _band(
    arguments: tuple[Any, ...], bins: np.ndarray, side: Constant, orientations: int, lanes: Constant
) -> None:
    """Describe rows × columns frames, the first of which has its first cell on pixel (top, left)."""
    image, taps, window, top, left, rows, columns, step, b, pitch, span, values, positions = arguments[:13]
    min_contrast, root, blurred, line, polar, oriented, cells, padded = arguments[13:]
    height, width = image.shape
    cell_rows = ((rows - 1) * step + (side - 1) * b) // pitch + 1
    cell_columns = ((columns - 1) * step + (side - 1) * b) // pitch + 1
    for at in range(0, cell_rows * cell_columns * lanes, lanes):
        store(cells, at, zeros(cells, lanes))

    next_to_blur, pooled_row = max(top - b, 0), -1
    for y in range(top - b + 1, top + (cell_rows - 1) * pitch + b):
        source = min(max(y, 0), height - 1)
        if source != pooled_row:
            up, down, pooled_row = max(source - 1, 0), min(source + 1, height - 1), source
            while next_to_blur <= down:
                _blur_row(image, next_to_blur, taps, line, blurred[next_to_blur % 3])
                next_to_blur += 1
            _gradient_row(blurred[up % 3], blurred[source % 3], blurred[down % 3], down - up, width, polar)
            if orientations == HOG.orientations:
                _drop_signs(polar[1], width)
            _orient_row(polar, width, b, load(bins, 0, lanes), orientations, lanes, oriented[0])
            _pool_row(oriented[0], left, cell_columns, b, pitch, lanes, oriented[1])
        for cell_row in range(
            max((y - top - b) // pitch + 1, 0), min((y - top + b - 1) // pitch + 1, cell_rows)
        ):
            weight = f32(b - abs(y - top - cell_row * pitch)) / f32(b)
            for at in range(0, cell_columns * lanes, lanes):
                target = cell_row * cell_columns * lanes + at
                store(cells, target, load(cells, target, lanes) + load(oriented[1], at, lanes) * weight)

    min_mass, centre = min_contrast * f32(span * span), (side - 1) / 2 * b + 0.5
    hop, apart = step // pitch * lanes, b // pitch * lanes
    weights = load_grid(window, 0, lanes, side * lanes, side, lanes)
    for row in range(rows):
        for column in range(columns):
            frame, corner = row * columns + column, (row * cell_columns + column) * hop
            out = values[frame] if orientations == lanes else padded
            pooled = load_grid(cells, corner, apart, apart * cell_columns, side, lanes)
            store(out, 0, _normalized(pooled * weights, min_mass, root))
            if orientations < lanes:
                for cell in range(side * side):
                    for t in range(orientations):
                        store(values[frame], cell * orientations + t, item(padded, cell * lanes + t))
            positions[frame, 0] = f32(left + column * step + centre) / f32(width)
            positions[frame, 1] = f32(top + row * step + centre) / f32(height)


@helper
def _blur_row(image: np.ndarray, y: int, taps: np.ndarray, line: np.ndarray, out: np.ndarray) -> None:
    (height, width), radius = image.shape, len(taps) // 2
    for x in range(width):
        store(line, radius + x, 0)
    for tap in range(len(taps)):
        source, weight = min(max(y + tap - radius, 0), height - 1) * width, taps[tap]
        for x in range(width):
            store(line, radius + x, item(line, radius + x) + weight * item(image, source + x))
    for x in range(radius):
        line[x], line[radius + width + x] = line[radius], line[radius + width - 1]
    for x in range(0, width, STEP):
        sums = zeros(line, STEP)
        for tap in range(len(taps)):
            sums += load(line, x + tap, STEP) * taps[tap]
        store(out, x, sums)


@helper
def _gradient_row(
    above: np.ndarray, middle: np.ndarray, below: np.ndarray, apart: int, width: int, polar: np.ndarray
) -> None:
    """Write each pixel's gradient magnitude to polar[0], and its angle, in bins from −4 to 4, to polar[1]."""
    for x in range(0, width - 2, STEP):
        store(polar[2], x + 1, (load(middle, x + 2, STEP) - load(middle, x, STEP)) * 0.5)
    polar[2, 0], polar[2, width - 1] = middle[1] - middle[0], middle[width - 1] - middle[width - 2]
    scale = f32(1) / f32(apart)
    for x in range(width):
        gx, gy = polar[2, x], (below[x] - above[x]) * scale
        square, rise = gx * gx + gy * gy, abs(gy) + f32(EPSILON)
        r = (gx - rise if gx >= 0 else gx + rise) / (abs(gx) + rise)
        angle = (f32(1) if gx >= 0 else f32(3)) + (f32(ANGLE_CUBIC) * r * r - f32(ANGLE_LINEAR)) * r
        polar[0, x] = np.sqrt(square if square >= f32(MIN_SQUARED_GRADIENT) else f32(0))
        polar[1, x] = -angle if gy < 0 else angle


@helper
def _drop_signs(angles: np.ndarray, width: int) -> None:
    """Turn angles from −4 to 4 into HOG's, from 0 to 9 over half a turn."""
    for x in range(width):
        angles[x] = (angles[x] + f32(4) if angles[x] < 0 else angles[x]) * f32(9 / 4)


@helper
def _orient_row(
    polar: np.ndarray, width: int, margin: int, bins: Any, orientations: int, lanes: Constant, out: np.ndarray
) -> None:
    """Spread each magnitude over the bins, and repeat the end pixels over a margin on both sides."""
    for x in range(width):
        distance = absolute(bins - polar[1, x])
        share = maximum(maximum(distance * -1 + 1, distance - (orientations - 1)), 0)
        store(out, (margin + x) * lanes, share * polar[0, x])
    for x in range(margin):
        store(out, x * lanes, load(out, margin * lanes, lanes))
        store(out, (margin + width + x) * lanes, load(out, (margin + width - 1) * lanes, lanes))


@helper
def _pool_row(
    oriented: np.ndarray, left: int, count: int, b: int, pitch: int, lanes: Constant, out: np.ndarray
) -> None:
    """Filter with the triangle 1 − |u| / b, as the mean of the b nested boxes that add up to it."""
    inverse = f32(1) / f32(b)
    for cell in range(count):
        centre = (b + left + cell * pitch) * lanes
        box = boxes = load(oriented, centre, lanes)
        for u in range(lanes, b * lanes, lanes):
            box += load(oriented, centre - u, lanes) + load(oriented, centre + u, lanes)
            boxes += box
        store(out, cell * lanes, boxes * inverse)


@helper
def _normalized(histograms: Any, min_mass: float, root: bool) -> Any:
    scale = f32(1) / (np.sqrt(total(histograms * histograms)) + f32(EPSILON))
    clipped = minimum(histograms * (scale if total(histograms) >= min_mass else f32(0)), CLIP)
    if root:
        return sqrt(clipped * (f32(1) / (total(clipped) + f32(EPSILON))))
    return clipped * (f32(1) / (np.sqrt(total(clipped * clipped)) + f32(EPSILON)))
