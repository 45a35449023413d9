"""The lasso with a program for each row, which keeps the inverse Gram matrix of its atoms in registers.

A round reads the Gram matrix's rows for the few atoms in use. Rows whose codes outgrow a program's slots
go on in a larger one, and the rare ones that none finishes go on in the torch body.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from gpuenc.kernels.torch_bodies import lasso as definition
from gpuenc.kernels.triton_bodies.launch import kernel
from gpuenc.kernels.triton_bodies.tiling import power_of_two

MAX_GRAM = 8192  # atoms
PROGRAMS = (32, 1), (64, 4), (128, 8)  # slots and warps
ROUNDING = tl.constexpr(1e-10)  # of a correlation, relative to the sizes of its terms
MIN_PIVOT = tl.constexpr(1e-9)  # relative; a dependent atom then causes a long step, which pushes another out


def lasso(x: Tensor, atoms: Tensor, *others: object) -> tuple[Tensor, Tensor, Tensor]:
    if len(atoms) > MAX_GRAM:
        return definition.lasso_by(_subtract_pull, definition.feature_sign, x, atoms, *others)
    wide = atoms.double()
    return definition.lasso_by(_subtract_pull, partial(_solve, wide @ wide.T), x, wide, *others)


def _subtract_pull(
    targets: Tensor,
    rows: Tensor,
    words: Tensor,
    values: Tensor,
    offsets: Tensor,
    others: Tensor,
    weights: Tensor,
) -> None:
    if len(others):
        sizes = targets.shape[1], words.shape[1], others.shape[1]
        _pull[(len(rows),)](targets, rows, words, values, offsets, others, weights, *sizes, num_warps=1)


def _solve(
    gram: Tensor, targets: Tensor, atoms: Tensor, alpha: float, ridge: Tensor, words: Tensor, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    N, K = targets.shape
    falls, waiting = targets.new_zeros(N, 1), targets.new_ones(N, dtype=torch.int8)
    constants = torch.stack([gram.new_full((), alpha), gram.diagonal().max()])  # a float argument is float32
    for slots, warps in PROGRAMS:
        words, values = (pad(part, (0, max(0, slots - part.shape[1]))) for part in (words, values))
        _feature_sign[(N,)](
            *(gram, targets, constants, ridge, words, values, falls, waiting, K, words.shape[1]),
            *(slots, power_of_two(K, 32, 512 * warps)),
            num_warps=warps,
        )
        unfinished, width = torch.stack([waiting.sum(), values.any(dim=0).sum()]).tolist()
        if not unfinished:
            return words[:, :width], values[:, :width], falls
    words, values, rest = definition.feature_sign(targets, atoms, alpha, ridge, words, values, waiting != 0)
    return words, values, falls + rest


@kernel("K", "width", "links", unaligned=["rows"])
def _pull(
    targets: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    others: tl.tensor,
    weights: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    links: tl.tensor,
) -> None:
    """Subtract the linked codes one after another. The atoms of one code are distinct."""
    targets += tl.program_id(0).to(tl.int64) * K
    row = tl.load(rows + tl.program_id(0))
    for link in range(tl.load(offsets + row) * links, tl.load(offsets + row + 1) * links):
        code, weight = tl.load(others + link) * width, tl.load(weights + link).to(tl.float64)
        for first in range(0, width, 32):
            slot = first + tl.arange(0, 32)
            value = tl.load(values + code + slot, slot < width, 0.0)
            at = targets + tl.load(words + code + slot, value != 0, 0)
            tl.store(at, tl.load(at, value != 0, 0.0) - weight * value, value != 0)
        tl.debug_barrier()


@triton.jit
def _at(vector: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, vector, 0))


@triton.jit
def _first(marked: tl.tensor) -> tl.tensor:
    """The first marked slot, or the number of slots."""
    return tl.min(tl.where(marked, tl.arange(0, marked.shape[0]), marked.shape[0]))


@triton.jit
def _enter(
    inverse: tl.tensor,
    products: tl.tensor,
    words: tl.tensor,
    used: tl.tensor,
    new: tl.tensor,
    square: tl.tensor,
) -> tl.tensor:
    """The inverse with one more atom, in the slot marked `new`. `products` is its row of the Gram matrix."""
    column = tl.load(products + words, used, 0.0)
    step = tl.sum(inverse * column[:, None], 0)
    pivot = tl.maximum(square - tl.sum(step * column), square * (1 + tl.sum(step * step)) * MIN_PIVOT)
    step = tl.where(new, -1.0, step)
    return inverse + step[:, None] * (step / pivot)[None, :]


@triton.jit
def _descend(
    inverse: tl.tensor, code: tl.tensor, signs: tl.tensor, slopes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Go to the minimum for these signs, dropping each atom that reaches zero. Also returns the fall."""
    slot = tl.arange(0, code.shape[0])
    fall, blocker = tl.zeros((), tl.float64), tl.zeros((), tl.int32)
    while blocker < code.shape[0]:
        step = tl.sum(inverse * slopes[:, None], 0)
        crosses = (code + step) * signs < 0
        crossings = tl.where(crosses, -code / tl.where(crosses, step, 1.0), 1.0)
        reach = tl.min(crossings)
        fall += tl.sum(slopes * step) * reach * (1 - reach / 2)
        code, slopes = code + reach * step, slopes * (1 - reach)
        blocker = _first(crosses & (crossings == reach))
        if blocker < code.shape[0]:
            stays = slot != blocker
            line = tl.sum(tl.where(stays[:, None], 0.0, inverse), 0)
            inverse -= line[:, None] * (line / _at(line, ~stays))[None, :]
            inverse = tl.where(stays[:, None] & stays[None, :], inverse, 0.0)
            code, signs = tl.where(stays, code, 0.0), tl.where(stays, signs, 0.0)
    return inverse, code, signs, fall


@triton.jit
def _most_correlated(
    gram: tl.tensor,
    targets: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    size: tl.tensor,
    K: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the atoms that the stored code does not use, that one and its correlation with the residual."""
    best, correlation = tl.zeros((), tl.int32), tl.zeros((), tl.float64)
    for first in range(0, K, TILE):
        k = first + tl.arange(0, TILE)
        sums, free = tl.load(targets + k, k < K, 0.0), k < K
        for slot in range(size):
            word = tl.load(words + slot).to(tl.int32)
            sums -= tl.load(values + slot) * tl.load(gram + word * K + k, k < K, 0.0)
            free &= k != word
        sums = tl.where(free, sums, 0.0)
        peak = tl.max(tl.abs(sums))
        if peak > tl.abs(correlation):
            best = tl.min(tl.where(tl.abs(sums) == peak, k, K))
            correlation = _at(sums, k == best)
    return best, correlation


@kernel("width")
def _feature_sign(
    gram: tl.tensor,
    targets: tl.tensor,
    constants: tl.tensor,
    ridges: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    falls: tl.tensor,
    waiting: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Improve a row's code in place. Each round starts from fresh slopes, so no error adds up."""
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    targets, words, values = targets + row * K, words + row * width, values + row * width
    if (tl.load(waiting + row) == 0) | (tl.load(values + SLOTS, width > SLOTS, 0.0) != 0):
        return
    alpha, largest_square, ridge = tl.load(constants), tl.load(constants + 1), tl.load(ridges + row)
    chosen, code = tl.load(words + slot).to(tl.int32), tl.load(values + slot)
    signs = tl.where(code > 0, 1.0, tl.where(code < 0, -1.0, 0.0))
    size, inverse = _first(code == 0), tl.zeros((SLOTS, SLOTS), tl.float64)
    for place in range(size):
        products = gram + tl.load(words + place) * K
        square = tl.load(products + tl.load(words + place)) + ridge
        inverse = _enter(inverse, products, chosen, slot < place, slot == place, square)

    total, rounds = tl.zeros((), tl.float64), tl.full((), 8 * SLOTS, tl.int32)
    while rounds > 0:
        used = signs != 0
        slopes = tl.load(targets + chosen, used, 0.0) - ridge * code - alpha * signs
        for place in range(size):
            slopes -= tl.load(values + place) * tl.load(gram + tl.load(words + place) * K + chosen, used, 0.0)
        noise = (alpha + (largest_square + ridge) * tl.sum(tl.abs(code))) * ROUNDING
        rounds -= 1
        if tl.max(tl.abs(slopes)) <= noise:
            word, correlation = _most_correlated(gram, targets, words, values, size, K, TILE)
            if tl.abs(correlation) <= alpha + noise:
                tl.store(waiting + row, 0)
                rounds = -1
            elif _first(~used) == SLOTS:
                rounds = -1
            else:
                new, sign = slot == _first(~used), tl.where(correlation > 0, 1.0, -1.0)
                square = tl.load(gram + word * K + word) + ridge
                inverse = _enter(inverse, gram + word * K, chosen, used, new, square)
                chosen, signs = tl.where(new, word, chosen), tl.where(new, sign, signs)
                slopes = tl.where(new, correlation - alpha * sign, slopes)
        if rounds >= 0:
            inverse, code, signs, fall = _descend(inverse, code, signs, slopes)
            total, size = total + fall, _store_code(words, values, chosen, code)
    tl.store(falls + row, tl.load(falls + row) + total)


@triton.jit
def _store_code(words: tl.tensor, values: tl.tensor, chosen: tl.tensor, code: tl.tensor) -> tl.tensor:
    """Write the code with its zeros last, for all threads to read, and return its size."""
    slot, counts = tl.arange(0, code.shape[0]), tl.cumsum((code != 0).to(tl.int32), 0)
    size = tl.max(counts)
    place = tl.where(code != 0, counts - 1, size + slot - counts)
    tl.debug_barrier()
    tl.store(words + place, chosen)
    tl.store(values + place, code)
    tl.debug_barrier()
    return size
