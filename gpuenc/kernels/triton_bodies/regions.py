"""One pass merges, scales and roots tiles of blocks and measures them; a second brings them to length."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from gpuenc.arrays import send
from gpuenc.kernels.torch_bodies import regions
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.tiling import ceil_div, power_of_two

TILE = 2048  # values that a program holds at once
PER_WARP = 512
MAX_REGIONS = 1024  # every program of the second pass looks at all regions of its image
TINY = tl.constexpr(2.0**-126)  # the GPU's roots take smaller numbers for zero


def unit_regions(
    cells: Tensor, members: Tensor, sizes: Tensor, factors: Tensor | None, power: float, per_block: bool
) -> Tensor:
    (B, C, G, D), R = cells.shape, sizes.shape[0]
    if not 0 < power <= 1 or R > MAX_REGIONS:
        return regions.unit_regions(cells, members, sizes, factors, power, per_block)
    cells, factors = cells.contiguous(), None if factors is None else factors.contiguous()
    if R == 1:
        vectors, layout = cells.view(B, G * D), None
    else:
        bounds = np.cumsum([R + 1, *sizes.tolist()])  # of each region's members, which follow them
        vectors = cells.new_empty(B, R * G * D)
        layout = send(np.concatenate([bounds, members.numpy()]), cells.device)
    width = power_of_two(D, 1, TILE)
    blocks = power_of_two(G, 1, TILE // width)
    tiles = ceil_div(G, blocks)
    squares = cells.new_empty(B * R * tiles, 1 + blocks * bool(per_block))
    shape = {"R": R, "G": G, "D": D, "PER_BLOCK": bool(per_block), "BLOCKS": blocks, "WIDTH": width}
    grid, warps = (B * R * tiles,), ceil_div(blocks * width, PER_WARP)
    _merge[grid](cells, layout, factors, vectors, squares, C, float(power), **shape, num_warps=warps)
    span = power_of_two(R, 1, MAX_REGIONS)
    _scale[grid](
        vectors, squares, span, power_of_two(tiles, 1, MAX_REGIONS // span), **shape, num_warps=warps
    )
    return vectors


@triton.jit
def inverse_length(squares: tl.tensor) -> tl.tensor:
    """Zero for what is too short to measure."""
    return tl.where(squares < TINY, 0.0, tl.rsqrt(tl.maximum(squares, TINY)))


@triton.jit
def _signed_power(values: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    if POWER != 1:
        magnitudes = tl.abs(values)
        if POWER == 0.5:
            magnitudes = tl.sqrt(magnitudes)
        else:
            magnitudes = tl.where(values == 0, 0.0, tl.exp2(POWER * tl.log2(tl.maximum(magnitudes, TINY))))
        values = tl.where(values < 0, -magnitudes, magnitudes)
    return values


@triton.jit
def _locate(
    R: tl.constexpr, G: tl.constexpr, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's number, image, region and blocks. Neighbours read the same cells, which stay in cache."""
    program, tiles = tl.program_id(0).to(tl.int64), (G + BLOCKS - 1) // BLOCKS
    blocks = program // R % tiles * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    return program, program // R // tiles, program % R, blocks


@kernel()
def _merge(
    cells: tl.tensor,
    layout: tl.tensor,
    factors: tl.tensor,
    vectors: tl.tensor,
    squares: tl.tensor,
    C: tl.constexpr,
    POWER: tl.constexpr,
    R: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile's row of `squares` gets its share of the region's squared length, then any blocks' scales."""
    program, image, region, g = _locate(R, G, BLOCKS)
    block = (image * R + region) * G + g
    sums = tl.zeros((BLOCKS, WIDTH), tl.float32)
    for first in range(0, D, WIDTH):
        d = first + tl.arange(0, WIDTH)[None, :]
        live, sources = (g < G) & (d < D), cells + (image * C * G + g) * D + d
        if layout is None:
            values = tl.load(sources, live, 0.0)
        else:
            values = tl.zeros((BLOCKS, WIDTH), tl.float32)
            for member in range(tl.load(layout + region), tl.load(layout + region + 1)):
                values += tl.load(sources + tl.load(layout + member) * G * D, live, 0.0)
        if factors is not None:
            values *= tl.load(factors + block, g < G, 0.0)
        values = _signed_power(values, POWER)
        if layout is not None or factors is not None or POWER != 1:
            tl.store(vectors + block * D + d, values, live)
        sums += values * values
    if PER_BLOCK:
        scales = inverse_length(tl.sum(sums, 1))
        tl.store(squares + program * (1 + BLOCKS), tl.sum((scales > 0).to(tl.float32)))
        tl.store(squares + program * (1 + BLOCKS) + 1 + tl.arange(0, BLOCKS), scales)
    else:
        tl.store(squares + program, tl.sum(sums))


@kernel()
def _scale(
    vectors: tl.tensor,
    squares: tl.tensor,
    REGIONS: tl.constexpr,
    STEP: tl.constexpr,
    R: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program, image, region, g = _locate(R, G, BLOCKS)
    TILES: tl.constexpr = (G + BLOCKS - 1) // BLOCKS
    PITCH: tl.constexpr = 1 + BLOCKS * PER_BLOCK
    r, shares = tl.arange(0, REGIONS), tl.zeros((STEP, REGIONS), tl.float32)
    for first in range(0, TILES, STEP):
        tile = first + tl.arange(0, STEP)[:, None]
        places = (image * TILES + tile) * R + r[None, :]
        shares += tl.load(squares + places * PITCH, (tile < TILES) & (r < R)[None, :], 0.0)
    scales = inverse_length(tl.sum(shares, 0))
    scale = tl.sum(tl.where(r == region, scales, 0.0)) * inverse_length(tl.sum((scales > 0).to(tl.float32)))
    if PER_BLOCK:
        scale *= tl.load(squares + program * PITCH + 1 + tl.arange(0, BLOCKS)[:, None])
    for first in range(0, D, WIDTH):
        d = first + tl.arange(0, WIDTH)[None, :]
        live, pointers = (g < G) & (d < D), vectors + ((image * R + region) * G + g) * D + d
        tl.store(pointers, tl.load(pointers, live, 0.0) * scale, live)
