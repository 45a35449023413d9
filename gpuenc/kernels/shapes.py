"""Empty results of each primitive, under its name and signature: all that `torch.compile` sees of it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.layout import Clusters, Moments, Segments, SiftFrames


def orientation_cells(
    pixels: Tensor, frames: SiftFrames, min_contrast: float, root: bool, hog: bool
) -> tuple[Tensor, Tensor]:
    return pixels.new_empty(frames.total, 36 if hog else 128), pixels.new_empty(frames.total, 2)


def smooth(maps: Tensor, taps: np.ndarray, start: int, stride: int) -> Tensor:
    return torch.empty_like(maps[..., start::stride, start::stride])


def project(x: Tensor, origin: Tensor, axes: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], axes.shape[0])


def nearest(x: Tensor, centers: Tensor, k: int) -> Tensor:
    return x.new_empty(x.shape[0], k, dtype=torch.int64)


def likeliest(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, k: int) -> Tensor:
    return nearest(x, means, k)


def sum_residuals(x: Tensor, segments: Segments, centers: Tensor) -> Tensor:
    return x.new_empty(segments.offsets.shape[0] - 1, x.shape[1])


def sum_clusters(x: Tensor, segments: Segments, centers: Tensor, unit_rows: bool) -> Clusters:
    count, (K, D) = segments.offsets.shape[0] - 1, centers.shape
    return Clusters(x.new_empty(count, K, D), x.new_empty(count, K).long(), x.new_empty(x.shape[0]).long())


def mixture_moments(x: Tensor, segments: Segments, weights: Tensor, means: Tensor, *_: Any) -> Moments:
    count, (K, D) = segments.offsets.shape[0] - 1, means.shape
    return Moments(x.new_empty(count, K), x.new_empty(count, 2, K, D), x.new_empty(count).double())


def mixture_densities(x: Tensor, weights: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weights.shape[0], dtype=torch.float64)


def densest_subset(candidates: Tensor, angles: Tensor, keep: int, pinned: Tensor | None) -> Tensor:
    return candidates.new_empty(candidates.shape[0], keep)


def solve_locally(x: Tensor, atoms: Tensor, words: Tensor, *_: Any) -> Tensor:
    return x.new_empty(words.shape)


def additive_gram(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0])


def lasso(x: Tensor, atoms: Tensor, alpha: float, rows: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = rows.shape[0], torch.library.get_ctx().new_dynamic_size(min=1)
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape), x.new_empty(rows.shape[0])


def nearest_within(x: Tensor, offsets: Tensor, k: int) -> Tensor:
    return nearest(x, x, k)


def hessian_blocks(x: Tensor, members: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*members.shape, members.shape[1])
