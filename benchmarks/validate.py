"""Compare a recipe's settings on training images alone, by a ridge classifier's leave-one-out accuracy."""

import argparse
from time import perf_counter

import numpy as np
from sklearn.base import clone

from gpuenc.io.datasets import read_dataset
from gpuenc.jobs.classes import random_split
from gpuenc.recipes.recipe import load_recipe

RIDGE = 0.05  # 1 / 2C, for the recipes' C = 10


def leave_one_out(vectors: np.ndarray, labels: list[str]) -> float:
    """The mean class accuracy. Each row's held-out score has a closed form."""
    members = np.unique(labels, return_inverse=True)[1]
    targets = 2.0 * np.eye(members.max() + 1)[members] - 1
    inverse = np.linalg.inv((vectors @ vectors.T).astype(float) + 1 + RIDGE * np.eye(len(vectors)))
    right = (targets - inverse @ targets / inverse.diagonal()[:, None]).argmax(axis=1) == members
    return float(np.mean(np.bincount(members, right) / np.bincount(members)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validate", description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with one subfolder for each class")
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--train-per-class", type=int, default=100, help="as for `gpuenc evaluate --seed 0`")
    parser.add_argument("--set", action="append", default=[], help="an override for all variants")
    parser.add_argument("variants", nargs="+", help="each a quoted list of overrides, split at semicolons")
    options = parser.parse_args()
    train, _ = random_split(read_dataset(options.data), options.train_per_class, 0)
    recipes = [
        load_recipe(options.recipe, [*options.set, *filter(None, variant.split(";"))])
        for variant in options.variants
    ]
    print("| Settings | Leave-one-out accuracy | Time |\n|---|---|---|")
    for variant, recipe in zip(options.variants, recipes, strict=True):
        started = perf_counter()
        vectors = clone(recipe.encoder).set_params(random_state=0).fit_transform(train.items)
        accuracy = leave_one_out(vectors, train.labels)
        print(f"| {variant or 'none'} | {accuracy:.1%} | {perf_counter() - started:.0f} s |", flush=True)
        del vectors


if __name__ == "__main__":
    main()
