"""What an evaluation measures, and its form in JSON."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from gpuenc.jobs.mistakes import Mistake
from gpuenc.recipes.recipe import Recipe


class Metric(NamedTuple):
    """The names of a figure, and of its value for one class. In JSON they have underscores."""

    name: str
    of_class: str

    def as_json(self, mean: float, by_class: dict[str, float]) -> dict[str, Any]:
        return {self.name.replace(" ", "_"): mean, f"class {self.of_class}".replace(" ", "_"): by_class}


ACCURACY = Metric("mean class accuracy", "accuracy")
PRECISION = Metric("mean average precision", "average precision")


@dataclass(frozen=True)
class Score:
    """One recipe on one split. Classes with no test image are not in `by_class` or its mean."""

    seed: int
    metric: Metric
    by_class: dict[str, float]
    train_images: int
    test_images: int
    fit_seconds: float
    test_images_per_second: float
    C: float | None
    cross_validation: list[tuple[float, float]]
    class_sizes: Counter[str]
    confusions: Counter[tuple[str, str]]
    mistakes: list[Mistake]

    @property
    def mean(self) -> float:
        return fmean(self.by_class.values())

    def as_json(self) -> dict[str, Any]:
        plain = ("seed", "train_images", "test_images", "fit_seconds", "test_images_per_second", "C")
        return {
            **{name: getattr(self, name) for name in plain},
            "cross_validation": [{"C": C, "score": score} for C, score in self.cross_validation],
            **self.metric.as_json(self.mean, self.by_class),
        }


@dataclass(frozen=True)
class Result:
    """One recipe on all splits."""

    recipe: Recipe
    train_per_class: int | None
    scores: list[Score]

    @property
    def metric(self) -> Metric:
        return self.scores[0].metric

    @property
    def mean(self) -> float:
        return fmean(score.mean for score in self.scores)

    @property
    def deviation(self) -> float | None:
        return stdev(score.mean for score in self.scores) if len(self.scores) > 1 else None

    @property
    def figure(self) -> str:
        return f"{self.mean:.1%}" + ("" if self.deviation is None else f" ± {100 * self.deviation:.1f}")

    @property
    def by_class(self) -> dict[str, float]:
        values = defaultdict(list)
        for score in self.scores:
            for name, value in score.by_class.items():
                values[name].append(value)
        return {name: fmean(values[name]) for name in sorted(values)}

    @property
    def fit_seconds(self) -> float:
        return fmean(score.fit_seconds for score in self.scores)

    @property
    def test_images_per_second(self) -> float:
        return fmean(score.test_images_per_second for score in self.scores)

    @property
    def costs(self) -> list[float]:
        """The values of C that the splits used."""
        return sorted({score.C for score in self.scores if score.C is not None})

    def as_json(self) -> dict[str, Any]:
        plain = ("deviation", "fit_seconds", "test_images_per_second", "train_per_class")
        return {
            "recipe": self.recipe.name,
            **self.metric.as_json(self.mean, self.by_class),
            **{name: getattr(self, name) for name in plain},
            "settings": self.recipe.settings,
            "splits": [score.as_json() for score in self.scores],
        }
