"""What every classifier shares: reading labels, and turning scores back into them."""

import warnings
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import get_tags
from torch import Tensor

from gpuenc.arrays import Array, device_of, like, resolve_device, share, to_numpy
from gpuenc.classifiers.labels import Labels, is_matrix, on_host
from gpuenc.estimator import Estimator


class Classifier(ClassifierMixin, Estimator):
    """Gives each sample the class with the highest score; or, if `multilabel_`, all that score above zero."""

    classes_: np.ndarray
    multilabel_ = False

    def _scores(self, rows: Tensor, device: torch.device) -> Tensor:
        """(N, classes) scores, computed on `device`; with two exclusive classes, (N, 1) for the second."""
        raise NotImplementedError

    def decision_function(self, X: Any) -> Array:
        """(N, classes) scores; with two exclusive classes, (N,) scores that are positive for the second."""
        return like(self._checked_scores(X).squeeze(1), X)

    def predict(self, X: Any) -> Array:
        """(N,) labels: a tensor for a tensor, unless the labels are text.

        If `multilabel_`, an (N, classes) matrix of 0 and 1, with its columns in the order of `classes_`.
        """
        scores = self._checked_scores(X)
        if self.multilabel_:
            return like((scores > 0).long(), X)
        best = (scores[:, 0] > 0).long() if len(self.classes_) == 2 else scores.argmax(dim=1)
        labels = self.classes_[to_numpy(best)]
        return labels if device_of(X) is None or labels.dtype.kind not in "biuf" else like(share(labels), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The fraction of samples that get their label; if `multilabel_`, the mean average precision."""
        if self.multilabel_:
            return self._mean_average_precision(to_numpy(self._checked_scores(X)), y, on_host(sample_weight))
        predicted = on_host(self.predict(X))
        labels = self._as_labels(y, len(predicted))
        if labels.multilabel:
            raise ValueError("y has several labels for a sample, but the classifier was fitted on one")
        return accuracy_score(labels.classes[labels.members], predicted, sample_weight=on_host(sample_weight))

    def _mean_average_precision(self, scores: np.ndarray, y: Any, sample_weight: Any) -> float:
        labels = self._as_labels(y, len(scores))
        if hasattr(y, "toarray") or is_matrix(on_host(y)):  # its columns are those of `predict`
            if labels.members.shape != scores.shape:
                raise ValueError(f"y has shape {labels.members.shape}, but the scores have {scores.shape}")
            labels = Labels(self.classes_, labels.members)
        if not labels.sizes.any():
            raise ValueError("average precision needs a sample with a label, and y has none")
        known = np.flatnonzero(np.isin(labels.classes, self.classes_))
        columns = np.searchsorted(self.classes_, labels.classes[known])
        found = Labels(labels.classes[known], labels.inside(known).T).merits(
            scores[:, columns], sample_weight
        )
        return fmean(found.get(name, 0) for name in labels.classes[labels.sizes > 0].tolist())

    def _checked_scores(self, X: Any) -> Tensor:
        device, home = resolve_device(self.device, X), device_of(X) or torch.device("cpu")
        rows = self._blocks_to_apply(X, home).detached()
        return rows.apply(lambda block: self._scores(block, device).to(block.dtype))

    def _labels_to_fit(self, y: Any, count: int) -> Labels:
        labels = self._as_labels(y, count)
        if len(classes := labels.classes) < 2:
            raise ValueError(f"training needs at least 2 classes, but y has {len(classes)} class: {classes}")
        if "" in classes.tolist():
            warnings.warn(
                "the empty label is trained as a class; `read_dataset(...).usable()` leaves out such items",
                stacklevel=3,
            )
        if labels.multilabel and not get_tags(self).classifier_tags.multi_label:
            raise ValueError(
                f"{type(self).__name__} takes one label for each sample; LinearSVC takes several"
            )
        return labels

    def _as_labels(self, y: Any, count: int) -> Labels:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if len(labels := Labels.of(y)) != count:
            raise ValueError(f"there are {count} samples, but {len(labels)} labels")
        return labels
