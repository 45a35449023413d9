"""Measure recipes on random splits of a labelled data set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from time import perf_counter
from typing import Any

from gpuenc.io.datasets import Dataset
from gpuenc.jobs.apply import predict
from gpuenc.jobs.classes import check_class_weight, labelled, random_split, training_size, without_damage
from gpuenc.jobs.fit import fit_classifier
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.stored import adapted
from gpuenc.recipes.recipe import Recipe


@dataclass(frozen=True)
class Score:
    """One recipe on one split. Classes with no test image are not in `class_accuracy` or its mean."""

    seed: int
    mean_class_accuracy: float
    class_accuracy: dict[str, float]
    test_images: int
    fit_seconds: float
    test_images_per_second: float


def evaluate(
    recipes: Sequence[Recipe],
    data: Dataset,
    *,
    train_per_class: int | None,
    repeats: int,
    seed: int,
    monitor: Monitor,
) -> list[dict[str, Any]]:
    """One result for each recipe. All get the same splits, drawn from `seed`, `seed + 1` and so on."""
    for recipe in recipes:
        if recipe.classifier is None:
            raise ValueError(f"recipe {recipe.name} has no [classifier] to evaluate")
    if data.has_split:
        monitor.warn("the list's split column is not used: random splits are drawn from all listed images")
    data = labelled(without_damage(data, monitor), monitor)
    for recipe in recipes:
        check_class_weight(recipe.classifier, data)
    recipes = [adapted(recipe, data, monitor) for recipe in recipes]
    train_per_class = training_size(data, train_per_class, monitor)
    monitor.say(
        f"{len(data):,} images in {len(set(data.labels))} classes; {train_per_class} of each to train"
    )
    results = []
    for recipe in recipes:
        scores = []
        for repeat in range(repeats):
            train, test = random_split(data, train_per_class, seed + repeat)
            scores.append(score_split(recipe, train, test, seed + repeat, monitor))
            monitor.say(
                f"{recipe.name}, split {repeat + 1} of {repeats}: {scores[-1].mean_class_accuracy:.1%}"
            )
        results.append(_summary(recipe, train_per_class, scores))
    return results


def score_split(recipe: Recipe, train: Dataset, test: Dataset, seed: int, monitor: Monitor) -> Score:
    """Fit everything, the codebook too, on `train` alone, and score it on `test`."""
    started = perf_counter()
    model = fit_classifier(recipe, train, seed, monitor)
    fitted = perf_counter()
    predictions = predict(model, test, monitor)
    speed = len(predictions) / (perf_counter() - fitted)
    truth = dict(zip(test.ids, test.labels, strict=True))
    accuracy = _mean_by_class([(truth[item], label == truth[item]) for item, label, _ in predictions])
    return Score(seed, fmean(accuracy.values()), accuracy, len(predictions), fitted - started, speed)


def _summary(recipe: Recipe, train_per_class: int, scores: list[Score]) -> dict[str, Any]:
    accuracies = [score.mean_class_accuracy for score in scores]
    return {
        "recipe": recipe.name,
        "mean_class_accuracy": fmean(accuracies),
        "deviation": stdev(accuracies) if len(scores) > 1 else None,
        "class_accuracy": _mean_by_class([pair for score in scores for pair in score.class_accuracy.items()]),
        "fit_seconds": fmean(score.fit_seconds for score in scores),
        "test_images_per_second": fmean(score.test_images_per_second for score in scores),
        "train_per_class": train_per_class,
        "settings": recipe.settings,
        "splits": [asdict(score) for score in scores],
    }


def _mean_by_class(pairs: Sequence[tuple[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in pairs:
        values[name].append(value)
    return {name: fmean(values[name]) for name in sorted(values)}
