"""Fit a recipe on a data set."""

import errno
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from gpuenc.arrays import filled_with
from gpuenc.codebooks.pca import PCA
from gpuenc.io.datasets import Dataset
from gpuenc.io.items import system_reason
from gpuenc.io.label_forms import names_in
from gpuenc.io.text import listed
from gpuenc.jobs.apply import Batch
from gpuenc.jobs.classes import check_classifier, classes_under, labelled, without_damage
from gpuenc.jobs.copies import copies_among, warn_of_conflicts
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.splits import training_part
from gpuenc.jobs.stored import adapted
from gpuenc.recipes.recipe import Recipe
from gpuenc.sampling import choose

VECTORS_TO_REDUCE = 4096  # a PCA of the vectors is fitted on at most this many
VALUES_IN_MEMORY = 2**31  # more training vectors than these 8 GiB go to a temporary file


def fit(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    """Fit the encoder, and also the classifier where `data` has labels and the recipe has one."""
    data = without_damage(training_part(data, monitor), monitor)
    recipe = adapted(recipe, data, monitor)
    if recipe.classifier is not None and not any(data.labels):
        monitor.warn("no classifier is fitted: there are no class subfolders, and no 'label' column")
    if recipe.classifier is None or not any(data.labels):
        return fit_unlabelled(recipe, data, seed, monitor)
    data = labelled(data, monitor)
    check_classifier(recipe.classifier, data)
    warn_of_conflicts(copies_among(data), data, monitor)
    if single := classes_under(2, data):
        monitor.warn(f"these classes have a single image to learn from: {single}")
    return fit_classifier(recipe, data, seed, monitor)


def fit_unlabelled(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    """The encoder, or a Pipeline of it and the recipe's reduction."""
    encoder = _fit_encoder(recipe, data, seed, monitor)
    if recipe.reduce is None:
        return encoder
    sample = data.take(choose(len(data), VECTORS_TO_REDUCE, np.random.default_rng(seed)))
    return make_pipeline(
        encoder, _fit_reduction(recipe.reduce, _encode(encoder, sample, monitor)[0], monitor)
    )


def fit_classifier(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    """A Pipeline that ends with the classifier. The training vectors are freed on return."""
    steps = [_fit_encoder(recipe, data, seed, monitor)]
    vectors, labels = _encode(steps[0], data, monitor)
    used = {name for label in labels for name in names_in(label)}
    unread = set(data.class_sizes()) - used
    if unread and len(used) < 2:
        raise ValueError(
            "a classifier needs at least two classes, and every training image of these is unreadable "
            f"or has a vector of zeros: {listed(sorted(unread))}"
        )
    for name in sorted(unread):
        monitor.warn(f"no training image of class {name} could be used, so it is never predicted")
    if recipe.reduce is not None:
        sample = vectors[choose(len(vectors), VECTORS_TO_REDUCE, np.random.default_rng(seed))]
        steps.append(_fit_reduction(recipe.reduce, sample, monitor))
        vectors = steps[-1].transform(vectors)
    classifier = clone(recipe.classifier)
    if isinstance(weights := getattr(classifier, "class_weight", None), Mapping):
        classifier.set_params(class_weight={name: weights[name] for name in weights if name not in unread})
    with monitor.stage("Training the classifier"):
        classifier.fit(vectors, labels if data.multilabel else np.array(labels))
    if merits := ", ".join(f"{C:g}: {merit:.1%}" for C, merit in cross_validation(classifier)):
        monitor.say(f"cross-validation chose C = {classifier.C_:g} ({merits})")
    return make_pipeline(*steps, classifier)


def cross_validation(classifier: Any) -> list[tuple[float, float]]:
    """Each C that a fitted classifier tried, with its mean score over the folds."""
    merits = getattr(classifier, "cv_scores_", None)
    return [] if merits is None else list(zip(classifier.C, merits.tolist(), strict=True))


def _fit_encoder(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    encoder = clone(recipe.encoder).set_params(random_state=seed)
    with monitor.stage("Fitting the codebook") as progress:
        return encoder.fit(data.items, on_error=monitor.skipper(data.ids), progress=progress)


def _encode(encoder: Any, data: Dataset, monitor: Monitor) -> tuple[np.ndarray, list[Any]]:
    """The vectors and labels of the readable items whose vectors are not zero.

    Only the intercept can fit a zero vector, so one would make its class the answer to any odd picture.
    """
    kept: list[int] = []
    zeros: list[int] = []

    def without_zeros(batches: Iterable[Batch]) -> Iterator[np.ndarray]:
        for places, vectors in batches:
            filled = vectors.any(axis=1)
            kept.extend(places[filled].tolist())
            zeros.extend(places[~filled].tolist())
            yield vectors if filled.all() else vectors[filled]

    with monitor.stage(f"Encoding {len(data):,} training images") as progress:
        batches = encoder.transform_batches(data.items, on_error=monitor.skipper(data.ids), progress=progress)
        shape = len(data), encoder.dimension
        if len(data) * encoder.dimension <= VALUES_IN_MEMORY:
            vectors = filled_with(np.empty(shape, np.float32), map(torch.from_numpy, without_zeros(batches)))
        else:
            vectors = _on_disk(without_zeros(batches), *shape)
    if zeros:
        monitor.warn(f"vectors of zeros are not trained on: {listed(data.take(zeros).ids)}")
    return vectors, data.take(kept).labels


def _on_disk(batches: Iterable[np.ndarray], rows: int, width: int) -> np.ndarray:
    """A memory map of a nameless temporary file, which goes with the array or with the process."""
    size, folder = 4 * rows * width, tempfile.gettempdir()
    need, advice = f"the training vectors take {size / 1e9:,.1f} GB", "set TMPDIR to a folder with room"
    if size > (free := shutil.disk_usage(folder).free):
        raise ValueError(f"{need}, but {folder} has {free / 1e9:,.1f} GB free; {advice}")
    try:
        with tempfile.TemporaryFile() as file:
            for vectors in batches:
                file.write(np.ascontiguousarray(vectors, np.float32).data)
            file.flush()
            return np.memmap(file, np.float32, "r").reshape(-1, width)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ValueError(f"{need}, but {folder} took no more ({system_reason(error)}); {advice}") from error


def _fit_reduction(template: PCA, vectors: np.ndarray, monitor: Monitor) -> PCA:
    """A recipe cannot know how many images there will be, so its `n_components` is an upper limit."""
    spanned = max(1, min(len(vectors) - 1, vectors.shape[1]))
    if spanned < (template.n_components or 0):
        monitor.warn(
            f"reduce keeps {spanned:,} components, not {template.n_components:,}: "
            f"it is fitted on {len(vectors):,} vectors of {vectors.shape[1]:,} values"
        )
    with monitor.stage("Fitting the PCA of the vectors"):
        return (
            clone(template)
            .set_params(n_components=min(template.n_components or spanned, spanned))
            .fit(vectors)
        )
