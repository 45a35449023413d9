from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from gpuenc.io.datasets import Dataset
from gpuenc.jobs.mistakes import confusions, mistakes
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.results import ACCURACY, Result, Score
from gpuenc.jobs.splits import Protocol, Split
from gpuenc.recipes.recipe import load_recipe
from gpuenc.report.charts import in_reading_order, scatter, shortened
from gpuenc.report.page import Run, render


def guessed(classes, count, rng):
    names, truth, scores = (
        list(map(str, range(classes))),
        np.arange(count) % classes,
        rng.random((count, classes)),
    )
    data = Dataset([f"{n}.png" for n in range(count)], ["missing.png"] * count, [names[k] for k in truth])
    marks = np.eye(classes, dtype=bool)
    return data, names, marks[truth], marks[scores.argmax(axis=1)], scores


def test_confusions_are_scikit_learns_and_the_worst_mistakes_come_first(rng):
    data, names, truth, given, scores = guessed(4, 200, rng)
    pairs, expected = confusions(data, names, given), confusion_matrix(truth.argmax(1), given.argmax(1))
    assert [[pairs[a, b] for b in names] for a in names] == expected.tolist()
    worst = np.argsort(scores[truth] - scores.max(axis=1))[:24]
    assert [mistake.id for mistake in mistakes(data, names, truth, given, scores)] == data.take(worst).ids


def test_a_right_second_label_is_no_confusion():
    pairs = confusions(Dataset(["x"], ["x"], [("a", "b")]), "abc", np.array([[False, True, True]]))
    assert pairs == {("b", "b"): 1, ("a", "c"): 1, ("b", "c"): 1}


def test_the_page_stays_small_with_a_thousand_classes_that_are_all_confused(rng):
    data, names, truth, given, scores = guessed(1000, 1000, rng)
    pairs, worst = (
        Counter((a, b) for a in names for b in names[:130]),
        mistakes(data, names, truth, given, scores),
    )
    score = Score(
        0, ACCURACY, dict.fromkeys(names, 0), 1, 1, 1, 1, None, [], Counter(names * 130), pairs, worst
    )
    protocol = Protocol([Split(data, data, 0)], None, True, "summary")
    page = render(Run("data", "", "cpu", protocol, [Result(load_recipe("vlad"), None, [score])], Monitor()))
    assert (page.count("<rect"), page.count('class="bar '), len(page) < 1.3e6) == (120**2, 1000, True)


def test_the_matrix_orders_names_by_their_numbers_and_tells_long_ones_apart():
    assert sorted(["s10", "Zebra", "s2", "10", "9"], key=in_reading_order) == [
        "9",
        "10",
        "s2",
        "s10",
        "Zebra",
    ]
    names = [f"Cherry_(including_sour)___{state}" for state in ("healthy", "mildew")]
    assert list(map(shortened, names)) == ["Cherry_(i…___healthy", "Cherry_(i…)___mildew"]


@pytest.mark.parametrize(("means", "times"), [([1], [1]), ([0, 0.93], [0.002, 700]), ([0.5, 0.5], [10, 100])])
def test_points_lie_inside_the_chart_where_its_ticks_say(means, times):
    chart = scatter([SimpleNamespace(mean=mean, deviation=0.3) for mean in means], times)
    xs, ys = ([(at, float(text.strip("%").replace(",", ""))) for at, text in ticks] for ticks in chart[1:])
    for point, mean, time in zip(chart.points, means, times, strict=True):
        assert 0 <= min(point) <= max(point) <= 100
        assert np.interp(point.y, *np.array(ys[::-1]).T) == pytest.approx(100 * mean, abs=0.01)
        assert np.interp(point.x, [at for at, _ in xs], np.log([x for _, x in xs])) == pytest.approx(
            np.log(time), abs=0.01
        )
