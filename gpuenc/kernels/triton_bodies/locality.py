"""Small systems that stay in registers: a matrix is a tuple of entries, each a vector over the rows."""

# mypy: disable-error-code="assignment"
# (The tuples grow while the kernel compiles, which mypy takes for a change of type.)

import triton
import triton.language as tl
from torch import Tensor

from gpuenc.kernels.torch_bodies import locality
from gpuenc.kernels.triton_bodies.product import centred

MAX_UNKNOWNS = 7  # larger systems do not fit the registers
ROWS, WIDTH = 32, 16


def solve_locally(x: Tensor, atoms: Tensor, words: Tensor, free: Tensor, ridge: float) -> Tensor:
    (N, D), k = x.shape, words.shape[1]
    if k > MAX_UNKNOWNS:
        return locality.solve_locally(x, atoms, words, free, ridge)
    solutions = x.new_empty(N, k)
    _solve_locally[(triton.cdiv(N, ROWS),)](x, atoms, words, free, solutions, N, ridge, k, D, ROWS, WIDTH)
    return solutions


@triton.jit(do_not_specialize=["N"])
def _solve_locally(
    x: tl.tensor,
    atoms: tl.tensor,
    words: tl.tensor,
    free: tl.tensor,
    solutions: tl.tensor,
    N: tl.tensor,
    ridge: tl.tensor,
    k: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(place, N - 1)
    products = _products(x + row * D, atoms, words + row * k, k, D, WIDTH)
    trace = products[0]
    for i in tl.static_range(1, k):
        trace += products[i * (i + 3) // 2]
    scale = 1 / tl.where(trace > 0, trace, 1.0)

    system = ()
    for i in tl.static_range(k):
        for j in tl.static_range(k):
            entry = products[i * (i + 1) // 2 + j if j <= i else j * (j + 1) // 2 + i] * scale
            if i == j:
                entry += ridge
            system += (tl.where(tl.load(free + row * k + j), entry, 1.0 if i == j else 0.0),)
        system += (tl.full(row.shape, 1, tl.float64),)
    for pivot in tl.static_range(k):
        system = _eliminate(system, pivot, k)
    for i in tl.static_range(k):
        tl.store(solutions + row * k + i, system[i * (k + 1) + k], place < N)


@triton.jit
def _products(
    rows: tl.tensor, atoms: tl.tensor, words: tl.tensor, k: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """The lower triangle of Z Zᵀ, row by row."""
    neighbors, products = (), ()
    for i in tl.static_range(k):
        neighbors += (atoms + tl.load(words + i) * D,)
        for _ in tl.static_range(i + 1):
            products += (tl.zeros(rows.shape, tl.float64),)
    for first in range(0, D, WIDTH):
        z, sums = (), ()
        for i in tl.static_range(k):
            z += (centred(neighbors[i], rows, None, first, D, WIDTH).to(tl.float64),)
            for j in tl.static_range(i + 1):
                sums += (products[i * (i + 1) // 2 + j] + tl.sum(z[i] * z[j], 1, keep_dims=True),)
        products = sums
    return products


@triton.jit
def _eliminate(system: tl.tuple, pivot: tl.constexpr, k: tl.constexpr) -> tl.tuple:
    """One Gauss-Jordan step on a k × (k + 1) system, whose pivots are all positive."""
    inverse, result = 1 / system[pivot * (k + 2)], ()
    for i in tl.static_range(k):
        for j in tl.static_range(k + 1):
            entry = system[pivot * (k + 1) + j] * inverse
            if i != pivot:
                entry = system[i * (k + 1) + j] - system[i * (k + 1) + pivot] * entry
            result += (entry,)
    return result
