"""Checks of a data set's classes, and its random splits. None of this opens a picture."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median_high

import numpy as np
from sklearn.utils import get_tags

from gpuenc.io.datasets import Dataset
from gpuenc.io.items import Unreadable
from gpuenc.io.label_forms import names_in
from gpuenc.io.parts import part_named
from gpuenc.io.text import listed
from gpuenc.jobs.monitor import Monitor

MAX_DEFAULT_TRAIN_PER_CLASS = 100


def without_damage(data: Dataset, monitor: Monitor) -> Dataset:
    """Report what the listing found broken. A sample would miss it, and it has no label to go by."""
    broken = {place for place, item in enumerate(data.items) if isinstance(item, Unreadable)}
    for place in sorted(broken):
        monitor.skip(data.ids[place], data.items[place].reason)
    return data.take(place for place in range(len(data)) if place not in broken) if broken else data


def labelled(data: Dataset, monitor: Monitor) -> Dataset:
    """The items that have a label, provided that a classifier can be trained on them."""
    classes = sorted(data.class_sizes())
    if not classes:
        raise ValueError("there are no labels: put each class in a subfolder, or add a 'label' column")
    deeper = _classes_inside(data)
    if len(classes) == 1:
        advice = deeper or "put each class in a subfolder of its own"
        raise ValueError(
            f"a classifier needs at least two classes, and there is only {classes[0]!r}; {advice}"
        )
    if deeper:
        monitor.warn(f"the classes are {listed(classes)}, and one has most of the images; {deeper}")
    if all(map(part_named, classes)):
        monitor.warn(f"the classes are {listed(classes)}; if these are splits, each needs class subfolders")
    spellings = Counter(name.casefold() for name in classes)
    if twins := listed([name for name in classes if spellings[name.casefold()] > 1]):
        monitor.warn(f"these labels differ only in capitals, and count as separate classes: {twins}")
    return without_unlabelled(data, monitor)


def _classes_inside(data: Dataset) -> str | None:
    """Advice for a folder above the one with the classes, as unzipping leaves it, or as `.` often is."""
    [(path, _)] = data.class_sizes().most_common(1)
    while True:
        inner = (item[len(path) + 1 :].partition("/") for item in data.ids if item.startswith(f"{path}/"))
        folders = Counter(name for name, slash, _ in inner if slash)
        if 2 * folders.total() <= len(data):
            return None
        if len(folders) > 1:
            names = listed(sorted(folders), 3)
            return f"if the subfolders of {path!r} ({names}) are the classes, give that folder"
        path += f"/{min(folders)}"


def without_unlabelled(data: Dataset, monitor: Monitor) -> Dataset:
    """Where an image may have several labels it may also have none, and then it stays."""
    bare = [item for item, label in zip(data.ids, data.labels, strict=True) if not label]
    if data.multilabel:
        if bare:
            monitor.warn(f"these images have no label, and count as showing no class: {listed(bare, 3)}")
        return data
    for item in bare:
        monitor.skip(item, "it has no label")
    return data.take(place for place, label in enumerate(data.labels) if label)


def check_classifier(classifier: object, data: Dataset) -> None:
    """Refuse now what the classifier would refuse once the images are encoded."""
    sizes, weights = data.class_sizes(), getattr(classifier, "class_weight", None)
    if isinstance(weights, Mapping) and (unknown := set(weights) - set(sizes)):
        raise ValueError(f"class_weight names {min(unknown)!r}, but no training item has that label")
    if data.multilabel and not get_tags(classifier).classifier_tags.multi_label:
        raise ValueError(
            f"images have several labels, and {type(classifier).__name__} takes only one; "
            "use a recipe with LinearSVC or KernelSVC"
        )
    if np.size(getattr(classifier, "C", 1)) > 1 and max(sizes.values()) < 2:
        raise ValueError("choosing C by cross-validation needs at least two training images of a class")


def classes_under(size: int, data: Dataset) -> str:
    """The names and sizes of the classes with fewer than `size` images, for a message."""
    sizes = sorted(data.class_sizes().items())
    return listed([f"{name} ({count})" for name, count in sizes if count < size])


def training_size(data: Dataset, asked: int | None, monitor: Monitor) -> int | None:
    """Check the number of training images a class. The default is half of the smallest class, up to a cap.

    With several labels, whose sizes differ far more, it is None: half of each class.
    """
    sizes = data.class_sizes().values()
    if asked is None and data.multilabel:
        if max(sizes) < 2:
            raise ValueError("a class needs one image to train on and one to test, and none has two")
        return None
    if asked is None:
        if single := classes_under(2, data):
            raise ValueError(
                f"a class needs one image to train on and one to test; too small: {single}; "
                "add images to these classes, or take them out"
            )
        size, usual = (
            min(each // 2, MAX_DEFAULT_TRAIN_PER_CLASS) for each in (min(sizes), median_high(sizes))
        )
        if 2 * size < usual:
            monitor.warn(
                f"every class trains on only {size}, which is half of the smallest: "
                f"{classes_under(min(sizes) + 1, data)}; add images to it, or take it out"
            )
        return size
    check_enough(data, asked)
    if max(sizes) == asked:
        raise ValueError(
            f"--train-per-class {asked} leaves no image to test: {classes_under(asked + 1, data)}"
        )
    if untested := classes_under(asked + 1, data):
        monitor.warn(f"these classes have no image left to test, and get no score: {untested}")
    return asked


def check_enough(data: Dataset, train_per_class: int) -> None:
    if short := classes_under(train_per_class, data):
        raise ValueError(
            f"--train-per-class is {train_per_class}, but these classes have fewer images: {short}"
        )


def random_split(data: Dataset, train_per_class: int | None, seed: int) -> tuple[Dataset, Dataset]:
    """Draw the training images of each class, or half of them for None. All others are for testing.

    With several labels the rarest class draws first, and each draws only what the others have not given it.
    """
    generator, lists = np.random.default_rng(seed), defaultdict(list)
    for place, label in enumerate(data.labels):
        for name in names_in(label) or [""]:
            lists[name].append(place)
    in_training, settled = np.zeros((2, len(data)), bool)
    for name in sorted(lists, key=lambda name: (data.multilabel and len(lists[name]), name)):
        members = np.array(lists[name])
        half = (len(members) + 1) // 2
        wanted = (train_per_class or half) if name else min(train_per_class or half, half)
        free = members[~(in_training[members] | settled[members])]
        lacking = np.clip(wanted - in_training[members].sum(), 0, len(free))
        in_training[generator.choice(free, lacking, replace=False)] = True
        settled[members] = train_per_class is None  # or common classes would draw a rare one's test images
    return data.take(np.flatnonzero(in_training)), data.take(np.flatnonzero(~in_training))
