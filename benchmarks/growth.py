"""How `gpuenc encode` grows with the collection, and what shards cost over encoding in memory.

python -m benchmarks.growth --data DIR
"""

import argparse
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpuenc as ge
from benchmarks.report import describe_setting
from gpuenc.cli import main as gpuenc
from gpuenc.io.datasets import read_dataset

TRAINING_IMAGES, WARMING_IMAGES = 200, 64


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def pictures_of(data: Path, count: int) -> list[Path]:
    """A fixed random choice, which repeats the pictures if there are too few."""
    shuffled = np.random.default_rng(0).permutation(read_dataset(data.absolute()).items)
    return [Path(path) for path in islice(cycle(shuffled), count)]


def link(pictures: list[Path], folder: Path, copies: int = 1) -> Path:
    for copy in range(copies):
        (folder / f"{copy:03}").mkdir(parents=True)
        for number, picture in enumerate(pictures):
            (folder / f"{copy:03}/{number:07}{picture.suffix}").symlink_to(picture)
    return folder


def fit_model(pictures: list[Path], path: Path, device: str) -> Path:
    """The features of the `fisher` recipe, with K = 32 and no pyramid: 5,120 values."""
    features, encoder = ge.DenseSIFT(step=4, bin_sizes=(4, 6, 8)), ge.FisherVector(32, n_samples=64_000)
    model = ge.ImageEncoder(features, pca=80, encoder=encoder, random_state=0, device=device)
    ge.save(model.fit(pictures[:TRAINING_IMAGES]), path)
    return path


def _cost(model_path: Path, data: Path, out: Path | None, device: str, warming: list[Path]) -> Cost:
    """List and encode `data`, into shards or into memory. Imports and warming up are not timed."""
    import gpuenc.jobs.fill as _  # noqa: F401

    model = ge.load(model_path, device=device)
    model.transform(warming)
    start = time.perf_counter()
    if out is None:
        model.transform(read_dataset(data).items)
    else:
        try:
            with redirect_stdout(sys.stderr):
                gpuenc(["encode", str(model_path), str(data), "-o", f"{out}/", "--device", device])
        except SystemExit as stop:
            if stop.code:
                raise
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status").read_text()  # getrusage would count in the parent's peak
    return Cost(seconds, 1024 * int(status.partition("VmHWM:")[2].split()[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of pictures")
    parser.add_argument("--images", type=int, default=4500, help="in the small collection")
    parser.add_argument("--factor", type=int, default=10, help="copies of it in the large one")
    parser.add_argument("--rounds", type=int, default=3, help="on the small collection; the median counts")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    pictures, many = pictures_of(options.data, options.images), options.images * options.factor

    with tempfile.TemporaryDirectory() as scratch:
        model, out = fit_model(pictures, Path(scratch, "model"), options.device), Path(scratch, "out")
        small, large = link(pictures, Path(scratch, "small")), Path(scratch, "large")

        def cost(data: Path, target: Path | None) -> Cost:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                return fresh.submit(
                    _cost, model, data, target, options.device, pictures[:WARMING_IMAGES]
                ).result()

        rounds = []
        for _ in range(options.rounds):
            rounds.append((cost(small, None), cost(small, out)))
            shutil.rmtree(out)
        memory, shards = (
            Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)
        )
        grown, resumed = cost(link(pictures, large, options.factor), out), cost(large, out)
        disk = sum(path.stat().st_size for path in out.iterdir())

    print("| Run | Images | Time for each image | Peak memory |\n|---|---|---|---|")
    for name, images, (seconds, peak) in [
        ("In memory", options.images, memory),
        ("Shards", options.images, shards),
        ("Shards", many, grown),
        ("Checking the finished folder", many, resumed),
    ]:
        print(f"| {name} | {images:,} | {1e3 * seconds / images:.3f} ms | {peak / 1e6:,.0f} MB |")
    ratios = ", ".join(f"{ours.seconds / plain.seconds - 1:+.1%}" for plain, ours in rounds)
    print(
        f"\nShards against memory: {shards.seconds / memory.seconds - 1:+.1%} time (by round: {ratios}). "
        f"At {options.factor} times the images: {grown.seconds / options.factor / shards.seconds - 1:+.1%} "
        f"time for each, and {grown.peak_bytes / shards.peak_bytes - 1:+.1%} peak memory. "
        f"The folder takes {disk / many:,.0f} bytes for each image.\n"
    )
    command = " ".join(["python -m benchmarks.growth", *sys.argv[1:]])
    print(describe_setting(options.device, f"links to the pictures of {options.data.name}", command))


if __name__ == "__main__":
    main()
