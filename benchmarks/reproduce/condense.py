"""Long vectors as short ones with the same inner products, which is all that a linear classifier sees."""

from time import process_time

import numpy as np
import torch

from benchmarks.reproduce.plan import Normalization
from gpuenc.normalize import signed_power, unit_rows

JITTER = 1e-5  # of the Gram matrix's diagonal: above its rounding, which twin pictures would expose


def normalized_gram(
    plain: np.ndarray, regions: int, normalization: Normalization, train: list[int]
) -> tuple[np.ndarray, float]:
    """The inner products of improved Fisher vectors, from plain ones, and the CPU seconds to improve them."""
    gram, seconds = np.zeros((len(plain), len(plain))), 0.0
    for region in np.split(plain, regions, axis=1)[: normalization.regions]:
        started, block = process_time(), np.empty_like(region)
        for place, row in enumerate(torch.from_numpy(region)):  # a row stays in the cache
            row = signed_power(row, normalization.power)
            block[place] = (unit_rows(row) if normalization.unit_length else row).numpy()
        seconds += process_time() - started
        gram += block @ block.T
    if not normalization.unit_length:  # one factor for all, so that C means the same as for unit vectors
        return gram / np.median(gram.diagonal()[train]), seconds
    lengths = np.sqrt(gram.diagonal().clip(min=1))
    return gram / lengths / lengths[:, None], seconds


def coordinates(gram: np.ndarray) -> np.ndarray:
    """N rows of N values whose inner products are `gram`: the vectors, in a basis of their own span."""
    gram = gram.astype(np.float64)
    np.fill_diagonal(gram, gram.diagonal() + JITTER * gram.diagonal().clip(min=1))
    return np.linalg.cholesky(gram).astype(np.float32)
