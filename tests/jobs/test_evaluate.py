import weakref

import pytest

import gpuenc as ge
from gpuenc.io.datasets import Dataset, read_dataset
from gpuenc.jobs.classes import random_split
from gpuenc.jobs.evaluate import evaluate, score_split
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.splits import plan
from gpuenc.recipes.recipe import load_recipe
from tests.fixtures.pictures import ANGLES, TINY, stripes, write_classes


def spy(monkeypatch, owner, name, see):
    """Show `see` the first argument of every call of a method."""
    method = getattr(owner, name)

    def watched(self, first, *others, **options):
        see(first)
        return method(self, first, *others, **options)

    monkeypatch.setattr(owner, name, watched)


def test_each_split_is_fitted_on_its_training_items_alone(tmp_path, monkeypatch):
    data, seen = read_dataset(write_classes(tmp_path)), []
    spy(monkeypatch, ge.ImageEncoder, "fit", seen.append)
    evaluate([load_recipe("fisher", TINY)], plan(data, None, 2, range(5, 7), Monitor()), Monitor())
    assert seen == [random_split(data, 2, seed)[0].items for seed in (5, 6)]


def test_training_vectors_are_freed_and_test_vectors_scored_in_batches(tmp_path, monkeypatch):
    train, test = random_split(read_dataset(write_classes(tmp_path, count=100)), 3, seed=0)
    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda device: 100_000)
    matrices, batches = [], []
    spy(monkeypatch, ge.LinearSVC, "fit", lambda rows: matrices.append(weakref.ref(rows)))
    spy(
        monkeypatch,
        ge.LinearSVC,
        "decision_function",
        lambda rows: batches.append((len(rows), matrices[0]())),
    )
    assert score_split(load_recipe("fisher", TINY), train, test, 0, Monitor()).mean == 1
    sizes, alive = zip(*batches, strict=True)
    assert max(sizes) < sum(sizes) == len(test)
    assert all(matrix is None for matrix in alive)


def test_classes_weigh_the_same_and_untested_ones_do_not_count():
    def dataset(pairs):
        pictures = [stripes(ANGLES[look], seed) for seed, (look, _) in enumerate(pairs)]
        return Dataset([str(place) for place in range(len(pairs))], pictures, [label for _, label in pairs])

    train = dataset([(name, name) for name in ANGLES] * 3)
    test = dataset([("slanted", "slanted")] + [("upright", "upright")] * 3 + [("across", "upright")])
    score = score_split(load_recipe("fisher", TINY), train, test, 0, Monitor())
    assert score.by_class == {"slanted": 1, "upright": 0.75}
    assert score.mean == pytest.approx(0.875)
