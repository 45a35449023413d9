import re
from collections import Counter

import pytest

from gpuenc.io.datasets import Dataset
from gpuenc.jobs.classes import labelled, random_split, training_size
from gpuenc.jobs.monitor import Monitor


def dataset(**sizes):
    ids = [f"{name}/{number}" for name, size in sizes.items() for number in range(size)]
    return Dataset(ids, ids, [item.partition("/")[0] for item in ids])


def test_a_split_is_a_seeded_partition_with_equal_training_classes():
    data = dataset(a=5, b=20)
    train, test = random_split(data, 3, seed=0)
    assert Counter(train.labels) == {"a": 3, "b": 3}
    assert sorted(train.ids + test.ids) == sorted(data.ids)
    assert train == random_split(data, 3, seed=0)[0] != random_split(data, 3, seed=1)[0]


@pytest.mark.parametrize(("smallest", "expected"), [(2, 1), (31, 15), (250, 100)])
def test_the_default_is_half_the_smallest_class_up_to_100(smallest, expected):
    assert training_size(dataset(a=smallest, b=300), None, Monitor()) == expected


@pytest.mark.parametrize(
    ("sizes", "asked", "message"),
    [
        ({"a": 1, "b": 5}, None, r"too small: a \(1\); add images"),
        ({"a": 2, "b": 5}, 3, r"fewer images: a \(2\)$"),
        ({"a": 3, "b": 3}, 3, "no image to test"),
    ],
)
def test_small_classes_are_named(sizes, asked, message):
    with pytest.raises(ValueError, match=message):
        training_size(dataset(**sizes), asked, Monitor())


@pytest.mark.parametrize("size", [None, 3])
def test_with_several_labels_every_class_is_trained_on_and_rare_ones_are_tested(size):
    labels = [("common", "rare")] * 4 + [("common",)] * 30 + [("common", "other")] * 10 + [()] * 6
    data = Dataset(list(map(str, range(50))), [None] * 50, labels)
    for seed in range(10):
        train, test = random_split(data, size, seed)
        assert sorted(train.ids + test.ids) == sorted(data.ids)
        expected = {"rare": 3, "other": 3, "common": 6} if size else {"rare": 2, "other": 5, "common": 22}
        assert (train.class_sizes(), train.labels.count(())) == (expected, 3)


def test_two_classes_are_needed():
    with pytest.raises(ValueError, match="only 'a'"):
        labelled(dataset(a=4), Monitor())
    with pytest.raises(ValueError, match="no labels"):
        labelled(Dataset(["x"], ["x"], [""]), Monitor())


def test_an_item_without_a_label_is_skipped():
    monitor = Monitor()
    assert labelled(Dataset(list("xyz"), list("xyz"), ["a", "", "b"]), monitor).ids == ["x", "z"]
    assert monitor.skipped == {"y": "it has no label"}


@pytest.mark.parametrize(
    ("sizes", "warning"), [({"train": 2, "test": 2}, "splits"), ({"cat": 2, "Cat": 2, "dog": 2}, "Cat, cat")]
)
def test_doubtful_classes_get_a_warning(capsys, sizes, warning):
    labelled(dataset(**sizes), Monitor())
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("wrapper", ["zip", "zip/photos/all"])
def test_a_folder_above_the_classes_is_pointed_out(wrapper):
    nested = {f"{wrapper}/cat": 4, f"{wrapper}/dog": 4}
    advice = f"if the subfolders of '{wrapper}' (cat, dog) are the classes, give that folder"
    with pytest.raises(ValueError, match=re.escape(advice)):
        labelled(dataset(**nested), Monitor())
    for others, expected in ((3, [True]), (8, [])):
        labelled(dataset(**nested, new=others), monitor := Monitor())
        assert [advice in warning for warning in monitor.warnings] == expected


@pytest.mark.parametrize(("smallest", "expected"), [(4, [True]), (20, [])])
def test_a_class_that_starves_the_others_is_named(smallest, expected):
    training_size(dataset(a=smallest, b=40, c=400), None, monitor := Monitor())
    assert ["only 2, which is half of the smallest: a (4)" in text for text in monitor.warnings] == expected
