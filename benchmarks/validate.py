"""Compare a recipe's settings on training images alone, by a ridge classifier's leave-one-out accuracy."""

import argparse
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import clone

from benchmarks.reproduce.store import key_of
from gpuenc.io.datasets import read_dataset
from gpuenc.jobs.classes import random_split
from gpuenc.recipes.recipe import load_recipe


def leave_one_out(gram: np.ndarray, labels: list[str], C: float) -> float:
    """The mean class accuracy, with an SVM's ridge of 1 / 2C. Each row's held-out score has a closed form."""
    members = np.unique(labels, return_inverse=True)[1]
    targets = 2.0 * np.eye(members.max() + 1)[members] - 1
    inverse = np.linalg.inv(gram.astype(float) + 1 + np.eye(len(gram)) / (2 * C))
    right = (targets - inverse @ targets / inverse.diagonal()[:, None]).argmax(axis=1) == members
    return float(np.mean(np.bincount(members, right) / np.bincount(members)))


def gram_of(encoder: Any, items: list[Any], known: dict[str, np.ndarray]) -> np.ndarray:
    """Joined vectors average their parts' cosines, so a part is encoded once for all variants."""
    if hasattr(encoder, "parts"):
        grams = np.array([gram_of(part, items, known) for part in encoder.parts])
        lengths = np.sqrt(grams.diagonal(axis1=1, axis2=2)).clip(min=1e-12)
        cosines = grams / lengths[:, None] / lengths[..., None]
        return np.average(cosines, axis=0, weights=encoder.weights and np.square(encoder.weights))
    if (key := key_of(encoder)) not in known:
        vectors = clone(encoder).set_params(random_state=0).fit_transform(items)
        known[key] = vectors @ vectors.T
    return known[key]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validate", description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with one subfolder for each class")
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--train-per-class", type=int, default=100, help="as for `gpuenc evaluate --seed 0`")
    parser.add_argument("--use", type=int, metavar="N", help="take only N of each class's training images")
    parser.add_argument("--set", action="append", default=[], help="an override for all variants")
    parser.add_argument("variants", nargs="+", help="each a quoted list of overrides, split at semicolons")
    options = parser.parse_args()
    train, _ = random_split(read_dataset(options.data), options.train_per_class, 0)
    if options.use:
        train, _ = random_split(train, options.use, 0)
    recipes = [
        load_recipe(options.recipe, [*options.set, *filter(None, variant.split(";"))])
        for variant in options.variants
    ]
    print("| Settings | Leave-one-out accuracy | Time |\n|---|---|---|")
    known: dict[str, np.ndarray] = {}
    for variant, recipe in zip(options.variants, recipes, strict=True):
        started = perf_counter()
        gram = gram_of(recipe.encoder, train.items, known)
        accuracy = leave_one_out(gram, train.labels, getattr(recipe.classifier, "C", 10))
        print(f"| {variant or 'none'} | {accuracy:.1%} | {perf_counter() - started:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
