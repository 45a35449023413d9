"""`LinearSVC`: a one-vs-rest linear support vector classifier."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from torch import Tensor

from gpuenc.arrays import Device, send, share, to_numpy
from gpuenc.classifiers.base import Classifier
from gpuenc.classifiers.labels import Labels
from gpuenc.classifiers.selection import Candidates, candidates_in, choose_cost
from gpuenc.classifiers.spaces import FeatureSpace, SampleSpace, Space, largest_square
from gpuenc.classifiers.squared_hinge import minimize
from gpuenc.parameters import check_choice, check_flags, check_integer, check_number
from gpuenc.products import product
from gpuenc.rows import Rows

_MAX_SIDE = 2**14  # of a Gram matrix or Hessian, which then takes 2 GiB
_MAX_STIFFNESS = 256  # cost × squared norm; the dual solver needs ever more sweeps as it grows
_NARROW = 1024  # features; shorter rows are too slow to fetch at random
# These bound the classes × samples arrays of Newton's method, and the fewer ones of the dual solver.
_GROUP_VALUES = 2**23
_DUAL_GROUP_VALUES = 2**26
_SCORING_VALUES = 2**25

# Each model's `coef_` and its copy on a GPU. It lies outside the model, which stays fit to pickle and save.
_uploads: WeakKeyDictionary["LinearSVC", tuple[np.ndarray, Tensor]] = WeakKeyDictionary()


class LinearSVC(Classifier):
    """One-vs-rest linear SVM with the objective of scikit-learn's `LinearSVC`.

    Each class minimises ½(|w|² + b²) + C Σ max(0, 1 − y(w·x + b))². Training is deterministic. The samples
    may be a memory map or lazy rows of any size and type. The solver follows from their shape and place:
    Newton's method on the N × N Gram matrix or on the features, or sweeps over blocks of rows in the dual.

    Args:
        C: the price of errors; a smaller one regularises more. From a list, cross-validation chooses.
        tol: training ends when each class's objective is within tol² of its minimum, relatively.
        max_iter: the most Newton steps or sweeps; a `ConvergenceWarning` says when they were too few.
        fit_intercept: whether to learn b.
        class_weight: "balanced", or a factor of C by label. As in scikit-learn, with more than two
            classes a factor counts only in the problem of its own class.
        random_state: taken so that this can stand in for scikit-learn's class; it changes nothing.
        device: where to compute.

    Attributes:
        classes_: the sorted labels.
        multilabel_: whether a sample may have several.
        C_, cv_scores_: the C of the model, and how well each of a list did, or else None.
        coef_: (classes, D) weights in the samples' type; with two exclusive classes, (1, D) for the second.
        intercept_: (classes,) or (1,) values of b.
        n_iter_: the Newton steps or sweeps that the slowest class took.
    """

    def __init__(
        self,
        C: Candidates = 1.0,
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
        candidates_in(self.C)
        check_number("tol", self.tol)
        check_integer("max_iter", self.max_iter)
        check_flags(fit_intercept=self.fit_intercept)
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                check_number(f"class_weight[{label!r}]", weight, allow_zero=True)
        else:
            check_choice("class_weight, unless it is a dict,", self.class_weight, (None, "balanced"))

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (N, D) samples and N labels, N sets of labels, or an (N, classes) matrix of 0 and 1."""
        rows = self._blocks_to_fit(X).detached()
        labels = self._labels_to_fit(y, len(rows))
        factors = labels.cost_factors(self.class_weight)
        if len(rows) > rows.shape[1] or len(rows) > _MAX_SIDE or not rows.is_array:
            rows = rows.kept()
        newton = self._space_for(rows, max(candidates_in(self.C)) * max(1, factors.max()))
        space = newton or FeatureSpace(rows, self.fit_intercept)

        def held_out_scores(costs: list[float], fold: np.ndarray) -> Iterator[np.ndarray]:
            solutions = None
            for C in costs:  # a sample without cost takes no part, so one Gram matrix serves every fold
                solutions, _ = self._train(newton, rows, labels, C * factors, ~fold, solutions)
                groups = solutions.split(max(_DUAL_GROUP_VALUES // len(rows), 1))
                yield np.hstack([to_numpy(space.scores(group)).T[fold] for group in groups])

        cost, merits = choose_cost(self.C, labels, held_out_scores)
        solutions, steps = self._train(newton, rows, labels, cost * factors, np.ones(len(rows), bool))
        self.coef_, self.intercept_ = map(to_numpy, space.to_model(solutions))
        self.classes_, self.multilabel_ = labels.classes, labels.multilabel
        self.C_, self.cv_scores_, self.n_features_in_, self.n_iter_ = cost, merits, rows.shape[1], steps
        return self

    def _train(
        self,
        space: Space | None,
        rows: Rows,
        labels: Labels,
        class_costs: np.ndarray,
        used: np.ndarray,
        start: Tensor | None = None,
    ) -> tuple[Tensor, int]:
        """The solutions of all problems on the `used` samples, and the steps that the slowest took."""
        size, results = max((_GROUP_VALUES if space else _DUAL_GROUP_VALUES) // len(rows), 1), []
        for first in range(0, len(labels.positives), size):
            group = slice(first, first + size)
            targets = partial(_targets, labels.positives[group], labels, class_costs, used)
            results.append(self._solve(space, rows, targets, None if start is None else start[group]))
        solutions, steps, converged = zip(*results, strict=True)
        if not all(converged):
            message = (
                f"LinearSVC did not converge in {max(steps)} steps: raise max_iter, or scale the features"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return torch.cat(solutions), max(steps)

    def _space_for(self, rows: Rows, largest_cost: float) -> Space | None:
        """Where Newton's method is to work, or None where the dual solver is better."""
        N, D = rows.shape
        if min(D, _MAX_SIDE) >= N and rows.is_array:
            return SampleSpace(rows, self.fit_intercept, largest_cost)
        if D > _MAX_SIDE:
            return None
        if not rows.held and D > _NARROW:
            # Newton's method reads the rows far more often, but is not slowed by long rows or a large C.
            sample = Rows.of(rows.take(np.linspace(0, N - 1, 256)))
            if largest_cost * largest_square(sample) <= _MAX_STIFFNESS:
                return None
        return FeatureSpace(rows, self.fit_intercept)

    def _solve(
        self,
        space: Space | None,
        rows: Rows,
        targets: Callable[[Any], tuple[Tensor, Tensor]],
        start: Tensor | None,
    ) -> tuple[Tensor, int, bool]:
        if space:
            signs, costs = (send(part, rows.device) for part in targets(slice(None)))
            return minimize(space, signs, costs, float(self.tol), self.max_iter, start)
        from gpuenc.classifiers.dual_blocks import DualSolver  # loads Numba

        return DualSolver(rows, targets, self.fit_intercept, float(self.tol)).solve(self.max_iter)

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _targets(
    positives: np.ndarray, labels: Labels, class_costs: np.ndarray, used: np.ndarray, place: Any
) -> tuple[Tensor, Tensor]:
    """The (K, n) signs and costs of the samples at `place`, for each class of `positives`."""
    inside = labels.take(place).inside(positives)
    costs = np.where(inside, class_costs[positives, 1:], class_costs[positives, :1]) * used[place]
    return share(2.0 * inside - 1).contiguous(), share(costs).contiguous()
