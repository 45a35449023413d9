from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.kernels.numba_bodies.active_set import ActiveSet, clear, descend, enter
from gpuenc.kernels.numba_bodies.product import BLOCK, copy_row, dot, multiply, pack
from gpuenc.kernels.numba_bodies.projection import project
from gpuenc.kernels.numba_bodies.runtime import aligned, blank, helper, kernel, padded, run, spans, view
from gpuenc.kernels.numba_bodies.simd import (
    STEP,
    absolute,
    bits_at_least,
    item,
    largest,
    load,
    lowest_bit,
    maximum,
    store,
    zeros,
)

STRIP = 4 * STEP  # correlations that are summed in registers
MAX_GRAM = 4096  # atoms
MIN_GRAM_ALPHA = 0.01  # relative to a correlation; under this, the Gram matrix's rounding would show
ROUNDING = 2.0**-21  # of a correlation, relative to the sizes of its terms
FIRST_WIDTHS = 48, 128  # room for a code, without links and with them; a wider one is solved again


class Dictionary(NamedTuple):
    """The correlations of a residual with all atoms are a weighted sum of rows, of one of two tables.

    The code's few rows of `gram` are quicker. All D rows of `columns`, weighted by the residual itself, stay
    exact however small that is. `gram` has no rows where it would not pay.
    """

    atoms: np.ndarray
    panels: np.ndarray
    columns: np.ndarray
    gram: np.ndarray
    longest: float


@lru_cache(maxsize=1)
def _dictionary(content: bytes, D: int, with_gram: bool) -> Dictionary:
    """Cached, because the Gram matrix takes as long as the codes of a few hundred rows."""
    atoms = np.frombuffer(content, np.float32).reshape(-1, D).copy()
    columns = padded(atoms.T, STRIP)
    left, right = torch.from_numpy(atoms if with_gram else atoms[:0]), torch.from_numpy(columns).T
    gram = aligned(view(project(left, left.new_zeros(D), right, left.new_zeros(len(right)))))
    longest = float(np.linalg.norm(atoms, axis=1).max())
    return Dictionary(padded(atoms, STEP), pack(columns.T), columns, gram, longest)


class Problem(NamedTuple):
    """One row's."""

    place: int  # in the block of rows
    alpha: float
    ridge: float
    length: float
    by_gram: bool


class Scratch(NamedTuple):
    rows: np.ndarray
    targets: np.ndarray  # the part of each row's correlations that the table does not give
    residual: np.ndarray  # in float64, and then rounded into `weights`
    correlations: np.ndarray
    picks: np.ndarray
    weights: np.ndarray
    pool: np.ndarray
    pulls: np.ndarray


def lasso(
    x: Tensor,
    atoms: Tensor,
    alpha: float,
    rows: Tensor,
    words: Tensor,
    values: Tensor,
    ridge: Tensor,
    link_offsets: Tensor,
    link_rows: Tensor,
    link_weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    N, (K, D) = len(rows), atoms.shape
    dictionary = _dictionary(view(atoms).tobytes(), D, min(MAX_GRAM, 16 * len(x)) >= K)
    start = view(words), view(values), np.count_nonzero(view(values), axis=1)
    links = view(link_offsets), view(link_rows), view(link_weights)
    width, waiting = min(K, max(FIRST_WIDTHS[len(link_rows) > 0], words.shape[1] + STEP)), np.arange(N)
    found: Any = np.zeros((N, width), np.int32), np.zeros((N, width), np.float32), np.zeros(N, np.int64)
    gains = np.zeros(N, np.float32)

    def scratch() -> tuple[Scratch, ActiveSet]:
        columns, depth = dictionary.columns.shape[1], dictionary.atoms.shape[1]
        return Scratch(
            rows=blank(BLOCK, depth),
            targets=blank(BLOCK, columns),
            residual=blank(depth, dtype=np.float64),
            correlations=blank(columns),
            picks=blank(max(width, depth), dtype=np.int64),
            weights=blank(1, max(width, depth)),
            pool=blank(STEP, dtype=np.int64),
            pulls=blank(len(x)),
        ), ActiveSet.empty(width)

    while True:
        given = waiting, view(rows), view(x), dictionary, float(alpha), view(ridge), links, start
        run(_lasso, spans(len(waiting), smallest=BLOCK), *given, found, gains, scratch=scratch)
        if len(waiting := np.flatnonzero(found[2] < 0)) == 0:
            break
        width = min(K, 2 * width)
        found = (*(np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in found[:2]), found[2])
    used = found[2].max(initial=1)
    words, values = (torch.from_numpy(part[:, :used].copy()) for part in found[:2])
    return words, values, torch.from_numpy(gains)


@kernel
def _lasso(
    first: int,
    last: int,
    waiting: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    dictionary: Dictionary,
    alpha: float,
    ridge: np.ndarray,
    links: tuple[np.ndarray, ...],
    start: tuple[np.ndarray, ...],
    found: tuple[np.ndarray, ...],
    gains: np.ndarray,
    scratch: Scratch,
    active: ActiveSet,
) -> None:
    """Solve `rows[waiting[first:last]]`. A code that outgrows `found` gets the size −1."""
    (words, values, sizes), has_gram = found, len(dictionary.gram) > 0
    for begin in range(first, last, BLOCK):
        count = min(BLOCK, last - begin)
        for place in range(count):
            copy_row(x, rows[waiting[begin + place]], scratch.rows, place, x.shape[1])
        if has_gram:
            multiply(scratch.rows, count, dictionary.panels, dictionary.columns.shape[1], scratch.targets)
        for place in range(count):
            out, target = waiting[begin + place], scratch.targets[place]
            row, length = rows[out], np.sqrt(dot(scratch.rows, place, scratch.rows, place))
            size, gains[out] = start[2][row], 0
            for slot in range(size):
                value = np.float64(start[1][row, slot])
                _enter(dictionary, active, slot, start[0][row, slot], ridge[row], value)
                active.values[slot] = value
            rough = alpha < MIN_GRAM_ALPHA * length * dictionary.longest
            for turn in range(1 + (has_gram and rough)):
                problem = Problem(place, alpha, ridge[row], length, has_gram and turn == 0)
                if not problem.by_gram:
                    for at in range(0, len(target), STEP):
                        store(target, at, zeros(target, STEP))
                _pull(target, row, links, start, scratch)
                _add_code(target, start, row, ridge[row])
                if size >= 0:
                    size, gain = _solve(dictionary, problem, active, size, words.shape[1], scratch)
                    gains[out] += gain
            filled = 0
            for slot in range(size):
                words[out, filled], values[out, filled] = active.words[slot], active.values[slot]
                filled += values[out, filled] != 0
            sizes[out] = filled if size >= 0 else -1
            clear(active, abs(size))


@helper
def _pull(
    target: np.ndarray,
    row: int,
    links: tuple[np.ndarray, ...],
    start: tuple[np.ndarray, ...],
    scratch: Scratch,
) -> None:
    """Subtract the linked codes. One that is linked several times is read once, with the summed weight."""
    offsets, others, weights = links
    first, last = offsets[row] * others.shape[1], offsets[row + 1] * others.shape[1]
    for link in range(first, last):
        store(
            scratch.pulls, item(others, link), item(scratch.pulls, item(others, link)) + item(weights, link)
        )
    for link in range(first, last):
        other = item(others, link)
        if item(scratch.pulls, other) != 0:
            _add_code(target, start, other, -item(scratch.pulls, other))
            store(scratch.pulls, other, 0)


@helper
def _add_code(target: np.ndarray, codes: tuple[np.ndarray, ...], row: int, weight: float) -> None:
    words, values, sizes = codes
    for at in range(row * words.shape[1], row * words.shape[1] + item(sizes, row)):
        store(target, item(words, at), item(target, item(words, at)) + weight * item(values, at))


@helper
def _solve(
    dictionary: Dictionary, problem: Problem, active: ActiveSet, size: int, capacity: int, scratch: Scratch
) -> tuple[int, float]:
    """The size of the solution, negated if it needs more room, and the fall of the objective.

    One pass over all atoms offers a pool of candidates, which then enter one at a time.
    """
    gain, correlations, longest = 0.0, scratch.correlations, dictionary.longest
    place, alpha, ridge, length, by_gram = problem
    table = dictionary.gram if by_gram else dictionary.columns
    for _ in range(8 * capacity + 64):  # a bound that only rounding could reach
        left = _weigh_table(dictionary, problem, active, size, scratch)
        _correlate(table, size if by_gram else len(table), place, scratch)
        mass, worst = 0.0, 0.0
        for slot in range(size):
            word, value = active.words[slot], active.values[slot]
            active.slopes[slot] = item(correlations, word) - ridge * value - alpha * active.signs[slot]
            store(correlations, word, 0)
            mass, worst = mass + abs(value), max(worst, abs(active.slopes[slot]))
        terms = length + longest * mass if by_gram else left + 1e-8 * length
        noise = ROUNDING * (longest * terms + ridge * mass)
        changed, limit = worst > noise, np.float32(max(alpha + noise, 1e-37))  # never the padding's zero
        if changed:
            size, fall = descend(active, size)
            gain += fall
        count = _offer(correlations, limit, scratch.pool)
        while count:
            count, correlation = _best_last(dictionary, problem, active, size, limit, count, scratch)
            if count:
                if size == capacity:
                    return -size, gain
                count -= 1
                _enter(dictionary, active, size, scratch.pool[count], ridge, correlation)
                active.slopes[size] = correlation - alpha * active.signs[size]
                size, fall = descend(active, size + 1)
                gain, changed = gain + fall, True
        if not changed:
            break
    return size, gain


@helper
def _weigh_table(
    dictionary: Dictionary, problem: Problem, active: ActiveSet, size: int, scratch: Scratch
) -> float:
    """Pick and weigh the table's rows for this code. Without a Gram matrix, give the residual's length."""
    atoms, residual, stride = dictionary.atoms, scratch.residual, dictionary.columns.shape[1]
    if problem.by_gram:
        for slot in range(size):
            store(scratch.picks, slot, item(active.words, slot) * stride)
            store(scratch.weights, slot, -item(active.values, slot))
        return 0.0
    for d in range(len(residual)):
        store(residual, d, item(scratch.rows, problem.place * len(residual) + d))
    for slot in range(size):
        atom, value = active.words[slot] * len(residual), active.values[slot]
        for d in range(len(residual)):
            store(residual, d, item(residual, d) - value * item(atoms, atom + d))
    squares = 0.0
    for d in range(len(residual)):
        squares += item(residual, d) ** 2
        store(scratch.picks, d, d * stride)
        store(scratch.weights, d, item(residual, d))
    return np.sqrt(squares)


@helper
def _correlate(table: np.ndarray, terms: int, place: int, scratch: Scratch) -> None:
    for column in range(0, table.shape[1], STRIP):
        sums = load(scratch.targets, place * table.shape[1] + column, STRIP)
        for term in range(terms):
            sums += load(table, item(scratch.picks, term) + column, STRIP) * item(scratch.weights, term)
        store(scratch.correlations, column, sums)


@helper
def _offer(correlations: np.ndarray, limit: float, pool: np.ndarray) -> int:
    """Put in `pool` the most correlated atom of each vector lane, where that reaches `limit`."""
    peaks = zeros(correlations, STEP)
    for column in range(0, len(correlations), STEP):
        peaks = maximum(peaks, absolute(load(correlations, column, STEP)))
    if largest(peaks) < limit:
        return 0
    count, peaks, open_lanes = 0, maximum(peaks, limit), 2**STEP - 1
    for column in range(0, len(correlations), STEP):
        bits = bits_at_least(absolute(load(correlations, column, STEP)), peaks) & open_lanes
        open_lanes ^= bits
        while bits:
            pool[count] = column + lowest_bit(bits)
            bits &= bits - 1
            count += 1
    return count


@helper
def _best_last(
    dictionary: Dictionary,
    problem: Problem,
    active: ActiveSet,
    size: int,
    limit: float,
    count: int,
    scratch: Scratch,
) -> tuple[int, float]:
    """Keep the candidates that still exceed `limit`, the best last. Give their number and its correlation."""
    pool, kept, best, best_place = scratch.pool, 0, 0.0, 0
    _weigh_table(dictionary, problem, active, size, scratch)
    for candidate in range(count):
        word = item(pool, candidate)
        correlation = item(scratch.targets, problem.place * scratch.targets.shape[1] + word)
        if problem.by_gram:
            for slot in range(size):
                correlation += item(scratch.weights, slot) * item(
                    dictionary.gram, item(scratch.picks, slot) + word
                )
        else:
            correlation += dot(dictionary.atoms, word, scratch.weights, 0)
        store(pool, kept, word)
        if abs(correlation) > abs(best):
            best, best_place = correlation, kept
        kept += abs(correlation) > limit
    if kept:
        pool[best_place], pool[kept - 1] = pool[kept - 1], pool[best_place]
    return kept, best


@helper
def _enter(
    dictionary: Dictionary, active: ActiveSet, size: int, word: int, ridge: float, lean: float
) -> None:
    """Add an atom with the sign of `lean`."""
    for slot in range(size):
        store(active.column, slot, _gram(dictionary, item(active.words, slot), word))
    enter(active, size, word, 1.0 if lean > 0 else -1.0, _gram(dictionary, word, word) + ridge)


@helper
def _gram(dictionary: Dictionary, a: int, b: int) -> float:
    if len(dictionary.gram):
        return item(dictionary.gram, a * dictionary.gram.shape[1] + b)
    return dot(dictionary.atoms, a, dictionary.atoms, b)
