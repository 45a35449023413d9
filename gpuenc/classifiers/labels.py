"""The labels of samples, one or several for each, as the one-vs-rest problems that they pose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from gpuenc.arrays import to_numpy


@dataclass(frozen=True)
class Labels:
    """Sorted `classes`, and `members`: each sample's (N,) index among them, or (N, classes) marks."""

    classes: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, y: Any) -> Self:
        """From N labels, N collections of labels, or an (N, classes) matrix of 0 and 1."""
        y = y.toarray() if hasattr(y, "toarray") else on_host(y)
        if is_matrix(y):
            return cls(np.arange(np.shape(y)[1]), np.asarray(y, bool))
        if _holds_collections(y):
            binarizer = MultiLabelBinarizer(sparse_output=True)
            marks = binarizer.fit_transform(y).astype(bool).toarray()
            return cls(np.array(binarizer.classes_.tolist()), marks)
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        return cls(*np.unique(labels, return_inverse=True))

    def __len__(self) -> int:
        return len(self.members)

    @property
    def multilabel(self) -> bool:
        return self.members.ndim == 2

    @property
    def positives(self) -> np.ndarray:
        """The class of each problem. Two classes that exclude each other share the problem of the second."""
        return np.arange(int(len(self.classes) == 2 and not self.multilabel), len(self.classes))

    @property
    def sizes(self) -> np.ndarray:
        if self.multilabel:
            return self.members.sum(axis=0)
        return np.bincount(self.members, minlength=len(self.classes))

    def take(self, place: Any) -> Self:
        return replace(self, members=self.members[place])

    def inside(self, classes: np.ndarray) -> np.ndarray:
        """(len(classes), N) marks of the samples that have each of the classes with these indices."""
        return self.members.T[classes] if self.multilabel else self.members == classes[:, None]

    def cost_factors(self, class_weight: Mapping[Any, float] | str | None) -> np.ndarray:
        """(classes, 2) factors of C in each class's problem: for the samples outside it, and inside."""
        if class_weight is None:
            return np.ones((len(self.classes), 2))
        if self.multilabel and class_weight == "balanced":
            return len(self) / (2 * np.column_stack([len(self) - self.sizes, self.sizes]).clip(min=1))
        labels = self.classes if self.multilabel else self.classes[self.members]
        factors = compute_class_weight(class_weight, classes=self.classes, y=labels)
        shared = len(self.positives) < len(self.classes)
        return np.column_stack([factors[::-1] if shared else np.ones_like(factors), factors])

    def merits(self, scores: np.ndarray, sample_weight: Any = None) -> dict[Any, float]:
        """For each class that has samples: the average precision of its column of (N, classes) `scores`,
        or with one label a sample, the share of its samples that score highest there."""
        names, present = self.classes.tolist(), np.flatnonzero(self.sizes)
        if self.multilabel:
            columns = ((names[k], self.members[:, k], scores[:, k]) for k in present)
            return {
                name: float(average_precision_score(marks, column, sample_weight=sample_weight))
                for name, marks, column in columns
            }
        right = np.bincount(self.members, scores.argmax(axis=1) == self.members)[present]
        return {names[k]: float(share) for k, share in zip(present, right / self.sizes[present], strict=True)}


def for_each_class(scores: np.ndarray) -> np.ndarray:
    """(N, classes) scores, also from the one value that two classes share, positive for the second."""
    return np.column_stack([-scores, scores]) if scores.size == len(scores) else scores


def on_host(values: Any) -> Any:
    return to_numpy(values) if isinstance(values, Tensor) else values


def is_matrix(y: Any) -> bool:
    """Whether `y` has two or more columns of nothing but 0 and 1."""
    if isinstance(y, Sequence) and len({len(row) if hasattr(row, "__len__") else 0 for row in y}) != 1:
        return False
    array = np.asarray(y)
    is_table = array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf"
    return is_table and bool(((array == 0) | (array == 1)).all())


def _holds_collections(y: Any) -> bool:
    """Lists that all hold one label are a column of labels, as in scikit-learn."""
    rows = y if isinstance(y, Sequence) else np.asarray(y)
    if getattr(rows, "ndim", 1) != 1 or not all(isinstance(r, list | tuple | set | frozenset) for r in rows):
        return False
    return not all(isinstance(row, list) and len(row) == 1 for row in rows)
