"""Each timed operation in plain float64 NumPy, sharing no code with any contender."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    if result.shape != reference.shape:
        raise ValueError(f"the result has shape {result.shape}, but the reference {reference.shape}")
    return float(np.linalg.norm(result - reference) / (np.linalg.norm(reference) or 1))


def phow(image: np.ndarray, step: int, bin_sizes: Sequence[int]) -> np.ndarray:
    """Multi-scale dense RootSIFT with VLFeat's conventions, its cheap arctangent among them."""
    scales = []
    for size in bin_sizes:
        sigma = size / 6
        taps = np.exp(-0.5 * (np.arange(-math.ceil(4 * sigma), math.ceil(4 * sigma) + 1) / sigma) ** 2)
        down, across = (_filter_matrix(np.arange(side), taps / taps.sum(), side) for side in image.shape)
        maps = _orientation_maps(down @ image @ across.T)
        start = math.floor(1.5 * (max(bin_sizes) - size))
        down, across = (_cell_matrices(side, start, step, size) for side in image.shape)
        raw = np.einsum("yih,thw,xjw->yxijt", down, maps, across, optimize=True).reshape(-1, 128)
        descriptors = _unit(np.sqrt(np.minimum(_unit(raw), 0.2)))
        scales.append(descriptors * (raw.sum(axis=1, keepdims=True) / (3 * size + 1) ** 2 >= 0.005))
    return np.concatenate(scales)


def fisher_vector(x: np.ndarray, mixture: Mixture) -> np.ndarray:
    """The improved Fisher vector, in VLFeat's layout."""
    posteriors = _posteriors(x, mixture)
    posteriors[posteriors < 1e-6] = 0
    first, second = [], []
    for q, weight, mean, variance in zip(posteriors.T, *_widened(mixture), strict=True):
        z = (x[q > 0] - mean) / np.sqrt(variance)
        first.append(q[q > 0] @ z / np.sqrt(weight))
        second.append(q[q > 0] @ (z**2 - 1) / np.sqrt(2 * weight))
    vector = np.concatenate(first + second)
    return _unit(np.sign(vector) * np.sqrt(np.abs(vector)))


def em_means(x: np.ndarray, mixture: Mixture) -> np.ndarray:
    """The means after one step of EM."""
    posteriors = _posteriors(x, mixture)
    return posteriors.T @ x / posteriors.sum(axis=0)[:, None]


def lloyd_centers(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """The centres after one step of Lloyd's algorithm, where each has a row."""
    x, centers = x.astype(np.float64), centers.astype(np.float64)
    half_norms = (centers**2).sum(axis=1) / 2
    labels = np.concatenate(
        [(half_norms - part @ centers.T).argmin(axis=1) for part in np.array_split(x, 64)]
    )
    return np.stack([x[labels == label].mean(axis=0) for label in range(len(centers))])


def _widened(mixture: Mixture) -> list[np.ndarray]:
    return [part.astype(np.float64) for part in mixture]


def _posteriors(x: np.ndarray, mixture: Mixture) -> np.ndarray:
    x, (weights, means, variances) = x.astype(np.float64), _widened(mixture)
    logits = np.hstack([x, x**2]) @ np.hstack([means / variances, -0.5 / variances]).T
    logits += np.log(weights) - 0.5 * (means**2 / variances + np.log(variances)).sum(axis=1)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-300)


def _filter_matrix(centers: np.ndarray, taps: np.ndarray, length: int) -> np.ndarray:
    """Rows that apply `taps` around each centre of a line, with its ends replicated."""
    matrix = np.zeros((len(centers), length))
    for shift, tap in enumerate(taps, -(len(taps) // 2)):
        matrix[np.arange(len(centers)), np.clip(centers + shift, 0, length - 1)] += tap
    return matrix


def _cell_matrices(length: int, start: int, step: int, size: int) -> np.ndarray:
    """(frames, 4, length) weights with which each frame's cells pool one axis."""
    corners, u = np.arange(start, length - 3 * size, step), np.arange(1 - size, size)
    cells = []
    for cell in range(4):
        window = np.exp(-0.5 * ((u + size * (cell - 1.5)) / (2 * size)) ** 2).mean()
        cells.append(_filter_matrix(corners + cell * size, window * (1 - np.abs(u) / size), length))
    return np.stack(cells, axis=1)


def _orientation_maps(image: np.ndarray) -> np.ndarray:
    gy, gx = np.gradient(image)
    side = np.where(gx >= 0, 1, -1)
    run, rise = np.abs(gx), np.abs(gy) + np.finfo(np.float32).eps  # VLFeat's guard against 0 / 0
    r = (run - rise) / (run + rise)
    angle = np.where(gy >= 0, 1, -1) * ((2 - side) * np.pi / 4 + (0.1821 * r**2 - 0.9675) * r * side)
    distance = np.abs((angle * 4 / np.pi - np.arange(8)[:, None, None] + 4) % 8 - 4)
    magnitude = np.hypot(gx, gy)
    magnitude[magnitude < 1e-4] = 0  # as VLFeat's fast square root has it
    return magnitude * np.maximum(1 - distance, 0)
