"""Seeded random choices. They are made on the host, so a seed picks the same rows on every device."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from torch import Tensor

from gpuenc.arrays import send


def draw_seed(random_state: Any) -> int:
    """A seed from scikit-learn's `random_state`: None, a whole number or a RandomState."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def choose(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """`size` different numbers under `count`, or all of them if there are fewer, in rising order."""
    return np.sort(rng.choice(count, size, replace=False)) if size < count else np.arange(count)


def sample_rows(rows: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    return rows if len(rows) <= size else rows[send(choose(len(rows), size, rng), rows.device)]
