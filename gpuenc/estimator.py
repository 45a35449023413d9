"""What every gpuenc estimator shares."""

from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import Device, as_rows, resolve_device


class Estimator(BaseEstimator):
    """A scikit-learn estimator that computes on `device` and keeps its fitted state in NumPy arrays."""

    device: Device
    n_features_in_: int

    def check_parameters(self) -> None:
        """Raise a ValueError that names any impossible setting, without doing any work."""
        raise NotImplementedError

    def _rows_to_fit(self, X: Any) -> Tensor:
        self.check_parameters()
        return as_rows(X, resolve_device(self.device, X))

    def _rows_to_apply(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return as_rows(X, resolve_device(self.device, X), self.n_features_in_)
