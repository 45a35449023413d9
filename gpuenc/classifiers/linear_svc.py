"""`LinearSVC`: a one-vs-rest linear support vector classifier."""

import warnings
from collections.abc import Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from gpuenc.arrays import Device, as_rows, resolve_device, send, share, to_numpy
from gpuenc.classifiers.base import Classifier
from gpuenc.classifiers.spaces import FeatureSpace, SampleSpace, Space, product
from gpuenc.classifiers.squared_hinge import minimize
from gpuenc.parameters import check_choice, check_flags, check_integer, check_number

_GROUP_VALUES = 2**23  # bounds the solver's classes × samples arrays
_SCORING_VALUES = 2**25

# Each model's `coef_` and its copy on a GPU. It lies outside the model, which stays fit to pickle and save.
_uploads: WeakKeyDictionary["LinearSVC", tuple[np.ndarray, Tensor]] = WeakKeyDictionary()


class LinearSVC(Classifier):
    """One-vs-rest linear SVM with the objective of scikit-learn's `LinearSVC`.

    Each class minimises ½(|w|² + b²) + C Σ max(0, 1 − y(w·x + b))². Training is deterministic and does
    not copy contiguous float32 or float64 samples. With no more samples than features it works on their
    N × N Gram matrix, and otherwise on the features.

    Args:
        C: the price of errors; a smaller one regularises more.
        tol: training ends when each class's objective is within tol² of its minimum, relatively.
        max_iter: the most Newton steps to take; a `ConvergenceWarning` says when they were too few.
        fit_intercept: whether to learn b.
        class_weight: "balanced", or a factor of C by label. As in scikit-learn, with more than two
            classes a factor counts only in the problem of its own class.
        random_state: taken so that this can stand in for scikit-learn's class; training draws nothing.
        device: where to compute.

    Attributes:
        classes_: the sorted labels.
        coef_: (classes, D) weights in the samples' type; with two classes, (1, D) for the second.
        intercept_: (classes,) or (1,) values of b.
        n_iter_: the Newton steps that the slowest class took.
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        tol: float = 1e-4,
        max_iter: int = 1000,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        check_number("C", self.C)
        check_number("tol", self.tol)
        check_integer("max_iter", self.max_iter)
        check_flags(fit_intercept=self.fit_intercept)
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                check_number(f"class_weight[{label!r}]", weight, allow_zero=True)
        else:
            check_choice("class_weight, unless it is a dict,", self.class_weight, (None, "balanced"))

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (N, D) samples and their N labels."""
        self.check_parameters()
        device = resolve_device(self.device, X)
        rows = as_rows(X).detach()
        classes, members = self._classes_of(y, len(rows))
        class_costs = self.C * compute_class_weight(self.class_weight, classes=classes, y=classes[members])

        space: Space
        if len(rows) <= rows.shape[1]:
            space = SampleSpace(rows, self.fit_intercept, device, max(self.C, class_costs.max()))
        else:
            space = FeatureSpace(rows, self.fit_intercept, device)
        solutions, self.n_iter_ = self._solve(space, send(members, device), send(class_costs, device))
        self.coef_, self.intercept_ = map(to_numpy, space.to_model(solutions))
        self.classes_, self.n_features_in_ = classes, rows.shape[1]
        return self

    def _solve(self, space: Space, members: Tensor, class_costs: Tensor) -> tuple[Tensor, int]:
        binary = len(class_costs) == 2
        positives = torch.arange(int(binary), len(class_costs), device=members.device)
        results = []
        for group in positives.split(max(_GROUP_VALUES // len(members), 1)):
            inside = members == group[:, None]
            costs = torch.where(inside | binary, class_costs[members].double(), self.C)
            results.append(minimize(space, 2 * inside.double() - 1, costs, self.tol, self.max_iter))
        solutions, steps, converged = zip(*results, strict=True)
        if not all(converged):
            message = (
                f"LinearSVC did not converge in {max(steps)} steps: raise max_iter, or scale the features"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return torch.cat(solutions), max(steps)

    def _scores(self, rows: Tensor, device: torch.device) -> Tensor:
        coef = self._coef_on(device)
        chunks = rows.split(max(_SCORING_VALUES // self.n_features_in_, 1))
        scores = torch.cat([product(send(chunk, coef.device, coef.dtype), coef.T) for chunk in chunks])
        return scores + send(self.intercept_, coef.device)

    def _coef_on(self, device: torch.device) -> Tensor:
        """A view of `coef_` on the CPU. A GPU keeps one float64 copy, safe from TF32 and autocast."""
        if device.type == "cpu":
            return share(self.coef_)
        device = torch.empty(0, device=device).device  # gives "cuda" its index
        source, upload = _uploads.get(self, (None, None))
        if upload is None or source is not self.coef_ or upload.device != device:
            upload = send(self.coef_, device, torch.float64)
            _uploads[self] = (self.coef_, upload)
        return upload
