"""Dense SIFT with VLFeat's conventions."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, send
from gpuenc.descriptors import Descriptors, offsets_of
from gpuenc.features.base import LocalFeatures
from gpuenc.io.images import luma
from gpuenc.kernels.layout import SiftFrames, SiftScale
from gpuenc.parameters import check_flags, check_integer, check_number

MAX_BIN_SIZE = 1024


class DenseSIFT(LocalFeatures):
    """SIFT descriptors on a regular grid at several scales, as VLFeat's `vl_phow` computes them.

    For each bin size b the image is blurred with σ = b / 6, and the grids are shifted so that their
    centres line up. Rows run by scale, then y, then x. Value t + 8 ix + 32 iy is orientation t of cell
    (iy, ix).

    Args:
        step: pixels between neighbouring descriptors.
        bin_sizes: the side of a cell at each scale; a descriptor covers 4 × 4 cells.
        root: RootSIFT: L1-normalise and take square roots.
        contrast_threshold: descriptors with a lower mean gradient, for pixels in [0, 1], become zeros.
        color: join the descriptors of the three opponent channels (384 values). Luma decides the contrast.
        append_xy: append x − ½ and y − ½. `ImageEncoder` appends them after its PCA.
    """

    def __init__(
        self,
        step: int = 4,
        bin_sizes: Sequence[int] = (4, 6, 8),
        *,
        root: bool = True,
        contrast_threshold: float = 0.005,
        color: bool = False,
        append_xy: bool = False,
        device: Device = "auto",
    ) -> None:
        self.step = step
        self.bin_sizes = bin_sizes
        self.root = root
        self.contrast_threshold = contrast_threshold
        self.color = color
        self.append_xy = append_xy
        self.device = device

    def check_parameters(self) -> None:
        check_grids(self.step, self.bin_sizes, "bin", example=[4, 6, 8])
        check_number("contrast_threshold", self.contrast_threshold, allow_zero=True)
        check_flags(root=self.root, color=self.color, append_xy=self.append_xy)

    def footprint(self, height: int, width: int) -> int:
        descriptors = height * width // int(self.step) ** 2 * (384 if self.color else 128)
        return len(self.bin_sizes) * (2 * descriptors + 8 * height * width)

    def scales(self) -> tuple[SiftScale, ...]:
        return aligned_scales(int(self.step), [int(b) for b in self.bin_sizes], blur=True)

    def describe(self, pixels: Tensor, sizes: np.ndarray) -> Descriptors:
        frames = SiftFrames(sizes, self.scales())
        if not self.color:
            return self._describe_channel(pixels, frames, float(self.contrast_threshold))
        intensity, *chroma = _opponent_channels(pixels)
        sets = self._describe_channel(intensity, frames, float(self.contrast_threshold))
        textured = sets.values.any(dim=1, keepdim=True) | bool(self.contrast_threshold == 0)
        others = [self._describe_channel(channel, frames, 0).values * textured for channel in chroma]
        return sets.with_values(torch.cat([sets.values, *others], dim=1))

    def _describe_channel(self, pixels: Tensor, frames: SiftFrames, min_contrast: float) -> Descriptors:
        return describe_frames(pixels, frames, min_contrast, self.root)


def aligned_scales(step: int, bin_sizes: Sequence[int], blur: bool) -> tuple[SiftScale, ...]:
    """One grid for each bin size, shifted so that their centres line up."""
    return tuple(SiftScale(step, b, int(1.5 * (max(bin_sizes) - b)), blur * b / 6) for b in bin_sizes)


def describe_frames(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool, hog: bool = False
) -> Descriptors:
    return at_frames(*kernels.orientation_cells(pixels, frames, min_contrast, root, hog), frames)


def at_frames(values: Tensor, positions: Tensor, frames: SiftFrames) -> Descriptors:
    sides = np.tile([4 * scale.bin_size for scale in frames.scales], len(frames.sizes))
    sides, counts = send(np.stack([sides, frames.counts.ravel()]), values.device)
    scales = sides.float().repeat_interleave(counts, output_size=len(values))
    return Descriptors(values, offsets_of(frames.counts.sum(axis=1)), positions, scales)


def check_grids(step: int, sizes: Sequence[int], unit: str, example: list[int]) -> None:
    if np.ndim(sizes) != 1 or len(sizes) == 0:
        raise ValueError(f"{unit}_sizes must be a list such as {example}, not {sizes!r}")
    for size in sizes:
        check_grid(step, size, unit)


def check_grid(step: int, size: int, unit: str = "bin") -> None:
    check_integer("step", step)
    check_integer(f"a {unit} size", size)
    if max(step, size) > MAX_BIN_SIZE:
        raise ValueError(f"step and {unit} size may be at most {MAX_BIN_SIZE}, not {step} and {size}")


def _opponent_channels(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As in VLFeat, a little luma in the colour channels gives grey areas a defined descriptor."""
    red, green, blue = pixels.unbind(1)
    intensity = luma(red, green, blue)
    red_green, yellow_blue = (red - green) / math.sqrt(2), (red + green - 2 * blue) / math.sqrt(6)
    return intensity, red_green + 0.01 * intensity, yellow_blue + 0.01 * intensity
