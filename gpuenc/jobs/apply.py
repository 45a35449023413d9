"""Apply a fitted model to a data set, a batch at a time."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from gpuenc.classifiers.labels import for_each_class
from gpuenc.codebooks.pca import PCA
from gpuenc.encoders.base import Encoder
from gpuenc.errors import ItemError
from gpuenc.features.base import LocalFeatures
from gpuenc.features.stored import StoredFeatures
from gpuenc.io.datasets import Dataset, read_dataset
from gpuenc.io.items import name_of, system_reason
from gpuenc.io.text import counted
from gpuenc.io.vectors import write_vectors
from gpuenc.jobs.monitor import Monitor
from gpuenc.pipeline import ImageEncoder

Batch = tuple[np.ndarray, np.ndarray]  # places in the data set, and their vectors

# A classifier or a PCA reads all its weights for each batch, and they can outweigh a hundred vectors.
_ROWS_TO_SCORE = 64


class Prediction(NamedTuple):
    id: str
    label: Any
    score: float


def read_several(
    paths: Sequence[str], key: str | None, layout: str | None, multi_label: str | None, monitor: Monitor
) -> Dataset:
    """The items of all `paths`. Their ids are whole paths, since names may repeat between folders."""
    items: dict[str, Any] = {}
    for path in paths:
        try:
            data = read_dataset(path, key=key, layout=layout, multi_label=multi_label)
            items |= {name_of(item): item for item in data.items}
        except (OSError, ValueError) as error:
            reason = error.reason if isinstance(error, ItemError) else system_reason(error)
            monitor.skip(path, reason or str(error))
    return Dataset(list(items), list(items.values()), [""] * len(items))


def encode(model: Any, data: Dataset, path: str, monitor: Monitor, dtype: str = "float32") -> tuple[int, int]:
    """Write the vectors of `data`, leaving out a final classifier, and return their shape."""
    with closing(encode_batches(model, data, monitor)) as batches:
        named = ((data.take(places).ids, vectors) for places, vectors in _some(batches))
        return write_vectors(path, named, dtype)


def encode_batches(
    model: Any, data: Dataset, monitor: Monitor, verb: str = "Encoding"
) -> Generator[Batch, None, None]:
    """The vectors of the readable items in order, leaving out a final classifier.

    The other items go to `monitor.skipper`, even if that is all of them. The progress bar stays on the
    screen until this is exhausted or closed.
    """
    encoder, *others = parts_of(model)[0]
    _check_kind(encoder, data)
    with monitor.stage(f"{verb} {counted(len(data), 'image')}") as progress:
        on_error = monitor.skipper(data.ids)
        batches = encoder.transform_batches(data.items, on_error=on_error, progress=progress)
        for places, vectors in _joined(batches, _ROWS_TO_SCORE) if others else batches:
            for step in others:
                vectors = step.transform(vectors)
            yield places, vectors


def predict(model: Any, data: Dataset, monitor: Monitor) -> list[Prediction]:
    """The labels of each readable item, from the best, with the classifier's decision values for them.

    An item that a multi-label classifier gives no label gets "", with the score of the closest class.
    """
    classifier, predictions = classifier_of(model), []
    names = classifier.classes_.tolist()
    with closing(score_batches(model, data, monitor)) as batches:
        for places, scores in batches:
            for place, row, given in zip(
                places, scores, labels_given(scores, classifier.multilabel_), strict=True
            ):
                ranked = sorted(np.flatnonzero(given), key=lambda k: -row[k])
                labels = [(names[k], row[k]) for k in ranked] or [("", row.max())]
                predictions += [Prediction(data.ids[place], name, float(score)) for name, score in labels]
    return predictions


def score_batches(model: Any, data: Dataset, monitor: Monitor) -> Generator[Batch, None, None]:
    """The places of the readable items, and their (n, classes) decision values."""
    classifier = classifier_of(model)
    with closing(encode_batches(model, data, monitor, "Classifying")) as batches:
        for places, vectors in _joined(_some(batches), _ROWS_TO_SCORE):
            yield places, for_each_class(classifier.decision_function(vectors))


def labels_given(scores: np.ndarray, multilabel: bool) -> np.ndarray:
    """(n, classes) marks of the labels that these decision values stand for."""
    return scores > 0 if multilabel else scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])


def classifier_of(model: Any) -> Any:
    if (classifier := parts_of(model)[1]) is None:
        raise ValueError("the model has no classifier; fit it on images with labels, or use `gpuenc encode`")
    return classifier


def parts_of(model: Any) -> tuple[list[Any], Any]:
    """A model's transforming steps, and its final classifier or None."""
    steps = _steps(model)
    match steps:
        case [LocalFeatures() as features, Encoder() as fitted, *others]:
            steps = [_joined_steps(features, None, fitted), *others]
        case [LocalFeatures(append_xy=False) as features, PCA() as pca, Encoder() as fitted, *others]:
            steps = [_joined_steps(features, pca, fitted), *others]
        case [Encoder() as fitted, *others]:
            steps = [_joined_steps(StoredFeatures.for_model(fitted), None, fitted), *others]
        case [PCA() as pca, Encoder() as fitted, *others]:
            steps = [_joined_steps(StoredFeatures.for_model(pca), pca, fitted), *others]
        case [first, *_] if not hasattr(first, "transform_batches"):
            raise ValueError(
                "the model does not turn images or descriptors into vectors: it starts with a "
                f"{type(first).__name__}, not with an ImageEncoder, or with features, a PCA and an encoder, "
                "of which the first two are optional"
            )
    return (steps[:-1], steps[-1]) if hasattr(steps[-1], "decision_function") else (steps, None)


def _check_kind(encoder: Any, data: Dataset) -> None:
    first = getattr(encoder, "parts_", [encoder])[0]
    stored = isinstance(getattr(first, "features_", None), StoredFeatures)
    if data.holds_descriptors not in (None, stored):
        takes, given = ("descriptor files", "pictures") if stored else ("pictures", "descriptor files")
        raise ValueError(
            f"the model takes {takes}, but the items are {given}, such as {data.ids[0]}; "
            f"`gpuenc fit` on {given} gives a model for them"
        )


def _joined_steps(features: LocalFeatures, pca: PCA | None, fitted: Encoder) -> ImageEncoder:
    encoder = ImageEncoder(max_side=None, device=features.device)
    encoder.features_, encoder.pca_, encoder.encoder_ = features, pca, fitted
    return encoder


def _steps(model: Any) -> list[Any]:
    if isinstance(model, Pipeline):
        return [step for _, part in model.steps for step in _steps(part)]
    return [] if model in (None, "passthrough") else [model]


def _some(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same batches, provided that there is one."""
    batch = None
    for batch in batches:
        yield batch
    if batch is None:
        raise ValueError("none of the images could be read")


def _joined(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Join batches until each but the last has at least `rows` rows."""
    places: list[int] = []
    parts: list[np.ndarray] = []
    for batch_places, vectors in batches:
        places += batch_places.tolist()
        parts.append(vectors)
        if len(places) >= rows:
            yield np.array(places), np.concatenate(parts)
            places, parts = [], []
    if places:
        yield np.array(places), np.concatenate(parts)
