"""Checks of a data set's classes, and its splits. None of this opens a picture."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from gpuenc.io.datasets import Dataset
from gpuenc.io.items import Unreadable
from gpuenc.io.text import listed
from gpuenc.jobs.monitor import Monitor

MAX_DEFAULT_TRAIN_PER_CLASS = 100
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def without_damage(data: Dataset, monitor: Monitor) -> Dataset:
    """Report what the listing found broken. A sample would miss it, and it has no label to go by."""
    broken = {place for place, item in enumerate(data.items) if isinstance(item, Unreadable)}
    for place in sorted(broken):
        monitor.skip(data.ids[place], data.items[place].reason)
    return data.take(place for place in range(len(data)) if place not in broken) if broken else data


def labelled(data: Dataset, monitor: Monitor) -> Dataset:
    """The items that have a label, provided that a classifier can be trained on them."""
    classes = sorted(set(data.labels) - {""})
    if not classes:
        raise ValueError("there are no labels: put each class in a subfolder, or add a 'label' column")
    if len(classes) == 1:
        raise ValueError(f"a classifier needs at least two classes, and there is only {classes[0]!r}")
    if {name.casefold() for name in classes} <= _SPLIT_NAMES:
        monitor.warn(f"the classes are {listed(classes)}; if these are splits, give one of them as DATA")
    spellings = Counter(name.casefold() for name in classes)
    if twins := listed([name for name in classes if spellings[name.casefold()] > 1]):
        monitor.warn(f"these labels differ only in capitals, and count as separate classes: {twins}")
    for item, label in zip(data.ids, data.labels, strict=True):
        if not label:
            monitor.skip(item, "it has no label")
    return data.take(place for place, label in enumerate(data.labels) if label)


def check_class_weight(classifier: object, data: Dataset) -> None:
    weights = getattr(classifier, "class_weight", None)
    if isinstance(weights, Mapping) and (unknown := set(weights) - set(data.labels)):
        raise ValueError(f"class_weight names {min(unknown)!r}, but no training item has that label")


def classes_under(size: int, data: Dataset) -> str:
    """The names and sizes of the classes with fewer than `size` images, for a message."""
    sizes = sorted(Counter(data.labels).items())
    return listed([f"{name} ({count})" for name, count in sizes if count < size])


def training_size(data: Dataset, asked: int | None, monitor: Monitor) -> int:
    """Check the number of training images a class. The default is half of the smallest class, up to a cap."""
    sizes = Counter(data.labels).values()
    if asked is None:
        if single := classes_under(2, data):
            raise ValueError(f"a class needs one image to train on and one to test; too small: {single}")
        return min(min(sizes) // 2, MAX_DEFAULT_TRAIN_PER_CLASS)
    if short := classes_under(asked, data):
        raise ValueError(f"--train-per-class is {asked}, but these classes have fewer images: {short}")
    if max(sizes) == asked:
        raise ValueError(
            f"--train-per-class {asked} leaves no image to test: {classes_under(asked + 1, data)}"
        )
    if untested := classes_under(asked + 1, data):
        monitor.warn(f"these classes have no image left to test, and get no score: {untested}")
    return asked


def random_split(data: Dataset, train_per_class: int, seed: int) -> tuple[Dataset, Dataset]:
    """Draw the training images of each class. All others are for testing."""
    generator, members = np.random.default_rng(seed), defaultdict(list)
    for place, label in enumerate(data.labels):
        members[label].append(place)
    in_training = np.zeros(len(data), bool)
    for name in sorted(members):
        in_training[generator.choice(members[name], train_per_class, replace=False)] = True
    return data.take(np.flatnonzero(in_training)), data.take(np.flatnonzero(~in_training))
