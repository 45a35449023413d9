"""Multi-scale dense RootSIFT."""

import math
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import references, vlfeat
from benchmarks.case import OURS, Case, Job, on_all_cores, resident
from benchmarks.source import BIN_SIZES, STEP, Source, dense_sift

# On a CPU small batches stay in cache, but a batch of one takes a far slower convolution in oneDNN.
KORNIA_CPU_BATCH, KORNIA_GPU_BATCH = 2, 64


def prepare(source: Source) -> tuple[list[np.ndarray], np.ndarray]:
    images = source.images(source.load.images)
    return images, references.phow(images[0], STEP, BIN_SIZES)


def ours(images: list[np.ndarray], device: str) -> Job:
    sift, pixels = dense_sift(device), [resident(image, device) for image in images]
    return Job(lambda: sift.transform(pixels), lambda: sift.transform(pixels)[0])


def vlfeat_phow(images: list[np.ndarray], device: str) -> Job:
    describe = on_all_cores(lambda image: vlfeat.phow(image, STEP, BIN_SIZES)[1], len(images))
    return Job(lambda: describe(images), lambda: describe(images[:1])[0])


def kornia(images: list[np.ndarray], device: str) -> Job:
    import torch

    side = round(math.sqrt(np.mean([image.size for image in images])))
    squares = np.array([Image.fromarray(image).resize((side, side)) for image in images])
    pixels, describe = torch.as_tensor(squares, device=device)[:, None], _kornia_phow(device)
    if device == "cpu":
        torch.set_num_threads(1)
        run = partial(on_all_cores(describe), pixels.split(KORNIA_CPU_BATCH))
        return Job(run, count=lambda _: len(images))
    torch.backends.cudnn.benchmark = True
    return Job(lambda: list(map(describe, pixels.split(KORNIA_GPU_BATCH))), count=lambda _: len(images))


def _kornia_phow(device: str) -> Any:
    import torch
    from kornia.feature import DenseSIFTDescriptor
    from kornia.filters import filter2d_separable, get_gaussian_kernel1d

    scales = [
        (
            get_gaussian_kernel1d(2 * math.ceil(4 * size / 6) + 1, size / 6).to(device),
            DenseSIFTDescriptor(spatial_bin_size=size, stride=STEP, padding=0).to(device),
        )
        for size in BIN_SIZES
    ]

    @torch.inference_mode()
    def describe(batch: torch.Tensor) -> list[torch.Tensor]:
        return [sift(filter2d_separable(batch, taps, taps, "replicate")) for taps, sift in scales]

    return describe


SIFT = Case(
    "sift",
    "image",
    "RootSIFT at step 4 and bin sizes 4, 6 and 8, from pixels that are on the device. "
    "kornia gets equal squares of the same area, to batch; its descriptor differs, so it has no error.",
    prepare,
    cpu={OURS: ours, "VLFeat": vlfeat_phow, "kornia": kornia},
    cuda={OURS: ours, "kornia": kornia},
)
