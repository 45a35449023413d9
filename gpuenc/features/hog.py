"""Dense histograms of oriented gradients, on the frames of dense SIFT."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from gpuenc.arrays import Device
from gpuenc.descriptors import Descriptors
from gpuenc.features.base import LocalFeatures
from gpuenc.features.sift import aligned_scales, check_grids, describe_frames
from gpuenc.kernels.layout import HOG, SiftFrames, SiftScale
from gpuenc.parameters import check_flags, check_number


class DenseHOG(LocalFeatures):
    """HOG blocks (Dalal and Triggs, 2005) on a regular grid: 2 × 2 cells of 9 unsigned orientations, L2-Hys.

    A block with cells of c pixels covers the patch that `DenseSIFT` describes with bin size c / 2, and
    lies at the same centres. Rows run by scale, then y, then x. Value t + 9 ix + 18 iy is the orientation
    (t + ½) 20° of cell (iy, ix), with y pointing down.

    Args:
        step: pixels between neighbouring descriptors.
        cell_sizes: the side of a cell at each scale, a multiple of 4.
        contrast_threshold: descriptors with a lower mean gradient, for pixels in [0, 1], become zeros.
        append_xy: append x − ½ and y − ½. `ImageEncoder` appends them after its PCA.
    """

    color = False

    def __init__(
        self,
        step: int = 8,
        cell_sizes: Sequence[int] = (8,),
        *,
        contrast_threshold: float = 0.005,
        append_xy: bool = False,
        device: Device = "auto",
    ) -> None:
        self.step = step
        self.cell_sizes = cell_sizes
        self.contrast_threshold = contrast_threshold
        self.append_xy = append_xy
        self.device = device

    def check_parameters(self) -> None:
        check_grids(self.step, self.cell_sizes, "cell", example=[8, 12, 16])
        if any(size % 4 for size in self.cell_sizes):  # others would centre their cells between pixels
            raise ValueError(f"cell_sizes must be multiples of 4, not {self.cell_sizes!r}")
        check_number("contrast_threshold", self.contrast_threshold, allow_zero=True)
        check_flags(append_xy=self.append_xy)

    def footprint(self, height: int, width: int) -> int:
        descriptors = height * width // int(self.step) ** 2 * HOG.width
        return len(self.cell_sizes) * (2 * descriptors + 8 * height * width)

    def scales(self) -> tuple[SiftScale, ...]:
        return aligned_scales(int(self.step), [int(size) // 2 for size in self.cell_sizes], blur=False)

    def describe(self, pixels: Tensor, sizes: np.ndarray) -> Descriptors:
        frames = SiftFrames(sizes, self.scales())
        return describe_frames(pixels, frames, float(self.contrast_threshold), root=False, hog=True)
