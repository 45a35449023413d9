"""Choosing an SVM's C by cross-validation."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from gpuenc.classifiers.labels import Labels, for_each_class
from gpuenc.parameters import check_number

FOLDS = 5
MAX_CANDIDATES = 100

type Candidates = float | Sequence[float]
# From rising values of C and the (N,) marks of a fold: its scores for each, by training on all other samples.
type HeldOutScores = Callable[[list[float], np.ndarray], Iterable[np.ndarray]]


def candidates_in(C: Any) -> list[float]:
    """The checked values of a parameter that is one number, or a list to choose from."""
    values = list(C) if isinstance(C, list | tuple) or np.ndim(C) == 1 else [C]
    if not 0 < len(values) <= MAX_CANDIDATES:
        raise ValueError(f"C must be a number, or list 1 to {MAX_CANDIDATES} of them, not {len(values)}")
    for value in values:
        check_number("C", value)
    return [float(value) for value in values]


def choose_cost(C: Candidates, labels: Labels, held_out: HeldOutScores) -> tuple[float, np.ndarray | None]:
    """The best of the candidates, and the mean merit of each over the folds, unless there is only one."""
    candidates = candidates_in(C)
    if len(candidates) == 1:
        return candidates[0], None
    rising, by_fold = sorted(candidates), []
    for fold in folds_of(labels):
        truth = labels.take(fold)
        by_fold.append(
            [fmean(truth.merits(for_each_class(scores)).values()) for scores in held_out(rising, fold)]
        )
    merits = np.mean(by_fold, axis=0)[np.searchsorted(rising, candidates)]
    # The largest wins a tie: a small C may rank as well, and yet lift no label's score above zero.
    return max(zip(merits.round(12), candidates, strict=True))[1], merits


def folds_of(labels: Labels) -> list[np.ndarray]:
    """(N,) marks of each fold. Each class is dealt out in turn; a sample counts for its rarest class.

    The only sample of a class is in no fold, since nothing could be learned of the class without it.
    """
    sizes, groups = labels.sizes, labels.members
    if labels.multilabel:
        rarest = np.argsort(sizes, kind="stable")
        groups = np.where(groups.any(axis=1), rarest[groups[:, rarest].argmax(axis=1)], len(sizes))
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.append(sizes, 0)[groups[order]] != 1]
    order = order[groups[order].argsort(kind="stable")]
    folds = [np.isin(np.arange(len(labels)), order[first::FOLDS]) for first in range(FOLDS)]
    if not (folds := [fold for fold in folds if labels.take(fold).sizes.any()]):
        raise ValueError("C cannot be chosen by cross-validation: no class has two samples to train on")
    return folds
