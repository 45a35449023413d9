"""Where the marks of the report's charts go. The template draws them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpuenc.jobs.results import Result

MAX_MATRIX_CLASSES = 120
MAX_PAIRS = 10
MAX_NAME = 20  # characters beside the matrix


class Point(NamedTuple):
    """Percentages of the chart from its top left corner. `top` and `bottom` lie one deviation away."""

    x: float
    y: float
    top: float
    bottom: float


class Scatter(NamedTuple):
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class Cell(NamedTuple):
    row: int
    column: int
    images: int
    share: float  # of the images of the row's class


class Matrix(NamedTuple):
    names: list[str]
    classes: int  # of which `names` may be only a part
    cells: list[Cell]
    pairs: list[tuple[str, str, int, float]]  # the most frequent confusions, with their counts and shares


def scatter(results: Sequence[Result], times: Sequence[float]) -> Scatter:
    """Each recipe's figure against its time, on a logarithmic axis."""
    spans = [(100 * result.mean, 100 * (result.deviation or 0)) for result in results]
    ys = _even_ticks(
        min(mean - spread for mean, spread in spans), max(mean + spread for mean, spread in spans)
    )
    xs = _growing_ticks(min(times), max(times))

    def across(time: float) -> float:
        return round(100 * math.log(time / xs[0], xs[-1] / xs[0]), 2)

    def down(percent: float) -> float:
        return round(100 * min(max((ys[-1] - percent) / (ys[-1] - ys[0]), 0), 1), 2)

    return Scatter(
        [
            Point(across(time), down(mean), down(mean + spread), down(mean - spread))
            for time, (mean, spread) in zip(times, spans, strict=True)
        ],
        [(across(x), f"{x:,g}") for x in xs],
        [(down(y), f"{y}%") for y in ys],
    )


def matrix(result: Result) -> Matrix:
    """The confusions of all splits together. Of too many classes, those of the most frequent are kept."""
    pairs, sizes = Counter[tuple[str, str]](), Counter[str]()
    for score in result.scores:
        pairs.update(score.confusions)
        sizes.update(score.class_sizes)
    wrong = sorted(
        (
            (right, given, count, count / sizes[right])
            for (right, given), count in pairs.items()
            if right != given
        ),
        key=lambda pair: (-pair[2], -pair[3], pair[:2]),
    )
    by_need = list(dict.fromkeys([*(name for pair in wrong for name in pair[:2]), *sorted(sizes)]))
    names = sorted(by_need[:MAX_MATRIX_CLASSES], key=in_reading_order)
    places = {name: place for place, name in enumerate(names)}
    cells = [
        Cell(places[right], places[given], count, count / sizes[right])
        for (right, given), count in sorted(pairs.items())
        if right in places and given in places
    ]
    return Matrix(names, len(by_need), cells, wrong[:MAX_PAIRS])


def in_reading_order(name: str) -> tuple[str, str]:
    """A sorting key that puts "s2" before "s10", and "apple" before "Zebra"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold()), name


def shortened(name: str, length: int = MAX_NAME) -> str:
    """Without its middle, since long names often share their start."""
    return name if len(name) <= length else f"{name[: length // 2 - 1]}…{name[-length // 2 :]}"


def _even_ticks(low: float, high: float) -> range:
    """A few round percentages that enclose the values with some room."""
    low, high = max(low - 1, 0), min(high + 1, 100)
    step = next(step for step in (1, 2, 5, 10, 20) if high - low <= 5 * step)
    return range(step * math.floor(low / step), step * math.ceil(high / step) + 1, step)


def _growing_ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the times with some room: 1, 2, 5, 10, or over a wide range 1, 10, 100."""
    low, high = low / 1.1, high * 1.1
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if high < 50 * low else (1,))]
    return [
        tick
        for tick in ticks
        if max(t for t in ticks if t <= low) <= tick <= min(t for t in ticks if t >= high)
    ]
