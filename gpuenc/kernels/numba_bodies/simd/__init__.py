"""Short vectors for Numba code, which keep the inner loops in registers.

They are LLVM's generic vectors, so the same code compiles for AVX2, AVX-512 and NEON, and for float64.
"""

from gpuenc.kernels.numba_bodies.simd.arithmetic import (
    absolute,
    int16_pairs,
    largest,
    maximum,
    minimum,
    multiply_add,
    power_of_two,
    rounded,
    sqrt,
    to_float,
    total,
    totals,
    where_less,
    with_sign_of,
)
from gpuenc.kernels.numba_bodies.simd.bits import (
    bits_at_least,
    bits_up_to,
    count_bits,
    lowest_bit,
    pairs_at,
    places_of_bits,
)
from gpuenc.kernels.numba_bodies.simd.memory import (
    item,
    load,
    load_grid,
    load_part,
    prefetch,
    store,
    store_part,
    transpose_tile,
)
from gpuenc.kernels.numba_bodies.simd.vector import LANES, STEP, lanes_in, spread, vector_of, zeros

__all__ = [
    "LANES",
    "STEP",
    "absolute",
    "bits_at_least",
    "bits_up_to",
    "count_bits",
    "int16_pairs",
    "item",
    "lanes_in",
    "largest",
    "load",
    "load_grid",
    "load_part",
    "lowest_bit",
    "maximum",
    "minimum",
    "multiply_add",
    "pairs_at",
    "places_of_bits",
    "power_of_two",
    "prefetch",
    "rounded",
    "spread",
    "sqrt",
    "store",
    "store_part",
    "to_float",
    "total",
    "totals",
    "transpose_tile",
    "vector_of",
    "where_less",
    "with_sign_of",
    "zeros",
]
