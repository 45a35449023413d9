"""Which images are trained on and which are tested: a data set's own split, or random ones."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuenc.io.datasets import Dataset
from gpuenc.io.label_forms import in_terms_of
from gpuenc.io.parts import TEST, TRAIN, VALIDATION, part_named
from gpuenc.io.text import listed
from gpuenc.jobs.classes import (
    check_enough,
    labelled,
    random_split,
    training_size,
    without_damage,
    without_unlabelled,
)
from gpuenc.jobs.copies import copies_among, leaks, warn_of_conflicts
from gpuenc.jobs.monitor import Monitor

TEST_PREFIX = "test:"  # of the ids of a separate test set, which may be those of the training set


class Split(NamedTuple):
    train: Dataset
    test: Dataset
    seed: int


@dataclass(frozen=True)
class Protocol:
    """The splits that every recipe is scored on. They share their test images if these are `fixed`."""

    splits: list[Split]
    train_per_class: int | None
    fixed: bool
    summary: str


def plan(
    data: Dataset, test: Dataset | None, train_per_class: int | None, seeds: range, monitor: Monitor
) -> Protocol:
    """One split for each seed. The test images are `test`, or those that `data` marks, or else random."""
    if test is None and not _has_split(data, monitor):
        return _random(labelled(without_damage(data, monitor), monitor), train_per_class, seeds, monitor)
    train, test = _own_parts(data, monitor) if test is None else _given_parts(data, test, monitor)
    train, test = _checked(without_damage(train, monitor), without_damage(test, monitor), monitor)
    if train_per_class is None:
        splits, used = [Split(train, test, seed) for seed in seeds], f"{len(train):,}"
    else:
        check_enough(train, train_per_class)
        splits = [Split(random_split(train, train_per_class, seed)[0], test, seed) for seed in seeds]
        used = f"{_each(train, train_per_class)} from {len(train):,}"
    summary = f"a fixed split of {_classes(train)}; {used} images to train, and {len(test):,} to test"
    return Protocol(splits, train_per_class, True, summary)


def training_part(data: Dataset, monitor: Monitor) -> Dataset:
    """All of a data set, unless it has a split of its own."""
    if _parts_in(data) == {TRAIN} or not _has_split(data, monitor):
        return data
    train = _training_part(data)
    _warn_of_unused(data, [TRAIN], monitor)
    return train


def _parts_in(data: Dataset) -> set[str | None]:
    return set(map(part_named, set(data.splits or [])))


def _has_split(data: Dataset, monitor: Monitor) -> bool:
    """One part alone is no split, and nor are many folds. Two or three of any name may well be one."""
    if data.splits is None:
        return False
    parts = _parts_in(data)
    if len(parts) > 1 or (parts == {None} and len(set(data.splits)) in (2, 3)):
        return True
    monitor.warn(f"the split column is not used, since it holds only {_sizes(data.splits)}")
    return False


def _random(data: Dataset, asked: int | None, seeds: range, monitor: Monitor) -> Protocol:
    size, copies = training_size(data, asked, monitor), copies_among(data)
    warn_of_conflicts(copies, data, monitor)
    splits = [Split(*random_split(data, size, seed), seed) for seed in seeds]
    if not all(test.class_sizes() for _, test, _ in splits):
        raise ValueError("training takes every image that has a label; give a smaller --train-per-class")
    found = {name: twin for train, test, _ in splits for name, twin in leaks(copies, train, test).items()}
    if found:
        pairs = listed([f"{name} = {twin}" for name, twin in found.items()], 3)
        monitor.warn(f"some test images are copies of training images, which flatters the result: {pairs}")
    if data.multilabel:
        _warn_of_untested(splits, monitor)
    return Protocol(
        splits, size, False, f"{len(data):,} images in {_classes(data)}; {_each(data, size)} to train"
    )


def _own_parts(data: Dataset, monitor: Monitor) -> tuple[Dataset, Dataset]:
    train, part = _training_part(data), _part_to_test(data)
    if part is None:
        raise ValueError(
            f"the split has no labelled test images, only {_sizes(data.splits or [])}; "
            "give them with --test, or draw random splits with --ignore-split"
        )
    if part == VALIDATION:
        monitor.warn("there are no labelled test images, so the validation images are tested")
    _warn_of_unused(data, [TRAIN, part], monitor)
    return train, _part(data, part)


def _given_parts(data: Dataset, test: Dataset, monitor: Monitor) -> tuple[Dataset, Dataset]:
    if test.splits is not None and (part := _part_to_test(test)):
        _warn_of_unused(test, [part], monitor)
        test = _part(test, part)
    return training_part(data, monitor), replace(test, ids=[TEST_PREFIX + name for name in test.ids])


def _checked(train: Dataset, test: Dataset, monitor: Monitor) -> tuple[Dataset, Dataset]:
    """The labelled images of a fixed split, without the test images that are also trained on."""
    if None not in (kinds := {train.holds_descriptors, test.holds_descriptors}) and len(kinds) > 1:
        raise ValueError("training and test items must both be pictures, or both be descriptor files")
    if train.multilabel != test.multilabel:
        classes = set((train if train.multilabel else test).class_sizes())
        train, test = (replace(part, labels=in_terms_of(classes, part.labels)) for part in (train, test))
    train = labelled(train, monitor)
    known, tested = set(train.class_sizes()), set(test.class_sizes())
    if not tested:
        raise ValueError(
            "the test images have no labels: put each class in a subfolder, or add a 'label' column"
        )
    if not known & tested:
        names = f"{listed(sorted(tested), 3)} against {listed(sorted(known), 3)}"
        raise ValueError(f"the test images have other classes than the training images: {names}")
    test = without_unlabelled(test, monitor)
    copies = copies_among(train, test)
    warn_of_conflicts(copies, train, monitor)
    found = leaks(copies, train, test)
    test = test.take(place for place, name in enumerate(test.ids) if name not in found)
    if not test.class_sizes():
        raise ValueError(f"every test image is also a training image, such as {next(iter(found))}")
    for name, twin in found.items():
        monitor.skip(name, f"it is not tested, because the training image {twin} is the same")
    if unknown := listed(sorted(set(test.class_sizes()) - known)):
        monitor.warn(f"these classes have no training image, and score zero: {unknown}")
    _warn_of_untested([Split(train, test, 0)], monitor)
    return train, test


def _training_part(data: Dataset) -> Dataset:
    if not (train := _part(data, TRAIN)):
        raise ValueError(
            f"the split has no images for 'train', only {_sizes(data.splits or [])}; "
            "--ignore-split uses them all"
        )
    return train


def _part_to_test(data: Dataset) -> str | None:
    """Test labels are often kept secret, and then the validation images stand in."""
    return next((part for part in (TEST, VALIDATION) if any(_part(data, part).labels)), None)


def _part(data: Dataset, part: str) -> Dataset:
    places = (place for place, name in enumerate(data.splits or []) if part_named(name) == part)
    return replace(data.take(places), splits=None)


def _warn_of_unused(data: Dataset, used: list[str], monitor: Monitor) -> None:
    if unused := [name for name in data.splits or [] if part_named(name) not in used]:
        monitor.warn(f"these parts of the split are left out: {_sizes(unused)}")


def _warn_of_untested(splits: list[Split], monitor: Monitor) -> None:
    trained = {name for split in splits for name in split.train.class_sizes()}
    if untested := trained - {name for split in splits for name in split.test.class_sizes()}:
        monitor.warn(f"these classes have no image to test, and get no score: {listed(sorted(untested))}")


def _sizes(names: list[str]) -> str:
    return listed([f"{name!r} ({count:,})" for name, count in Counter(names).most_common()])


def _classes(data: Dataset) -> str:
    return f"{len(data.class_sizes()):,} classes" + ", with several labels for an image" * data.multilabel


def _each(data: Dataset, size: int | None) -> str:
    return "half of each" if size is None else f"{'at least ' * data.multilabel}{size} of each"
