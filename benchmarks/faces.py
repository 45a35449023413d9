"""DPL and FDPL under both decision rules on the random-face features of Extended Yale B."""

import argparse
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from time import perf_counter

import numpy as np
from sklearn.model_selection import StratifiedKFold

import gpuenc as ge

FILE = "yaleb_randomfaces.npz"
FOLDS = 4
MUS = (1e-4, 1e-3, 1e-2, 1e-1)
ALPHAS = (0.1, 0.02, 0.005)  # the cheapest first
CODE_WEIGHTS = (0.05, 0.005, 0.5)
FDPL_MU = 1e-3  # the largest that cross-validates as well as 0


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faces", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DIR", help=f"holds {FILE}, with `features` and `labels`")
    parser.add_argument("--train-per-class", type=int, default=32, metavar="N", help="default: 32")
    parser.add_argument("--splits", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--atoms", type=int, default=30, metavar="N", help="for each class; default: 30")
    parser.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--cross-validate",
        action="store_true",
        help="choose mu, alpha and code_weight on each split's training faces, and print every score",
    )
    options = parser.parse_args(arguments)
    with np.load(options.data / FILE) as file:
        X, y = file["features"], file["labels"]

    fixed, results = {"n_components": options.atoms, "device": options.device}, {}
    ge.DictionaryPairClassifier(rule=2, max_iter=1, **fixed).fit(X, y).predict(X[:8])  # compiles the lasso
    for seed in range(options.splits):
        train = training_mask(y, options.train_per_class, seed)
        if options.cross_validate:
            print(f"Split {seed}, {FOLDS}-fold cross-validation on its training faces:\n")
            variants = cross_validate(X[train], y[train], fixed)
        else:
            variants = {
                (name, rule): {"mu": mu} for name, mu in (("DPL", 0), ("FDPL", FDPL_MU)) for rule in (1, 2)
            }
        for (name, rule), settings in variants.items():
            model = ge.DictionaryPairClassifier(rule=rule, **fixed, **settings)
            results.setdefault((name, rule), []).append(measure(model, X, y, train))

    rows = []
    for (name, rule), splits in results.items():
        accuracies, training, testing = np.transpose(splits)
        each = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies)
        times = [f"{np.median(seconds):.3f} s" for seconds in (training, testing)]
        rows.append([name, rule, f"{accuracies.mean():.2%}", each, *times])
    print_table(["Method", "Rule", "Accuracy", "Each split", "Training", f"Testing {sum(~train):,}"], rows)


def training_mask(y: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    chosen = [rng.choice(np.flatnonzero(y == label), per_class, replace=False) for label in np.unique(y)]
    return np.isin(np.arange(len(y)), chosen)


def measure(model: ge.DictionaryPairClassifier, X: np.ndarray, y: np.ndarray, train: np.ndarray) -> tuple:
    """The accuracy, and the seconds to train and to test."""
    started = perf_counter()
    model.fit(X[train], y[train])
    fitted = perf_counter()
    accuracy = model.score(X[~train], y[~train])
    return accuracy, fitted - started, perf_counter() - fitted


def cross_validate(X: np.ndarray, y: np.ndarray, fixed: dict) -> dict[tuple[str, int], dict]:
    """The best settings of each method and rule; of equally good ones, the first."""
    folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(X, y))
    models = {
        mu: [ge.DictionaryPairClassifier(mu=mu, **fixed).fit(X[known], y[known]) for known, _ in folds]
        for mu in (0, *MUS)
    }

    def held_out_scores(mu: float, **settings: float) -> np.ndarray:
        scores = np.empty((len(y), len(np.unique(y))))
        for model, (_, held) in zip(models[mu], folds, strict=True):
            scores[held] = model.set_params(**settings).decision_function(X[held])
        return scores

    def accuracy(scores: np.ndarray) -> float:
        return np.mean(np.unique(y)[scores.argmax(axis=1)] == y)

    first = {mu: held_out_scores(mu) for mu in models}
    rows, best = [[mu, 1, "", "", f"{accuracy(scores):.2%}"] for mu, scores in first.items()], {}
    for name, mu in (("DPL", 0), ("FDPL", max(MUS, key=lambda mu: accuracy(first[mu])))):
        # Rule 2's score is linear in its weight, so one lasso serves all weights.
        slopes = {a: held_out_scores(mu, rule=2, alpha=a, code_weight=1) - first[mu] for a in ALPHAS}
        second = {(a, w): accuracy(first[mu] + w * slopes[a]) for a, w in product(ALPHAS, CODE_WEIGHTS)}
        rows += [[mu, 2, *pair, f"{score:.2%}"] for pair, score in second.items()]
        alpha, weight = max(second, key=second.get)
        best |= {(name, 1): {"mu": mu}, (name, 2): {"mu": mu, "alpha": alpha, "code_weight": weight}}
    print_table(["mu", "Rule", "alpha", "code_weight", "Accuracy"], rows)
    return best


def print_table(headings: list[str], rows: list[list]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


if __name__ == "__main__":
    main(sys.argv[1:])
