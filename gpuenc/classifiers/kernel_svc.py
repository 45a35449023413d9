"""`KernelSVC`: a one-vs-rest support vector classifier for histograms."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn import config_context
from sklearn.svm import SVC
from sklearn.utils import Tags
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, send, to_numpy
from gpuenc.classifiers.base import Classifier
from gpuenc.classifiers.labels import Labels
from gpuenc.classifiers.selection import Candidates, candidates_in, choose_cost
from gpuenc.normalize import reciprocal, signed_power
from gpuenc.parameters import check_choice, check_number
from gpuenc.products import product

_SCORING_VALUES = 2**24
_MIN_THREADED = 400  # samples; with fewer, SVC spends most of its time in Python, holding the GIL


def _hellinger(a: Tensor, b: Tensor) -> Tensor:
    return product(signed_power(a.double(), 0.5), signed_power(b.double(), 0.5).T)


class Kernel(NamedTuple):
    gram: Callable[[Tensor, Tensor], Tensor]  # of two matrices
    term: Callable[[Tensor, Tensor], Tensor]  # what two values add to it


KERNELS = {
    "intersection": Kernel(partial(kernels.additive_gram, chi2=False), torch.minimum),
    "chi2": Kernel(partial(kernels.additive_gram, chi2=True), lambda a, b: 2 * a * b * reciprocal(a + b)),
    "hellinger": Kernel(_hellinger, lambda a, b: signed_power(a * b, 0.5)),
}


class KernelSVC(Classifier):
    """One-vs-rest SVM with an additive kernel. scikit-learn's `SVC` solves each class's problem.

    Training holds the N × N Gram matrix in float64, and the model keeps its support vectors.

    Args:
        C: the price of errors; a smaller one regularises more. From a list, cross-validation chooses.
        kernel: "intersection", Σ min(a, b); "chi2", Σ 2ab / (a + b), which takes no negative values;
            or "hellinger", Σ sign(ab) √|ab|.
        tol: the solver's stopping tolerance, as in `SVC`.
        device: where to compute the kernel.

    Attributes:
        classes_: the sorted labels.
        multilabel_, C_, cv_scores_: as in `LinearSVC`.
        support_vectors_: (S, D) training samples that any class relies on.
        dual_coef_: (classes, S) their signed weights; with two exclusive classes, (1, S) for the second.
        intercept_: (classes,) or (1,) offsets of the scores.
    """

    def __init__(
        self, C: Candidates = 1.0, *, kernel: str = "intersection", tol: float = 1e-3, device: Device = "auto"
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.tol = tol
        self.device = device

    def check_parameters(self) -> None:
        candidates_in(self.C)
        check_choice("kernel", self.kernel, KERNELS)
        check_number("tol", self.tol)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (N, D) histograms and their labels, in any form that `LinearSVC.fit` takes."""
        rows = self._rows_to_fit(X).detach()
        labels = self._labels_to_fit(y, len(rows))
        gram = to_numpy(KERNELS[self.kernel].gram(rows, rows).double())

        def held_out_scores(costs: list[float], fold: np.ndarray) -> Iterator[np.ndarray]:
            within, across = gram[np.ix_(~fold, ~fold)], gram[np.ix_(fold, ~fold)]
            for C in costs:
                weights, intercepts = self._train(within, labels.take(~fold), C)
                yield across @ weights.T + intercepts

        self.C_, self.cv_scores_ = choose_cost(self.C, labels, held_out_scores)
        weights, self.intercept_ = self._train(gram, labels, self.C_)
        support = np.flatnonzero(weights.any(axis=0))
        self.support_vectors_, self.dual_coef_ = to_numpy(rows[support]), weights.take(support, axis=1)
        self.classes_, self.multilabel_ = labels.classes, labels.multilabel
        self.n_features_in_ = rows.shape[1]
        return self

    def _train(self, gram: np.ndarray, labels: Labels, C: float) -> tuple[np.ndarray, np.ndarray]:
        """The (problems, N) weights of the samples, and the intercepts."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # SVC is serial, and releases the GIL
            mapper: Callable[..., Iterator[Any]] = pool.map if len(gram) >= _MIN_THREADED else map
            solutions = mapper(partial(self._solve, gram, C), labels.inside(labels.positives))
            weights, intercepts = map(np.array, zip(*solutions, strict=True))
        return weights, intercepts

    def _solve(self, gram: np.ndarray, C: float, inside: np.ndarray) -> tuple[np.ndarray, float]:
        if inside.all() or not inside.any():  # SVC refuses a label that all samples have, or none
            return np.zeros(len(gram)), 1.0 if inside.any() else -1.0
        # Without a seed of its own, SVC would draw one from NumPy's global generator.
        solver = SVC(C=C, kernel="precomputed", tol=self.tol, random_state=0)
        with config_context(skip_parameter_validation=True):  # `check_parameters` has seen them
            solver.fit(gram, inside)
        weights = np.zeros(len(gram))
        weights[solver.support_] = solver.dual_coef_[0]
        return weights, solver.intercept_[0]

    def _scores(self, rows: Tensor, device: torch.device) -> Tensor:
        self.check_parameters()
        support, weights = send(self.support_vectors_, device, rows.dtype), send(self.dual_coef_, device)
        chunks = rows.split(max(_SCORING_VALUES // max(support.shape), 1))
        grams = (KERNELS[self.kernel].gram(send(chunk, device), support).double() for chunk in chunks)
        return torch.cat([product(gram, weights.T) for gram in grams]) + send(self.intercept_, device)

    def _first_bad_row(self, rows: Tensor) -> tuple[int, str] | None:
        if self.kernel == "chi2" and len(negative := (rows.amin(dim=1) < 0).nonzero()):
            return int(negative[0]), "a negative value. Negative values in data do not suit kernel='chi2'"
        return super()._first_bad_row(rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.kernel == "chi2"
        tags.classifier_tags.multi_label = True
        return tags
