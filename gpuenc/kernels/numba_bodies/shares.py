"""Posteriors filed by component, for a batch of rows."""

from typing import Any, NamedTuple

import numpy as np

from gpuenc.kernels.numba_bodies.product import BLOCK
from gpuenc.kernels.numba_bodies.runtime import Float, blank, helper
from gpuenc.kernels.numba_bodies.simd import count_bits, item, pairs_at, places_of_bits, store

BATCH = 7 * BLOCK


class Shares(NamedTuple):
    """For each component, the rows of a batch with a posterior that counts."""

    counts: np.ndarray
    # Two views of (K, BATCH, 2) entries, each of which holds where the row starts and its posterior.
    row_starts: np.ndarray
    posteriors: np.ndarray

    @classmethod
    def blank(cls, K: int, dtype: np.dtype) -> "Shares":
        # An entry is written before it is known to count, and a list's padding goes to the last component.
        entries = blank(K * BATCH + 1, 2, dtype=dtype, zeroed=False)
        return cls(blank(K, dtype=np.int32), entries.view(f"i{entries.itemsize}"), entries)


@helper
def file_entry(shares: Shares, entry: int, row_start: int, posterior: Float) -> None:
    store(shares.row_starts, 2 * entry, row_start)
    store(shares.posteriors, 2 * entry + 1, posterior)


@helper
def file_rows(shares: Shares, entry: int, bits: int, first: int, width: int, posteriors: Any) -> int:
    """File the rows from `first` on whose bits are set, and return the next entry. LANES are written."""
    places = places_of_bits(bits, 0)
    store(shares.posteriors, 2 * entry, pairs_at(places, (places + first) * width, posteriors))
    return entry + count_bits(bits)


@helper
def filed(shares: Shares, entry: int) -> tuple[int, Float]:
    return item(shares.row_starts, 2 * entry), item(shares.posteriors, 2 * entry + 1)
