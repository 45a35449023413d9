"""Compare a recipe's settings on training images alone, by a ridge classifier's leave-one-out accuracy."""

import argparse
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import clone

from benchmarks.reproduce.store import key_of
from gpuenc.io.datasets import Dataset, read_dataset
from gpuenc.jobs.classes import labelled, random_split, training_size
from gpuenc.jobs.monitor import Monitor
from gpuenc.recipes.recipe import load_recipe

SPLIT_HELP = "the --train-per-class that `gpuenc evaluate --seed 0` will get; another would draw test images"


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


def training_images(folder: str, split: int, use: int | None) -> Dataset:
    data = labelled(read_dataset(folder), Monitor())
    train, _ = random_split(data, training_size(data, split, Monitor()), 0)
    return random_split(train, use, 0)[0] if use else train


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validate", description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with one subfolder for each class")
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--split", type=int, required=True, metavar="N", help=SPLIT_HELP)
    parser.add_argument("--use", type=int, metavar="N", help="take only N of each class's training images")
    parser.add_argument("--set", action="append", default=[], help="an override for all variants")
    parser.add_argument("variants", nargs="+", help="each a quoted list of overrides, split at semicolons")
    options = parser.parse_args()
    train = training_images(options.data, options.split, options.use)
    recipes = [
        load_recipe(options.recipe, [*options.set, *filter(None, variant.split(";"))])
        for variant in options.variants
    ]
    if any(recipe.reduce is not None for recipe in recipes):
        parser.error("a PCA of the vectors would see each held-out image: add --set reduce=none")
    print("| Settings | Leave-one-out accuracy | Time |\n|---|---|---|")
    known: dict[str, np.ndarray] = {}
    for variant, recipe in zip(options.variants, recipes, strict=True):
        started = perf_counter()
        gram = gram_of(recipe.encoder, train.items, known)
        accuracy = leave_one_out(gram, train.labels, getattr(recipe.classifier, "C", 10))
        print(f"| {variant or 'none'} | {accuracy:.1%} | {perf_counter() - started:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
