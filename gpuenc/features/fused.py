"""Several descriptors of the same patches, joined into one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import Device
from gpuenc.descriptors import Descriptors
from gpuenc.features.base import LocalFeatures
from gpuenc.features.hog import DenseHOG
from gpuenc.features.kornia_sift import KorniaSIFT
from gpuenc.features.sift import DenseSIFT
from gpuenc.io.images import luma
from gpuenc.parameters import check_flags

Part = DenseSIFT | DenseHOG  # a plain union, for `isinstance`


class FusedFeatures(LocalFeatures):
    """Join the descriptors that several extractors take at the same centres.

    Each part keeps its own normalisation, and the joined row is not scaled again.

    Args:
        parts: extractors with one step and the same patch sizes. By default SIFT without the root and
            HOG, of 16-pixel patches at step 8, which gives 128 + 36 values.
        append_xy: append x − ½ and y − ½. `ImageEncoder` appends them after its PCA.
        device: where all the work runs, whatever the parts' own `device` says.
    """

    def __init__(
        self, parts: Sequence[Part] | None = None, *, append_xy: bool = False, device: Device = "auto"
    ) -> None:
        self.parts = parts
        self.append_xy = append_xy
        self.device = device

    @property
    def color(self) -> bool:  # type: ignore[override]
        return any(part.color for part in self._parts())

    def check_parameters(self) -> None:
        check_flags(append_xy=self.append_xy)
        parts = self._parts()
        if not isinstance(parts, list | tuple) or not parts:
            raise ValueError(f"parts must be a list of extractors, not {parts!r}")
        for index, part in enumerate(parts):
            if not isinstance(part, Part):
                raise ValueError(f"parts[{index}] must be a grid of SIFT or HOG descriptors, not {part!r}")
            part.check_parameters()
            if part.append_xy:
                raise ValueError(f"parts[{index}] has append_xy on; set that on FusedFeatures instead")
            if _grid_of(part) != _grid_of(parts[0]):
                raise ValueError(
                    f"the parts' centres do not coincide: parts[0] has {_grid_of(parts[0])}, and "
                    f"parts[{index}] has {_grid_of(part)}. A patch is 4 SIFT bins or 2 HOG cells wide"
                )

    def footprint(self, height: int, width: int) -> int:
        return sum(part.footprint(height, width) for part in self._parts())

    def describe(self, pixels: Tensor, sizes: np.ndarray) -> Descriptors:
        grey = luma(*pixels.unbind(1)) if self.color else pixels
        described = [part.describe(pixels if part.color else grey, sizes) for part in self._parts()]
        return described[0].with_values(torch.cat([sets.values for sets in described], dim=1))

    def _parts(self) -> Sequence[Part]:
        if self.parts is None:
            return [DenseSIFT(step=8, bin_sizes=(4,), root=False), DenseHOG(step=8)]
        return self.parts


class _Grid(NamedTuple):
    step: int
    patches: list[int]
    first_centres: list[float]

    def __str__(self) -> str:
        return f"step {self.step}, patches of {self.patches} pixels and first centres at {self.first_centres}"


def _grid_of(part: Part) -> _Grid:
    scales, kornia = part.scales(), isinstance(part, KorniaSIFT)
    centres = [s.start + 1.5 * s.bin_size + 0.5 * (kornia and s.bin_size % 2 == 0) for s in scales]
    return _Grid(scales[0].step, [4 * scale.bin_size for scale in scales], centres)
