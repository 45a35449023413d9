"""What every classifier shares: reading labels, and turning scores back into them."""

from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from gpuenc.arrays import Array, device_of, like, resolve_device, share, to_numpy
from gpuenc.estimator import Estimator


class Classifier(ClassifierMixin, Estimator):
    """Gives each sample the class with the highest score."""

    classes_: np.ndarray

    def _scores(self, rows: Tensor, device: torch.device) -> Tensor:
        """(N, classes) scores, computed on `device`; with two classes, (N, 1) for the second."""
        raise NotImplementedError

    def decision_function(self, X: Any) -> Array:
        """(N, classes) scores; with two classes, (N,) scores that are positive for the second."""
        scores = self._checked_scores(X)
        return like(scores[:, 0] if len(self.classes_) == 2 else scores, X)

    def predict(self, X: Any) -> Array:
        """(N,) labels: a tensor for a tensor, unless the labels are text."""
        scores = self._checked_scores(X)
        best = (scores[:, 0] > 0).long() if len(self.classes_) == 2 else scores.argmax(dim=1)
        labels = self.classes_[to_numpy(best)]
        return labels if device_of(X) is None or labels.dtype.kind not in "biuf" else like(share(labels), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The fraction of samples that get their label."""
        predicted = _on_host(self.predict(X))
        labels = self._as_labels(y, len(predicted))
        return accuracy_score(labels, predicted, sample_weight=_on_host(sample_weight))

    def _checked_scores(self, X: Any) -> Tensor:
        device, home = resolve_device(self.device, X), device_of(X) or torch.device("cpu")
        rows = self._blocks_to_apply(X, home).detached()
        return rows.apply(lambda block: self._scores(block, device).to(block.dtype))

    def _classes_of(self, y: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The sorted classes of `count` training labels, and each label's index among them."""
        classes, members = np.unique(self._as_labels(y, count), return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"training needs at least 2 classes, but y has {len(classes)} class: {classes}")
        return classes, members

    def _as_labels(self, y: Any, count: int) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        labels = column_or_1d(_on_host(y), warn=True)
        if len(labels) != count:
            raise ValueError(f"there are {count} samples, but {len(labels)} labels")
        check_classification_targets(labels)
        return labels


def _on_host(values: Any) -> Any:
    return to_numpy(values) if isinstance(values, Tensor) else values
