"""Deep features on a labelled folder: what gpuenc adds to a backbone's time, and the recipes' accuracy.

python -m benchmarks.deep DATA [overhead] [fv-cnn] [dino-vlad] [mop-cnn] [mpp-cnn]
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import timm
import torch
from sklearn.base import clone
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor
from torch.nn.functional import normalize

import gpuenc as ge
from gpuenc.io.datasets import Dataset, read_dataset
from gpuenc.jobs.classes import random_split
from gpuenc.recipes.recipe import Recipe, load_recipe
from gpuenc.threads import map_ahead

ACCURACY_PARTS = ("fv-cnn", "dino-vlad", "mop-cnn", "mpp-cnn")
CHUNK = 32  # pictures that are described at a time
SEED = 0


def network_of(features: ge.DeepFeatures) -> Any:
    options = {"dynamic_img_size": True} if features.backbone.startswith("vit") else {}
    network = timm.create_model(features.backbone, pretrained=True, **options)
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def overhead(name: str, data: Dataset, images: int, rounds: int) -> tuple[str, ...]:
    """Files to vectors, against the fastest of several ways to run timm's network on prepared pixels."""
    paths = data.take(np.random.default_rng(SEED).choice(len(data), images, replace=False)).items
    encoder = load_recipe(name, device="cpu").encoder.set_params(random_state=SEED).fit(paths)
    features, network = encoder.features, network_of(encoder.features)
    forward = network.forward_features
    if isinstance(features.layer, int):
        options = {"indices": [features.layer], "stop_early": True, "intermediates_only": True}
        forward = partial(network.forward_intermediates, **options)
    # Each picture at each size, as the backbone receives it.
    pixels = [
        clone(features).set_params(backbone=torch.nn.Identity(), layer=None, sizes=[size]).transform(paths)
        .values.view(-1, size, size, 3).permute(0, 3, 1, 2)
        for size in features.sizes
    ]  # fmt: skip

    def bare(batch: int, threads: int) -> None:
        batches = [part for pictures in pixels for part in pictures.split(batch)]
        for _ in map_ahead(forward, batches, threads) if threads > 1 else map(forward, batches):
            pass

    ways = {(2, 1), (16, 1), (2, torch.get_num_threads())}
    runs = [lambda: encoder.transform(paths), *(partial(bare, *way) for way in ways)]
    encoder.transform(paths[:2])
    times = [[timed(run) for run in runs] for _ in range(rounds)]
    cells = [name]
    for clock in range(2):
        whole, *others = (median(row[run][clock] for row in times) * 1e3 / images for run in range(len(runs)))
        cells += [f"{min(others):.1f} ms", f"{whole:.1f} ms", f"{whole / min(others) - 1:+.1%}"]
    return tuple(cells)


def timed(run: Callable[[], Any]) -> tuple[float, float]:
    wall, processor = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - wall, time.process_time() - processor


def described(recipe: Recipe, features: ge.DeepFeatures, paths: Sequence[Any]) -> Iterator[ge.Descriptors]:
    for start in range(0, len(paths), CHUNK):
        chunk = paths[start : start + CHUNK]
        yield features.transform([ge.read_image(path, max_side=recipe.encoder.max_side) for path in chunk])


def encoded(recipe: Recipe, sets: ge.Descriptors, train: int) -> Tensor:
    """Vectors from the recipe's PCA and encoder, which are fitted on the first `train` images."""
    if recipe.encoder.pca is not None:
        sets = ge.PCA(recipe.encoder.pca).fit(sets[:train]).transform(sets)
    return clone(recipe.encoder.encoder).set_params(random_state=SEED).fit(sets[:train]).transform(sets)


def fv_cnn(paths: Sequence[Any], train: int) -> Iterator[tuple[str, Tensor]]:
    """The last map comes from running the last stage on the descriptors of the first size."""
    recipe, parts, averages = load_recipe("fv-cnn"), [], []
    features = recipe.encoder.features.fit()
    last_stage, side = network_of(features).layer4, features.sizes[0] // 16
    for sets in described(recipe, features, paths):
        maps = sets.values[sets.scales == 16].view(len(sets), side, side, -1).permute(0, 3, 1, 2)
        parts.append(sets)
        averages.append(last_stage(maps).mean(dim=(2, 3)))
    yield "averaged last map", normalize(torch.cat(averages))
    yield "Fisher vector", encoded(recipe, ge.Descriptors.concatenate(parts), train)


def dino_vlad(paths: Sequence[Any], train: int) -> Iterator[tuple[str, Tensor]]:
    """A hook takes the class token from the pass that gives the patch tokens."""
    recipe, tokens = load_recipe("dino-vlad"), []
    network = network_of(recipe.encoder.features)
    network.norm.register_forward_hook(lambda _, __, output: tokens.append(output[:, 0].to("cpu", copy=True)))
    features = recipe.encoder.features.set_params(backbone=network).fit()
    features.transform([])  # its first call tries the network on blank pictures
    tokens.clear()
    pictures = (next(described(recipe, features, [path])) for path in paths)  # a batch may be reordered
    sets = ge.Descriptors.concatenate(list(pictures))
    yield "class token", normalize(torch.cat(tokens))
    yield "VLAD", encoded(recipe, sets, train)


def by_scale(name: str, paths: Sequence[Any], train: int) -> Iterator[tuple[str, Tensor]]:
    recipe = load_recipe(name)
    sets = ge.Descriptors.concatenate(list(described(recipe, recipe.encoder.features.fit(), paths)))
    settings = {"n_components": 100}
    if name == "mop-cnn":
        yield "VLAD", encoded(recipe, sets, train)
    else:
        settings = recipe.encoder.encoder.encoder.get_params()
    encoders = {
        "Fisher vector": ge.FisherVector(**settings),
        "KDN-FV": ge.KDNFisherVector(**settings),
        "KDN-FV, `keep_best`": ge.KDNFisherVector(keep_best=True, **settings),
    }
    for title, encoder in encoders.items():
        recipe.encoder.encoder.set_params(encoder=encoder)
        yield title, encoded(recipe, sets, train)


def accuracy(name: str, data: Dataset, per_class: tuple[int | None, int | None]) -> Iterator[tuple[str, ...]]:
    whole_split = {"fv-cnn": fv_cnn, "dino-vlad": dino_vlad}
    usual = (100, None) if name in whole_split else (20, 20)
    train_size, test_size = (asked or size for asked, size in zip(per_class, usual, strict=True))
    train, test = random_split(data, train_size, SEED)
    if test_size is not None:
        test = random_split(test, test_size, SEED)[0]
    for title, vectors in whole_split.get(name, partial(by_scale, name))(
        train.items + test.items, len(train)
    ):
        classifier = load_recipe(name).classifier.fit(vectors[: len(train)], train.labels)
        score = balanced_accuracy_score(test.labels, classifier.predict(vectors[len(train) :]))
        yield name, title, f"{vectors.shape[1]:,}", f"{len(train):,} + {len(test):,}", f"{100 * score:.1f}"


def print_table(headings: Sequence[str], rows: Iterator[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with a subfolder for each class")
    parser.add_argument("parts", nargs="*", help="all by default")
    parser.add_argument("--images", type=int, default=48, help="pictures to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train-per-class", type=int, help="by default 100, or 20 for mop-cnn and mpp-cnn")
    parser.add_argument("--test-per-class", type=int, help="by default the rest, or 20")
    arguments = parser.parse_args()
    known = ("overhead", *ACCURACY_PARTS)
    parts = arguments.parts or known
    if not set(parts) <= set(known):
        parser.error(f"the parts are {', '.join(known)}")
    data = read_dataset(arguments.data)
    if "overhead" in parts:
        print_table(
            ("Recipe", "Backbone", "Whole", "Added", "Backbone, CPU time", "Whole, CPU time", "Added"),
            (overhead(name, data, arguments.images, arguments.rounds) for name in ("fv-cnn", "dino-vlad")),
        )
    if names := [name for name in ACCURACY_PARTS if name in parts]:
        per_class = arguments.train_per_class, arguments.test_per_class
        print_table(
            ("Recipe", "Vector", "Length", "Images", "Mean class accuracy, %"),
            (row for name in names for row in accuracy(name, data, per_class)),
        )


if __name__ == "__main__":
    main()
