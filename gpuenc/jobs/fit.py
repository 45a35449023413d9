"""Fit a recipe on a data set."""

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from gpuenc.io.datasets import Dataset
from gpuenc.jobs.classes import classes_under, labelled
from gpuenc.jobs.monitor import Monitor
from gpuenc.recipes.recipe import Recipe


def fit(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    """Fit the encoder, and also the classifier where `data` has labels and the recipe has one."""
    if data.has_split:
        monitor.warn("the list's split column is not used: every listed image is for training")
    if recipe.classifier is not None and not any(data.labels):
        monitor.warn("no classifier is fitted: there are no class subfolders, and no 'label' column")
    if recipe.classifier is None or not any(data.labels):
        return fit_encoder(recipe, data, seed, monitor)
    data = labelled(data, monitor)
    if single := classes_under(2, data):
        monitor.warn(f"these classes have a single image to learn from: {single}")
    return fit_classifier(recipe, data, seed, monitor)


def fit_encoder(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    encoder = clone(recipe.encoder).set_params(random_state=seed)
    with monitor.stage("Fitting the codebook") as progress:
        return encoder.fit(data.items, on_error=monitor.skipper(data.ids), progress=progress)


def fit_classifier(recipe: Recipe, data: Dataset, seed: int, monitor: Monitor) -> Any:
    """A Pipeline of the fitted encoder and classifier. The training vectors are freed on return."""
    encoder = fit_encoder(recipe, data, seed, monitor)
    failed: set[int] = set()
    with monitor.stage(f"Encoding {len(data):,} training images") as progress:
        vectors = encoder.transform(data.items, on_error=monitor.skipper(data.ids, failed), progress=progress)
    labels = [label for place, label in enumerate(data.labels) if place not in failed]
    for name in sorted(set(data.labels) - set(labels)):
        monitor.warn(f"no training image of class {name} could be read, so it is never predicted")
    with monitor.stage("Training the classifier"):
        return make_pipeline(encoder, clone(recipe.classifier).fit(vectors, np.array(labels)))
