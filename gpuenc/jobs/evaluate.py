"""Measure recipes on splits of a labelled data set."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from time import perf_counter

import numpy as np

from gpuenc.classifiers.labels import Labels
from gpuenc.io.datasets import Dataset
from gpuenc.io.label_forms import names_in
from gpuenc.jobs.apply import labels_given, score_batches
from gpuenc.jobs.classes import check_classifier
from gpuenc.jobs.fit import cross_validation, fit_classifier
from gpuenc.jobs.mistakes import Mistake, confusions, mistakes, worst_of
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.results import ACCURACY, PRECISION, Result, Score
from gpuenc.jobs.splits import Protocol
from gpuenc.jobs.stored import adapted
from gpuenc.recipes.recipe import Recipe


def evaluate(recipes: Sequence[Recipe], protocol: Protocol, monitor: Monitor) -> list[Result]:
    """One result for each recipe. All get the same splits."""
    train, test, _ = protocol.splits[0]
    for recipe in recipes:
        if recipe.classifier is None:
            raise ValueError(f"recipe {recipe.name} has no [classifier] to evaluate")
        check_classifier(recipe.classifier, train)
    everything = Dataset(train.ids + test.ids, train.items + test.items, train.labels + test.labels)
    recipes = [adapted(recipe, everything, monitor) for recipe in recipes]
    monitor.say(protocol.summary)
    results = []
    for recipe in recipes:
        scores = []
        for number, split in enumerate(protocol.splits, 1):
            scores.append(score_split(recipe, *split, monitor))
            monitor.say(f"{recipe.name}, split {number} of {len(protocol.splits)}: {scores[-1].mean:.1%}")
        results.append(Result(recipe, protocol.train_per_class, scores))
    return results


def score_split(recipe: Recipe, train: Dataset, test: Dataset, seed: int, monitor: Monitor) -> Score:
    """Fit everything, the codebook too, on `train` alone, and score it on `test`."""
    started = perf_counter()
    model = fit_classifier(recipe, train, seed, monitor)
    fitted = perf_counter()
    classes, pairs, sizes = model.classes_.tolist(), Counter[tuple[str, str]](), Counter[str]()
    worst, kept, count = list[Mistake](), [], 0
    with closing(score_batches(model, test, monitor)) as batches:
        for places, scores in batches:
            batch, count = test.take(places), count + len(places)
            truth, given = _marks(batch, classes), labels_given(scores, test.multilabel)
            sizes.update(batch.class_sizes())
            pairs.update(confusions(batch, classes, given))
            worst = worst_of(worst + mistakes(batch, classes, truth, given, scores))
            if test.multilabel:  # only a ranking needs all scores at once
                kept.append((truth, scores))
    speed = count / (perf_counter() - fitted)
    if not sizes:
        raise ValueError("none of the test images that have a label could be read")
    if test.multilabel:
        truth, scores = map(np.concatenate, zip(*kept, strict=True))
        precision = Labels(model.classes_, truth).merits(scores)
        by_class = {name: precision.get(name, 0.0) for name in sorted(sizes)}
    else:
        by_class = {name: pairs[name, name] / sizes[name] for name in sorted(sizes)}
    return Score(
        seed=seed,
        metric=PRECISION if test.multilabel else ACCURACY,
        by_class=by_class,
        train_images=sum(name not in monitor.skipped for name in train.ids),
        test_images=count,
        fit_seconds=fitted - started,
        test_images_per_second=speed,
        C=getattr(model[-1], "C_", None),
        cross_validation=cross_validation(model[-1]),
        class_sizes=sizes,
        confusions=pairs,
        mistakes=worst,
    )


def _marks(data: Dataset, classes: list[str]) -> np.ndarray:
    """(N, classes) marks of each item's labels. A label that is none of `classes` gets no mark."""
    columns, marks = {name: k for k, name in enumerate(classes)}, np.zeros((len(data), len(classes)), bool)
    for row, label in enumerate(data.labels):
        marks[row, [columns[name] for name in names_in(label) if name in columns]] = True
    return marks
