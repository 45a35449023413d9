"""`KernelSVC`: a one-vs-rest support vector classifier for histograms."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.svm import SVC
from sklearn.utils import Tags
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import Device, send, to_numpy
from gpuenc.classifiers.base import Classifier
from gpuenc.normalize import signed_power
from gpuenc.parameters import check_choice, check_number
from gpuenc.products import product

_SCORING_VALUES = 2**24


def _hellinger(a: Tensor, b: Tensor) -> Tensor:
    return product(signed_power(a.double(), 0.5), signed_power(b.double(), 0.5).T)


_KERNELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "intersection": partial(kernels.additive_gram, chi2=False),
    "chi2": partial(kernels.additive_gram, chi2=True),
    "hellinger": _hellinger,
}


class KernelSVC(Classifier):
    """One-vs-rest SVM with an additive kernel. scikit-learn's `SVC` solves each class's problem.

    Training holds the N × N Gram matrix in float64, and the model keeps its support vectors.

    Args:
        C: the price of errors; a smaller one regularises more.
        kernel: "intersection", Σ min(a, b); "chi2", Σ 2ab / (a + b), which takes no negative values;
            or "hellinger", Σ sign(ab) √|ab|.
        tol: the solver's stopping tolerance, as in `SVC`.
        device: where to compute the kernel.

    Attributes:
        classes_: the sorted labels.
        support_vectors_: (S, D) training samples that any class relies on.
        dual_coef_: (classes, S) their signed weights; with two classes, (1, S) for the second.
        intercept_: (classes,) or (1,) offsets of the scores.
    """

    def __init__(
        self, C: float = 1.0, *, kernel: str = "intersection", tol: float = 1e-3, device: Device = "auto"
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.tol = tol
        self.device = device

    def check_parameters(self) -> None:
        check_number("C", self.C)
        check_choice("kernel", self.kernel, _KERNELS)
        check_number("tol", self.tol)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (N, D) histograms and their N labels."""
        rows = self._rows_to_fit(X).detach()
        classes, members = self._classes_of(y, len(rows))
        gram = to_numpy(_KERNELS[self.kernel](rows, rows).double())

        positives = range(int(len(classes) == 2), len(classes))
        with ThreadPoolExecutor(
            torch.get_num_threads()
        ) as pool:  # the solver is serial, and releases the GIL
            solutions = pool.map(lambda positive: self._solve(gram, members == positive), positives)
            weights, self.intercept_ = map(np.array, zip(*solutions, strict=True))
        support = np.flatnonzero(weights.any(axis=0))
        self.support_vectors_, self.dual_coef_ = to_numpy(rows[support]), weights.take(support, axis=1)
        self.classes_, self.n_features_in_ = classes, rows.shape[1]
        return self

    def _solve(self, gram: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, float]:
        # Without a seed of its own, SVC would draw one from NumPy's global generator.
        solver = SVC(C=self.C, kernel="precomputed", tol=self.tol, random_state=0).fit(gram, inside)
        weights = np.zeros(len(gram))
        weights[solver.support_] = solver.dual_coef_[0]
        return weights, solver.intercept_[0]

    def _scores(self, rows: Tensor, device: torch.device) -> Tensor:
        self.check_parameters()
        support, weights = send(self.support_vectors_, device, rows.dtype), send(self.dual_coef_, device)
        chunks = rows.split(max(_SCORING_VALUES // max(support.shape), 1))
        grams = (_KERNELS[self.kernel](send(chunk, device), support).double() for chunk in chunks)
        return torch.cat([product(gram, weights.T) for gram in grams]) + send(self.intercept_, device)

    def _first_bad_row(self, rows: Tensor) -> tuple[int, str] | None:
        if self.kernel == "chi2" and len(negative := (rows.amin(dim=1) < 0).nonzero()):
            return int(negative[0]), "a negative value. Negative values in data do not suit kernel='chi2'"
        return super()._first_bad_row(rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.kernel == "chi2"
        return tags
