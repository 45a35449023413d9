"""Find pictures from cropped, rescaled and recompressed copies.

    python -m benchmarks.retrieval --data caltech101 --recipe vlad --recipe fv-cnn

The codebook and the whitening are fitted on the collection, as `gpuenc fit` would, and never on a copy.
Each copy has one right answer, so its average precision is 1 / rank, taken as 0 past `DEPTH`.
"""

import argparse
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import gpuenc as ge
from gpuenc.jobs.fit import VECTORS_TO_REDUCE
from gpuenc.recipes.recipe import load_recipe
from gpuenc.sampling import choose

AREA, SCALE, QUALITY = (0.05, 0.4), (0.4, 2.5), (10, 40)  # the ranges that a copy is drawn from
DEPTH = 200  # the default shortlist of a compressed search
COMPONENTS = 256
BATCH = 16


def write_copy(original: str, path: Path, rng: np.random.Generator) -> str:
    picture = Image.fromarray(ge.read_image(original))
    area = rng.uniform(*AREA)
    size = np.array(picture.size) * area ** (0.5 + rng.uniform(-0.2, 0.2) * np.array([1, -1]))
    corner = rng.uniform(0, picture.size - size)
    width, height = np.ceil(size * np.exp(rng.uniform(*np.log(SCALE)))).astype(int).tolist()
    cropped = picture.resize((width, height), Image.Resampling.BICUBIC, (*corner, *(corner + size)))
    cropped.save(path, quality=int(rng.integers(*QUALITY, endpoint=True)))
    return str(path)


def encode_both(encoder: ge.ImageEncoder, paths: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The encoder's vectors and the averages of its local features, from one pass of the extractor."""
    features = copy(encoder.features_)
    features.append_xy = False
    vectors, averages = np.empty((len(paths), encoder.dimension), np.float32), []
    for start in range(0, len(paths), BATCH):
        pictures = [
            ge.read_image(path, max_side=encoder.max_side, grey=not features.color)
            for path in paths[start : start + BATCH]
        ]
        sets = features.transform(pictures)
        averages += [
            sets[place].float().sum(dim=0).numpy() for place in range(len(sets))
        ]  # cosines ignore 1/N
        sets = sets if encoder.pca_ is None else encoder.pca_.transform(sets)
        sets = sets.with_xy() if encoder.features_.append_xy else sets
        vectors[start : start + BATCH] = encoder.encoder_.transform(sets).numpy()
    averages = np.array(averages)
    return vectors, averages / np.linalg.norm(averages, axis=1, keepdims=True).clip(min=1e-30)


def measure(vectors: np.ndarray, targets: np.ndarray, index: Path | None) -> Iterator[list[Any]]:
    """Table cells for the exact search and, given a file for it, the compressed one. Queries come last."""
    stored, queries = np.split(vectors, [-len(targets)])
    collection = ge.open_collection(stored)
    exact = np.array(collection.search(queries, DEPTH).ids)
    yield ["exact", f"{stored[0].nbytes:,}", *quality(exact, targets), ""]
    if index is not None:
        found = np.array(collection.compress(index).search(queries, DEPTH, shortlist=DEPTH).ids)
        recall = np.mean([np.isin(*pair) for pair in zip(exact[:, :10], found[:, :10], strict=True)])
        size = index.stat().st_size // len(stored)
        yield ["compressed", f"{size:,}", *quality(found, targets), f"{100 * recall:.1f}"]


def quality(found: np.ndarray, targets: np.ndarray) -> list[str]:
    hits = found == targets[:, None]
    precisions = (hits / np.arange(1, hits.shape[1] + 1)).sum(axis=1)
    return [f"{100 * hits[:, 0].mean():.1f}", f"{100 * precisions.mean():.1f}"]


def whitened(vectors: np.ndarray, stored: int, rng: np.random.Generator) -> np.ndarray:
    sample = vectors[choose(stored, VECTORS_TO_REDUCE, rng)]
    return (
        ge.PCA(min(COMPONENTS, len(sample) - 1, sample.shape[1]), whiten=True).fit(sample).transform(vectors)
    )


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="a folder of pictures")
    parser.add_argument("--recipe", action="append", help="one with a single extractor (default: vlad)")
    parser.add_argument("--set", action="append", default=[], help="override a value in every recipe")
    parser.add_argument("--pictures", type=int, help="search only this many (default: all)")
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    recipes = [load_recipe(name, options.set) for name in options.recipe or ["vlad"]]
    if any(isinstance(recipe.encoder, ge.ConcatenatedEncoder) for recipe in recipes):
        parser.error("a recipe with parts has no one kind of feature to average")
    rng, data = np.random.default_rng(options.seed), ge.read_dataset(options.data)
    paths = data.take(choose(len(data), options.pictures or len(data), rng)).items
    targets = choose(len(paths), options.queries, rng)
    print(f"{len(targets):,} copies among {len(paths):,} pictures; figures in %.\n")
    print_row(
        "Recipe", "Vectors", "Width", "Search", "Bytes each", "Top-1", "mAP", "Recall of the exact top 10"
    )
    print_row(*["---"] * 8)
    with TemporaryDirectory() as scratch:
        copies = [write_copy(paths[place], Path(scratch, f"{place}.jpg"), rng) for place in targets]
        for recipe in recipes:
            encoder = recipe.encoder.set_params(random_state=options.seed).fit(paths)
            vectors, averages = encode_both(encoder, paths + copies)
            kinds = ("averaged features", averages, None), ("encoded", vectors, Path(scratch, "index"))
            for kind, plain, index in kinds:
                white = whitened(plain, len(paths), np.random.default_rng(options.seed))
                for name, rows in ((kind, plain), (f"{kind}, whitened", white)):
                    for cells in measure(rows, targets, index):
                        print_row(recipe.name, name, f"{rows.shape[1]:,}", *cells)


if __name__ == "__main__":
    main()
