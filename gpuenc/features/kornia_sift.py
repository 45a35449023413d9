"""Dense SIFT by kornia."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import send
from gpuenc.chunks import chunks
from gpuenc.descriptors import Descriptors
from gpuenc.features.sift import DenseSIFT, at_frames
from gpuenc.kernels.layout import SiftFrames, SiftScale


class KorniaSIFT(DenseSIFT):
    """kornia's `DenseSIFTDescriptor`, with the parameters, blur, frames and layout of `DenseSIFT`.

    It is a different descriptor, with narrower cells and no Gaussian window, so a model fitted on one
    does not suit the other. For an even bin size its centres lie half a pixel right of and below VLFeat's.
    """

    def _describe_channel(self, pixels: Tensor, frames: SiftFrames, min_contrast: float) -> Descriptors:
        values, positions = pixels.new_empty(frames.total, 128), pixels.new_empty(frames.total, 2)
        pictures = pixels.split(frames.sizes.prod(axis=1).tolist())
        for size, members in _equal_sizes(frames, pixels.device):
            images = torch.stack([pictures[member] for member in members]).view(-1, 1, *size)
            for index, scale in enumerate(frames.scales):
                if count := frames.counts[members[0], index]:
                    rows = send(frames.first_rows[members, index, None] + np.arange(count), pixels.device)
                    grid = frames.grids[members[0], index].tolist()
                    values[rows], positions[rows] = self._describe_scale(images, scale, grid, min_contrast)
        return at_frames(values, positions, frames)

    def _describe_scale(
        self, images: Tensor, scale: SiftScale, grid: list[int], min_contrast: float
    ) -> tuple[Tensor, Tensor]:
        from kornia.filters import spatial_gradient

        b, even, (rows, columns) = scale.bin_size, 1 - scale.bin_size % 2, grid
        shift = scale.start + even  # kornia's grid starts half a pixel before the image for an even b
        # On CUDA, float64 keeps cuDNN's convolutions out of TF32, which torch allows them by default.
        images = kernels.smooth(images.double() if images.is_cuda else images, scale.blur_taps())
        images = images[..., shift:, shift:].contiguous()
        with torch.autocast(images.device.type, enabled=False):
            describe = _descriptor(b, scale.step, bool(self.root), images.device, images.dtype)
            # On a CPU, a wide convolution takes five times longer for one image than for two.
            twice = len(images) == 1 and b > 6 and images.is_cpu
            maps = describe(images.repeat(2, 1, 1, 1))[:1] if twice else describe(images)
            magnitudes = spatial_gradient(images, mode="diff").square().sum(dim=2).sqrt()
            contrast = torch.nn.functional.avg_pool2d(magnitudes, 3 * b + 1 - even, scale.step)
        # VLFeat sums the gradient over (4b)² pixels under its window, and divides by (3b + 1)².
        contrast = contrast * (scale.cell_weights().sum() * b / (3 * b + 1)) ** 2
        maps = maps[..., :rows, :columns] * (contrast[..., :rows, :columns] >= min_contrast)
        values = maps.unflatten(1, (8, 16)).permute(0, 3, 4, 2, 1).reshape(len(images), -1, 128)

        y, x = np.mgrid[:rows, :columns].reshape(2, -1) * scale.step + scale.start + 1.5 * b + even / 2
        positions = np.stack([x + 0.5, y + 0.5], axis=1) / (np.array(images.shape[:1:-1]) + shift)
        return values.float(), send(positions.astype(np.float32), images.device)


def _equal_sizes(frames: SiftFrames, device: torch.device) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Bounded groups of images of one size, since kornia takes no other."""
    for size in np.unique(frames.sizes, axis=0):
        members = np.flatnonzero((frames.sizes == size).all(axis=1))
        for group in chunks(len(members), 4 * int(size.prod()), device):
            yield size, members[group]


@cache
@torch.inference_mode(False)  # the module outlives its first caller's mode
def _descriptor(bin_size: int, step: int, root: bool, device: torch.device, dtype: torch.dtype) -> Any:
    from kornia.feature import DenseSIFTDescriptor

    with torch.random.fork_rng(devices=[]):  # its convolutions draw weights before it overwrites them
        module = DenseSIFTDescriptor(spatial_bin_size=bin_size, rootsift=root, stride=step, padding=0)
    return module.to(device, dtype).requires_grad_(False)
