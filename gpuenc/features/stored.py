"""Descriptors that were computed elsewhere, in the place of an extractor."""

import os
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from gpuenc.arrays import Device, as_float, first_bad_row, send, share, to_numpy
from gpuenc.descriptors import Descriptors, offsets_of
from gpuenc.errors import ItemError
from gpuenc.estimator import Estimator
from gpuenc.features.base import LocalFeatures
from gpuenc.features.items import without_label
from gpuenc.features.pictures import as_items
from gpuenc.features.reader import OnError, read_ahead
from gpuenc.io.descriptor_files import (
    POSITIONS_HELP,
    ROWS,
    Header,
    Rows,
    common_width,
    read_header,
    read_rows,
    spread,
)
from gpuenc.io.items import DescriptorFile, Unreadable, name_of
from gpuenc.parameters import check_flags

_READERS = 3  # there is nothing to decode, and each reader holds two sets that may take gigabytes


class StoredFeatures(LocalFeatures):
    """Reads each image's descriptors from a file, so that `ImageEncoder` can stream them.

    Items are paths of descriptor files, the `items` of `read_dataset`, or (N, D) matrices; a whole
    `Descriptors` serves too. They are computed with in float32.

    Args:
        append_xy: append x − ½ and y − ½ of the stored positions. `ImageEncoder` does so after its PCA.

    Attributes:
        n_features_in_: D, the width of the descriptors.
    """

    why_empty = "without any descriptor"

    def __init__(self, *, append_xy: bool = False, device: Device = "auto") -> None:
        self.append_xy = append_xy
        self.device = device

    @classmethod
    def for_model(cls, fitted: Estimator) -> Self:
        """The features that feed a PCA or an encoder which was fitted on descriptors in memory."""
        features = cls(device=fitted.device)
        features.n_features_in_ = fitted.n_features_in_
        return features

    def check_parameters(self) -> None:
        check_flags(append_xy=self.append_xy)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Learn the width from the shapes of a few items."""
        self.check_parameters()
        self.n_features_in_ = common_width(survey(as_items(X)))
        return self

    def footprint(self, height: int, width: int) -> int:
        return height * (3 * width + 32)  # the rows, their projection, and what an encoder keeps for each

    def load(self, item: Any, index: int, needs_positions: bool = False) -> Rows:
        check_is_fitted(self)
        name, width = name_of(without_label(item), index), self.n_features_in_
        source = _as_source(item, index)
        rows = source if isinstance(source, Rows) else read_rows(source, width)
        if rows.shape[1] != width:
            raise ItemError(name, f"the descriptors have shape {rows.shape}, not (N, {width})")
        if rows.positions is None and (needs_positions or self.append_xy) and len(rows.values):
            raise ItemError(name, f"the model needs positions, and there are none: store {POSITIONS_HELP}")
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(rows.values, np.float32)
        if fault := first_bad_row(share(values)):
            raise ItemError(name, f"descriptor {fault[0]} holds {fault[1]}")
        return Rows(values, rows.positions)

    def load_ahead(
        self,
        items: Sequence[Any],
        order: Iterable[int],
        on_error: OnError,
        device: torch.device,
        *,
        max_side: int | None,
        needs_positions: bool,
    ) -> Generator[Any, None, None]:
        load = partial(self.load, needs_positions=needs_positions)
        return read_ahead(items, order, load, on_error, min(torch.get_num_threads(), _READERS))

    def describe_batch(self, batch: Sequence[tuple[int, Any]], device: torch.device) -> Descriptors:
        def joined(parts: list[np.ndarray], width: int) -> torch.Tensor:
            empty = np.empty((0, width), np.float32)
            return send(parts[0] if len(parts) == 1 else np.concatenate([empty, *parts]), device)

        filled = [rows for _, rows in batch if len(rows.values)]
        placed = all(rows.positions is not None for rows in filled)
        return Descriptors(
            joined([rows.values for rows in filled], self.n_features_in_),
            offsets_of(np.array([len(rows.values) for _, rows in batch], np.int64)),
            joined([rows.positions for rows in filled], 2) if placed else None,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = True
        return tags


def survey(items: Sequence[Any]) -> list[Header]:
    """The headers of a few evenly spaced items. Damaged ones are passed over, unless all are."""
    headers, errors = [], []
    for index in spread(range(len(items))):
        try:
            source = _as_source(items[index], index)
            if isinstance(source, Rows):
                headers.append(Header((source.shape[0], source.shape[1]), source.positions is not None, ROWS))
            else:
                headers.append(read_header(source))
        except ItemError as error:
            errors.append(error)
    if errors and not headers:
        raise errors[0]
    return headers


def _as_source(item: Any, index: int) -> DescriptorFile | Rows:
    item = without_label(item)
    if isinstance(item, Unreadable):
        raise ItemError(item.file, item.reason)
    if isinstance(item, DescriptorFile):
        return item
    if isinstance(item, Descriptors) and len(item) == 1:
        return Rows(
            to_numpy(item.values), None if item.positions is None else to_numpy(item.positions.float())
        )
    if isinstance(item, str | os.PathLike):
        return DescriptorFile(os.fspath(item))
    try:
        values = to_numpy(as_float(item))
        if values.ndim != 2:
            raise ValueError(f"expected a descriptor file or an (N, D) matrix, not shape {values.shape}")
    except (TypeError, ValueError) as error:
        raise ItemError(name_of(item, index), str(error)) from error
    return Rows(values)
