"""What every gpuenc estimator shares."""

from typing import Any

import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import Device, first_bad_row, resolve_device
from gpuenc.rows import Rows


class Estimator(BaseEstimator):
    """A scikit-learn estimator that computes on `device` and keeps its fitted state in NumPy arrays.

    One that works on rows reads them in blocks, or at once as a tensor, by the methods here.
    """

    device: Device
    n_features_in_: int

    def check_parameters(self) -> None:
        """Raise a ValueError that names any impossible setting, without doing any work."""
        raise NotImplementedError

    def _blocks_to_fit(self, X: Any) -> Rows:
        self.check_parameters()
        return X if isinstance(X, Rows) else Rows(X, resolve_device(self.device, X), self._first_bad_row)

    def _blocks_to_apply(self, X: Any, device: torch.device | None = None) -> Rows:
        check_is_fitted(self)
        rows, width = (
            Rows(X, device or resolve_device(self.device, X), self._first_bad_row),
            self.n_features_in_,
        )
        if rows.shape[1] != width:
            raise ValueError(
                f"X has {rows.shape[1]} features, but {type(self).__name__} is expecting {width} features "
                f"as input: the rows have shape {rows.shape}, and the model takes shape (N, {width})"
            )
        return rows

    def _rows_to_fit(self, X: Any) -> Tensor:
        return self._blocks_to_fit(X).whole()

    def _rows_to_apply(self, X: Any) -> Tensor:
        return self._blocks_to_apply(X).whole()

    def _first_bad_row(self, rows: Tensor) -> tuple[int, str] | None:
        """The first row that this estimator refuses, and what it holds."""
        return first_bad_row(rows)
