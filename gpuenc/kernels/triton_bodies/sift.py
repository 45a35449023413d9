"""Dense SIFT for every image and scale of a batch at once.

One image at one scale is a job, with a row in a table. A job has a number of programs that suits
its area, and in each stage those programs stride through the job's outputs.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.kernels import layout
from gpuenc.kernels.layout import SiftFrames, starts_of

PIXELS_PER_PROGRAM = 2048
ANGLE_CUBIC, ANGLE_LINEAR = tl.constexpr(layout.ANGLE_CUBIC), tl.constexpr(layout.ANGLE_LINEAR)
CLIP, EPSILON = tl.constexpr(layout.CLIP), tl.constexpr(layout.EPSILON)
MIN_SQUARED_GRADIENT = tl.constexpr(layout.MIN_SQUARED_GRADIENT)

# The table's columns. PIXELS to FILTER are the job's starts in the arrays of those names.
HEIGHT, WIDTH, ROWS, COLUMNS, CELL_ROWS, CELL_COLUMNS = map(tl.constexpr, range(6))
STEP, BIN_SIZE, START, PITCH, RADIUS, FIRST_PROGRAM, PROGRAMS = map(tl.constexpr, range(6, 13))
PIXELS, PLANES, STRIPES, CELLS, VALUES, FILTER, FIELDS = map(tl.constexpr, range(13, 20))


def orientation_cells(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool
) -> tuple[Tensor, Tensor]:
    values, positions = pixels.new_empty(frames.total, 128), pixels.new_empty(frames.total, 2)
    if frames.total == 0:
        return values, positions
    filters = [np.concatenate([scale.cell_weights(), scale.blur_taps()]) for scale in frames.scales]
    table, (area, stripe_count, cell_count) = _jobs(frames, np.array([len(f) for f in filters]))
    owners = np.repeat(np.arange(len(table), dtype=np.int32), table[:, PROGRAMS.value])
    jobs, grid = (send(table, pixels.device), send(owners, pixels.device)), (len(owners),)
    taps = send(np.concatenate(filters).astype(np.float32), pixels.device)

    planes, blurred = pixels.new_empty(2 * area), pixels.new_empty(area)
    stripes, cells = pixels.new_empty(8 * stripe_count), pixels.new_empty(8 * cell_count)
    _blur[grid](*jobs, pixels, taps, planes, VERTICAL=True)
    _blur[grid](*jobs, planes, taps, blurred, VERTICAL=False)
    _gradient[grid](*jobs, blurred, planes)
    _pool_down[grid](*jobs, planes, stripes)
    _pool_across[grid](*jobs, stripes, cells)
    _describe[grid](*jobs, cells, taps, values, positions, float(min_contrast), ROOT=bool(root))
    return values, positions


def _jobs(frames: SiftFrames, filter_sizes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The table, and the total numbers of pixels, vertically pooled pixels and cells."""
    image, scale = frames.counts.nonzero()
    settings = np.array([(s.step, s.bin_size, s.start, s.pitch) for s in frames.scales])[scale].T
    step, b, _, pitch = settings
    (height, width), grid = frames.sizes[image].T, frames.grids[image, scale].T
    cell_rows, cell_columns = ((grid - 1) * step + 3 * b) // pitch + 1
    sizes = height * width, cell_rows * width, cell_rows * cell_columns
    programs = -(-sizes[0] // PIXELS_PER_PROGRAM)
    columns = (
        *(height, width, *grid, cell_rows, cell_columns),
        *(*settings, (filter_sizes[scale] - 4) // 2, starts_of(programs), programs),
        *(frames.first_pixels[image], *map(starts_of, sizes), frames.first_rows[image, scale]),
        starts_of(filter_sizes)[scale],
    )
    return np.stack(columns, axis=1).astype(np.int64), [int(size.sum()) for size in sizes]


@triton.jit
def _job(table: tl.tensor, owners: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of the table, its rank within the job, and the job's number of programs."""
    job = table + tl.load(owners + tl.program_id(0)) * FIELDS
    return job, tl.program_id(0) - _get(job, FIRST_PROGRAM), _get(job, PROGRAMS)


@triton.jit
def _get(job: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(job + field).to(tl.int32)


@triton.jit
def _clamp(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), length - 1)


@triton.jit
def _blur(
    table: tl.tensor,
    owners: tl.tensor,
    source: tl.tensor,
    taps: tl.tensor,
    target: tl.tensor,
    VERTICAL: tl.constexpr,
) -> None:
    job, rank, programs = _job(table, owners)
    height, width, radius = _get(job, HEIGHT), _get(job, WIDTH), _get(job, RADIUS)
    source += tl.load(job + (PIXELS if VERTICAL else PLANES))
    target += tl.load(job + PLANES)
    taps += _get(job, FILTER) + 4 + radius
    for first in range(rank * 1024, height * width, programs * 1024):
        at = tl.minimum(first + tl.arange(0, 1024), height * width - 1)
        y, x = at // width, at % width
        sums = tl.zeros((1024,), tl.float32)
        for u in range(-radius, radius + 1):
            neighbor = _clamp(y + u, height) * width + x if VERTICAL else y * width + _clamp(x + u, width)
            sums += tl.load(source + neighbor) * tl.load(taps + u)
        tl.store(target + at, sums)


@triton.jit
def _gradient(table: tl.tensor, owners: tl.tensor, blurred: tl.tensor, polar: tl.tensor) -> None:
    """Write each pixel's gradient magnitude, then its angle in bins from −4 to 4."""
    job, rank, programs = _job(table, owners)
    height, width = _get(job, HEIGHT), _get(job, WIDTH)
    blurred += tl.load(job + PLANES)
    polar += 2 * tl.load(job + PLANES)
    for first in range(rank * 1024, height * width, programs * 1024):
        at = tl.minimum(first + tl.arange(0, 1024), height * width - 1)
        y, x = at // width, at % width
        up, down, left, right = (
            _clamp(y - 1, height),
            _clamp(y + 1, height),
            _clamp(x - 1, width),
            _clamp(x + 1, width),
        )
        gy = (tl.load(blurred + down * width + x) - tl.load(blurred + up * width + x)) * tl.where(
            down - up == 2, 0.5, 1.0
        )
        gx = (tl.load(blurred + y * width + right) - tl.load(blurred + y * width + left)) * tl.where(
            right - left == 2, 0.5, 1.0
        )
        square, rise = gx * gx + gy * gy, tl.abs(gy) + EPSILON
        r = tl.where(gx >= 0, gx - rise, gx + rise) / (tl.abs(gx) + rise)
        angle = tl.where(gx >= 0, 1.0, 3.0) + (ANGLE_CUBIC * r * r - ANGLE_LINEAR) * r
        tl.store(polar + at, tl.where(square >= MIN_SQUARED_GRADIENT, tl.sqrt(square), 0.0))
        tl.store(polar + height * width + at, tl.where(gy < 0, -angle, angle))


@triton.jit
def _pool_down(table: tl.tensor, owners: tl.tensor, polar: tl.tensor, stripes: tl.tensor) -> None:
    """Spread the magnitudes over eight bins, and pool them vertically: (cell rows, width, 8)."""
    job, rank, programs = _job(table, owners)
    height, width, b = _get(job, HEIGHT), _get(job, WIDTH), _get(job, BIN_SIZE)
    count, start, pitch = _get(job, CELL_ROWS) * width, _get(job, START), _get(job, PITCH)
    polar += 2 * tl.load(job + PLANES)
    stripes += 8 * tl.load(job + STRIPES)
    orientation = tl.arange(0, 8)[None, :]
    bins = ((orientation + 3) % 8 - 3).to(tl.float32)
    for first in range(rank * 256, count, programs * 256):
        at = tl.minimum(first + tl.arange(0, 256), count - 1)[:, None]
        y, x = start + at // width * pitch, at % width
        sums = tl.zeros((256, 8), tl.float32)
        for u in range(1 - b, b):
            pixel = polar + _clamp(y + u, height) * width + x
            distance = tl.abs(tl.load(pixel + height * width) - bins)
            sums += tl.maximum(tl.maximum(1 - distance, distance - 7), 0.0) * (
                tl.load(pixel) * (b - tl.abs(u))
            )
        tl.store(stripes + at * 8 + orientation, sums * (1.0 / b))


@triton.jit
def _pool_across(table: tl.tensor, owners: tl.tensor, stripes: tl.tensor, cells: tl.tensor) -> None:
    job, rank, programs = _job(table, owners)
    width, columns, b = _get(job, WIDTH), _get(job, CELL_COLUMNS), _get(job, BIN_SIZE)
    count, start, pitch = _get(job, CELL_ROWS) * columns, _get(job, START), _get(job, PITCH)
    stripes += 8 * tl.load(job + STRIPES)
    cells += 8 * tl.load(job + CELLS)
    orientation = tl.arange(0, 8)[None, :]
    for first in range(rank * 128, count, programs * 128):
        at = tl.minimum(first + tl.arange(0, 128), count - 1)[:, None]
        row, x = at // columns * width, start + at % columns * pitch
        sums = tl.zeros((128, 8), tl.float32)
        for u in range(1 - b, b):
            sums += tl.load(stripes + (row + _clamp(x + u, width)) * 8 + orientation) * (b - tl.abs(u))
        tl.store(cells + at * 8 + orientation, sums * (1.0 / b))


@triton.jit
def _describe(
    table: tl.tensor,
    owners: tl.tensor,
    cells: tl.tensor,
    taps: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    min_contrast: tl.tensor,
    ROOT: tl.constexpr,
) -> None:
    job, rank, programs = _job(table, owners)
    columns, cell_columns, b = _get(job, COLUMNS), _get(job, CELL_COLUMNS), _get(job, BIN_SIZE)
    count, step, pitch = _get(job, ROWS) * columns, _get(job, STEP), _get(job, PITCH)
    index = tl.arange(0, 128)[None, :]
    cell_y, cell_x = index // 32, index // 8 % 4
    window = tl.load(taps + _get(job, FILTER) + cell_y) * tl.load(taps + _get(job, FILTER) + cell_x)
    within = (
        cells + 8 * tl.load(job + CELLS) + (cell_y * cell_columns + cell_x) * (b // pitch) * 8 + index % 8
    )
    for first in range(rank * 32, count, programs * 32):
        frame = tl.minimum(first + tl.arange(0, 32), count - 1)[:, None]
        y, x, row = frame // columns, frame % columns, tl.load(job + VALUES) + frame
        histogram = tl.load(within + (y * cell_columns + x) * (step // pitch) * 8) * window
        strong = tl.sum(histogram, 1, keep_dims=True) >= min_contrast * (3 * b + 1) * (3 * b + 1)
        length = tl.sqrt(tl.sum(histogram * histogram, 1, keep_dims=True))
        clipped = tl.minimum(histogram * tl.where(strong, 1 / (length + EPSILON), 0.0), CLIP)
        if ROOT:
            descriptor = tl.sqrt(clipped * (1 / (tl.sum(clipped, 1, keep_dims=True) + EPSILON)))
        else:
            descriptor = clipped * (1 / (tl.sqrt(tl.sum(clipped * clipped, 1, keep_dims=True)) + EPSILON))
        tl.store(values + row * 128 + index, descriptor)
        # Exact division, so that a frame on the border of two regions falls as it does elsewhere.
        centre = _get(job, START) + 1.5 * b + 0.5
        tl.store(positions + row * 2, tl.div_rn(x * step + centre, _get(job, WIDTH).to(tl.float32)))
        tl.store(positions + row * 2 + 1, tl.div_rn(y * step + centre, _get(job, HEIGHT).to(tl.float32)))
