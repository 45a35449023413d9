"""Dense SIFT or HOG for every image and scale of a batch at once.

One image at one scale is a job, with a row in a table. A job has a number of programs that suits
its area, and in each stage those programs stride through the job's outputs.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.kernels import layout
from gpuenc.kernels.layout import Cells, SiftFrames, starts_of

PIXELS_PER_PROGRAM = 2048
ANGLE_CUBIC, ANGLE_LINEAR = tl.constexpr(layout.ANGLE_CUBIC), tl.constexpr(layout.ANGLE_LINEAR)
CLIP, EPSILON = tl.constexpr(layout.CLIP), tl.constexpr(layout.EPSILON)
MIN_SQUARED_GRADIENT = tl.constexpr(layout.MIN_SQUARED_GRADIENT)

# The table's columns. PIXELS to FILTER are the job's starts in the arrays of those names.
HEIGHT, WIDTH, ROWS, COLUMNS, CELL_ROWS, CELL_COLUMNS = map(tl.constexpr, range(6))
STEP, CELL_SIZE, START, PITCH, SPAN, RADIUS, FIRST_PROGRAM, PROGRAMS = map(tl.constexpr, range(6, 14))
PIXELS, PLANES, STRIPES, CELLS, VALUES, FILTER, FIELDS = map(tl.constexpr, range(14, 21))


def orientation_cells(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool, hog: bool = False
) -> tuple[Tensor, Tensor]:
    side, orientations, lanes = histogram = layout.HOG if hog else layout.SIFT
    values, positions = pixels.new_empty(frames.total, histogram.width), pixels.new_empty(frames.total, 2)
    if frames.total == 0:
        return values, positions
    pools = [scale.cells(hog) for scale in frames.scales]
    filters = [np.concatenate([c.weights, s.blur_taps()]) for c, s in zip(pools, frames.scales, strict=True)]
    table, (area, stripe_count, cell_count) = _jobs(frames, pools, side, np.array([len(f) for f in filters]))
    owners = np.repeat(np.arange(len(table), dtype=np.int32), table[:, PROGRAMS.value])
    jobs, grid = (send(table, pixels.device), send(owners, pixels.device)), (len(owners),)
    taps = send(np.concatenate(filters).astype(np.float32), pixels.device)

    planes, blurred = pixels.new_empty(2 * area), pixels.new_empty(area)
    stripes, cells = pixels.new_empty(lanes * stripe_count), pixels.new_empty(lanes * cell_count)
    _blur[grid](*jobs, pixels, taps, planes, side, VERTICAL=True)
    _blur[grid](*jobs, planes, taps, blurred, side, VERTICAL=False)
    _gradient[grid](*jobs, blurred, planes)
    _pool_down[grid](*jobs, planes, stripes, lanes, HOG=bool(hog))
    _pool_across[grid](*jobs, stripes, cells, lanes)
    _describe[grid](
        *jobs, cells, taps, values, positions, float(min_contrast), side, orientations, lanes, ROOT=bool(root)
    )
    return values, positions


def _jobs(
    frames: SiftFrames, pools: list[Cells], side: int, filter_sizes: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """The table, and the total numbers of pixels, vertically pooled pixels and cells."""
    image, scale = frames.counts.nonzero()
    pairs = zip(frames.scales, pools, strict=True)
    settings = np.array([(s.step, c.size, c.start, c.pitch, c.span) for s, c in pairs])[scale].T
    step, b, _, pitch, _ = settings
    (height, width), grid = frames.sizes[image].T, frames.grids[image, scale].T
    cell_rows, cell_columns = ((grid - 1) * step + (side - 1) * b) // pitch + 1
    sizes = height * width, cell_rows * width, cell_rows * cell_columns
    programs = -(-sizes[0] // PIXELS_PER_PROGRAM)
    columns = (
        *(height, width, *grid, cell_rows, cell_columns),
        *(*settings, (filter_sizes[scale] - side) // 2, starts_of(programs), programs),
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
    SIDE: tl.constexpr,
    VERTICAL: tl.constexpr,
) -> None:
    job, rank, programs = _job(table, owners)
    height, width, radius = _get(job, HEIGHT), _get(job, WIDTH), _get(job, RADIUS)
    source += tl.load(job + (PIXELS if VERTICAL else PLANES))
    target += tl.load(job + PLANES)
    taps += _get(job, FILTER) + SIDE + radius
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
def _pool_down(
    table: tl.tensor,
    owners: tl.tensor,
    polar: tl.tensor,
    stripes: tl.tensor,
    LANES: tl.constexpr,
    HOG: tl.constexpr,
) -> None:
    """Spread the magnitudes over the bins, and pool them vertically: (cell rows, width, LANES)."""
    job, rank, programs = _job(table, owners)
    height, width, b = _get(job, HEIGHT), _get(job, WIDTH), _get(job, CELL_SIZE)
    count, start, pitch = _get(job, CELL_ROWS) * width, _get(job, START), _get(job, PITCH)
    polar += 2 * tl.load(job + PLANES)
    stripes += LANES * tl.load(job + STRIPES)
    orientation = tl.arange(0, LANES)[None, :]
    bins = orientation + 0.5 if HOG else ((orientation + 3) % 8 - 3).to(tl.float32)
    for first in range(rank * 256, count, programs * 256):
        at = tl.minimum(first + tl.arange(0, 256), count - 1)[:, None]
        y, x = start + at // width * pitch, at % width
        sums = tl.zeros((256, LANES), tl.float32)
        for u in range(1 - b, b):
            pixel = polar + _clamp(y + u, height) * width + x
            angle = tl.load(pixel + height * width)
            if HOG:
                angle = tl.where(angle < 0, angle + 4, angle) * (9 / 4)
            distance = tl.abs(angle - bins)
            sums += tl.maximum(tl.maximum(1 - distance, distance - (8 if HOG else 7)), 0.0) * (
                tl.load(pixel) * (b - tl.abs(u))
            )
        tl.store(stripes + at * LANES + orientation, sums * (1.0 / b))


@triton.jit
def _pool_across(
    table: tl.tensor, owners: tl.tensor, stripes: tl.tensor, cells: tl.tensor, LANES: tl.constexpr
) -> None:
    job, rank, programs = _job(table, owners)
    width, columns, b = _get(job, WIDTH), _get(job, CELL_COLUMNS), _get(job, CELL_SIZE)
    count, start, pitch = _get(job, CELL_ROWS) * columns, _get(job, START), _get(job, PITCH)
    stripes += LANES * tl.load(job + STRIPES)
    cells += LANES * tl.load(job + CELLS)
    orientation = tl.arange(0, LANES)[None, :]
    for first in range(rank * 128, count, programs * 128):
        at = tl.minimum(first + tl.arange(0, 128), count - 1)[:, None]
        row, x = at // columns * width, start + at % columns * pitch
        sums = tl.zeros((128, LANES), tl.float32)
        for u in range(1 - b, b):
            sums += tl.load(stripes + (row + _clamp(x + u, width)) * LANES + orientation) * (b - tl.abs(u))
        tl.store(cells + at * LANES + orientation, sums * (1.0 / b))


@triton.jit
def _describe(
    table: tl.tensor,
    owners: tl.tensor,
    cells: tl.tensor,
    taps: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    min_contrast: tl.tensor,
    SIDE: tl.constexpr,
    ORIENTATIONS: tl.constexpr,
    LANES: tl.constexpr,
    ROOT: tl.constexpr,
) -> None:
    job, rank, programs = _job(table, owners)
    columns, cell_columns, b = _get(job, COLUMNS), _get(job, CELL_COLUMNS), _get(job, CELL_SIZE)
    count, step, pitch = _get(job, ROWS) * columns, _get(job, STEP), _get(job, PITCH)
    index, span = tl.arange(0, SIDE * SIDE * LANES)[None, :], _get(job, SPAN)
    cell_y, cell_x, lane = index // (SIDE * LANES), index // LANES % SIDE, index % LANES
    window = tl.load(taps + _get(job, FILTER) + cell_y) * tl.load(taps + _get(job, FILTER) + cell_x)
    if ORIENTATIONS < LANES:
        window = tl.where(lane < ORIENTATIONS, window, 0.0)
    within = cells + (tl.load(job + CELLS) + (cell_y * cell_columns + cell_x) * (b // pitch)) * LANES + lane
    for first in range(rank * 32, count, programs * 32):
        frame = tl.minimum(first + tl.arange(0, 32), count - 1)[:, None]
        y, x, row = frame // columns, frame % columns, tl.load(job + VALUES) + frame
        histogram = tl.load(within + (y * cell_columns + x) * (step // pitch) * LANES) * window
        strong = tl.sum(histogram, 1, keep_dims=True) >= min_contrast * span * span
        length = tl.sqrt(tl.sum(histogram * histogram, 1, keep_dims=True))
        clipped = tl.minimum(histogram * tl.where(strong, 1 / (length + EPSILON), 0.0), CLIP)
        if ROOT:
            descriptor = tl.sqrt(clipped * (1 / (tl.sum(clipped, 1, keep_dims=True) + EPSILON)))
        else:
            descriptor = clipped * (1 / (tl.sqrt(tl.sum(clipped * clipped, 1, keep_dims=True)) + EPSILON))
        out = values + row * (SIDE * SIDE * ORIENTATIONS)
        if ORIENTATIONS < LANES:
            tl.store(out + index // LANES * ORIENTATIONS + lane, descriptor, mask=lane < ORIENTATIONS)
        else:
            tl.store(out + index, descriptor)
        # Exact division, so that a frame on the border of two regions falls as it does elsewhere.
        centre = _get(job, START) + (SIDE - 1) / 2 * b + 0.5
        tl.store(positions + row * 2, tl.div_rn(x * step + centre, _get(job, WIDTH).to(tl.float32)))
        tl.store(positions + row * 2 + 1, tl.div_rn(y * step + centre, _get(job, HEIGHT).to(tl.float32)))
