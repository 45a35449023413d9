"""Dense SIFT in bands of frame rows, with the eight orientations of a pixel or cell in one vector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import (
    ANGLE_CUBIC,
    ANGLE_LINEAR,
    CLIP,
    EPSILON,
    MIN_SQUARED_GRADIENT,
    SiftFrames,
    work_list,
)
from gpuenc.kernels.numba_bodies.runtime import blank, helper, kernel, run, view
from gpuenc.kernels.numba_bodies.simd import (
    STEP,
    absolute,
    item,
    load,
    maximum,
    minimum,
    sqrt,
    store,
    total,
    zeros,
)

BAND_PIXELS = 512  # height of a band, which bounds the cells held at once
BIN_ANGLES = np.array([0, 1, 2, 3, 4, -3, -2, -1], np.float32)
f32 = np.float32


def orientation_cells(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool
) -> tuple[Tensor, Tensor]:
    values, positions = blank(frames.total, 128, zeroed=False), np.empty((frames.total, 2), f32)
    flat, scales = view(pixels), frames.scales
    filters = [(s.blur_taps().astype(f32), np.outer(*2 * [s.cell_weights()]).astype(f32)) for s in scales]

    steps = np.array([scale.step for scale in scales])
    bands = -(-frames.grids[..., 0] * steps // BAND_PIXELS) * (frames.counts > 0)
    if 0 < bands.sum() < 4 * torch.get_num_threads():  # a lone image must fill every core too
        bands *= torch.get_num_threads() // np.gcd(bands.sum(), torch.get_num_threads())
    bands = bands.clip(max=frames.grids[..., 0])
    tasks, most_cells = [], 0
    for job, band in zip(*(column.tolist() for column in work_list(bands.ravel())), strict=True):
        at = image, index = divmod(job, len(scales))
        (height, width), (rows, columns), scale = (
            frames.sizes[image].tolist(),
            frames.grids[at].tolist(),
            scales[index],
        )
        first, stop = rows * band // bands[at], rows * (band + 1) // bands[at]
        picture = flat[frames.first_pixels[image] :][: height * width].reshape(height, width)
        out = slice(frames.first_rows[at] + first * columns, frames.first_rows[at] + stop * columns)
        grid = (scale.start + first * scale.step, scale.start, stop - first, columns)
        spacing = (scale.step, scale.bin_size, scale.pitch)
        tasks.append((picture, *filters[index], *grid, *spacing, values[out], positions[out]))
        reach = 3 * scale.bin_size // scale.pitch + 1
        cells = [(count - 1) * scale.step // scale.pitch + reach for count in (stop - first, columns)]
        most_cells = max(most_cells, cells[0] * cells[1])

    margin = max(len(taps) + 2 * scale.bin_size for (taps, _), scale in zip(filters, scales, strict=True))
    line = int(frames.sizes[:, 1].max()) + margin + 2 * STEP
    line -= line % STEP
    run(
        _band,
        tasks,
        *(f32(min_contrast), bool(root)),
        scratch=lambda: (
            blank(3, line),
            blank(line),
            blank(3, line),
            blank(2, line * 8),
            blank(most_cells * 8),
        ),
    )
    return torch.from_numpy(values), torch.from_numpy(positions)


@kernel
def _band(
    image: np.ndarray,
    taps: np.ndarray,
    window: np.ndarray,
    top: int,
    left: int,
    rows: int,
    columns: int,
    step: int,
    b: int,
    pitch: int,
    values: np.ndarray,
    positions: np.ndarray,
    min_contrast: float,
    root: bool,
    blurred: np.ndarray,
    line: np.ndarray,
    polar: np.ndarray,
    oriented: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Describe rows × columns frames, the first of which has its first cell on pixel (top, left)."""
    height, width = image.shape
    cell_rows = ((rows - 1) * step + 3 * b) // pitch + 1
    cell_columns = ((columns - 1) * step + 3 * b) // pitch + 1
    for at in range(0, cell_rows * cell_columns * 8, 8):
        store(cells, at, zeros(cells, 8))

    next_to_blur, pooled_row = max(top - b, 0), -1
    for y in range(top - b + 1, top + (cell_rows - 1) * pitch + b):
        source = min(max(y, 0), height - 1)
        if source != pooled_row:
            up, down, pooled_row = max(source - 1, 0), min(source + 1, height - 1), source
            while next_to_blur <= down:
                _blur_row(image, next_to_blur, taps, line, blurred[next_to_blur % 3])
                next_to_blur += 1
            _gradient_row(blurred[up % 3], blurred[source % 3], blurred[down % 3], down - up, width, polar)
            _orient_row(polar, width, b, oriented[0])
            _pool_row(oriented[0], left, cell_columns, b, pitch, oriented[1])
        for cell_row in range(
            max((y - top - b) // pitch + 1, 0), min((y - top + b - 1) // pitch + 1, cell_rows)
        ):
            weight = f32(b - abs(y - top - cell_row * pitch)) / f32(b)
            for at in range(0, cell_columns * 8, 8):
                target = cell_row * cell_columns * 8 + at
                store(cells, target, load(cells, target, 8) + load(oriented[1], at, 8) * weight)

    min_mass, hop, apart = min_contrast * f32((3 * b + 1) * (3 * b + 1)), step // pitch * 8, b // pitch * 8
    for row in range(rows):
        for column in range(columns):
            frame, corner = row * columns + column, (row * cell_columns + column) * hop
            _describe(cells, corner, apart, apart * cell_columns, window, min_mass, root, values[frame])
            positions[frame, 0] = f32(left + column * step + 1.5 * b + 0.5) / f32(width)
            positions[frame, 1] = f32(top + row * step + 1.5 * b + 0.5) / f32(height)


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
def _orient_row(polar: np.ndarray, width: int, margin: int, out: np.ndarray) -> None:
    """Spread each magnitude over eight bins, and repeat the end pixels over a margin on both sides."""
    bins = load(BIN_ANGLES, 0, 8)
    for x in range(width):
        distance = absolute(bins - polar[1, x])
        share = maximum(maximum(distance * -1 + 1, distance - 7), 0)
        store(out, (margin + x) * 8, share * polar[0, x])
    for x in range(margin):
        store(out, x * 8, load(out, margin * 8, 8))
        store(out, (margin + width + x) * 8, load(out, (margin + width - 1) * 8, 8))


@helper
def _pool_row(oriented: np.ndarray, left: int, count: int, b: int, pitch: int, out: np.ndarray) -> None:
    """Filter with the triangle 1 − |u| / b, as the mean of the b nested boxes that add up to it."""
    inverse = f32(1) / f32(b)
    for cell in range(count):
        centre = (b + left + cell * pitch) * 8
        box = boxes = load(oriented, centre, 8)
        for u in range(8, b * 8, 8):
            box += load(oriented, centre - u, 8) + load(oriented, centre + u, 8)
            boxes += box
        store(out, cell * 8, boxes * inverse)


@helper
def _describe(
    cells: np.ndarray,
    corner: int,
    across: int,
    down: int,
    window: np.ndarray,
    min_mass: float,
    root: bool,
    out: np.ndarray,
) -> None:
    sums: Any = zeros(cells, 8)
    squares = sums
    for cell in range(16):
        histogram = load(cells, corner + cell // 4 * down + cell % 4 * across, 8) * item(window, cell)
        store(out, cell * 8, histogram)
        sums += histogram
        squares += histogram * histogram
    scale = f32(1) / (np.sqrt(total(squares)) + f32(EPSILON)) if total(sums) >= min_mass else f32(0)
    norms = zeros(cells, STEP)
    for at in range(0, 128, STEP):
        clipped = minimum(load(out, at, STEP) * scale, CLIP)
        store(out, at, clipped)
        norms += clipped if root else clipped * clipped
    scale = f32(1) / ((total(norms) if root else np.sqrt(total(norms))) + f32(EPSILON))
    for at in range(0, 128, STEP):
        value = load(out, at, STEP) * scale
        store(out, at, sqrt(value) if root else value)
