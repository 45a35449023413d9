"""Where a classifier goes wrong: which classes it confuses, and on which images it errs the most."""

from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np

from gpuenc.io.datasets import Dataset
from gpuenc.io.label_forms import names_in

WORST = 24  # mistakes that are kept


class Mistake(NamedTuple):
    """`margin` is how far the given class outscores the true one.

    With several labels, it is the farthest that a label's score lies on the wrong side of zero.
    """

    margin: float
    id: str
    item: Any
    truth: tuple[str, ...]
    given: tuple[str, ...]


def confusions(test: Dataset, classes: Sequence[str], given: np.ndarray) -> Counter[tuple[str, str]]:
    """For each pair of classes: the images of the first that were given the second, although they lack it.

    A class paired with itself counts the images that were rightly given it.
    """
    pairs: Counter[tuple[str, str]] = Counter()
    for label, marks in zip(test.labels, given, strict=True):
        truth, names = names_in(label), [classes[k] for k in np.flatnonzero(marks).tolist()]
        pairs.update((right, name) for right in truth for name in names if name == right or name not in truth)
    return pairs


def mistakes(
    test: Dataset, classes: Sequence[str], truth: np.ndarray, given: np.ndarray, scores: np.ndarray
) -> list[Mistake]:
    """The worst, from (N, classes) marks of the true and the given labels, and the decision values."""
    if test.multilabel:
        margins = np.abs(scores).max(axis=1, where=truth != given, initial=-np.inf)
    else:
        right = scores.max(axis=1, where=truth, initial=-np.inf)
        margins = np.where((truth != given).any(axis=1), scores.max(axis=1) - right, -np.inf)
    wrong = np.flatnonzero(np.isfinite(margins))  # a class that was never trained has no score to compare
    return [
        Mistake(
            float(margins[row]),
            test.ids[row],
            test.items[row],
            names_in(test.labels[row]),
            tuple(classes[k] for k in np.flatnonzero(given[row]).tolist()),
        )
        for row in nlargest(WORST, wrong, key=margins.__getitem__)
    ]


def worst_of(found: Iterable[Mistake]) -> list[Mistake]:
    """The worst of several batches or splits, with each image once."""
    by_image = {mistake.id: mistake for mistake in sorted(found, key=lambda mistake: mistake.margin)}
    return nlargest(WORST, by_image.values(), key=lambda mistake: mistake.margin)
