"""Train `LinearSVC` on more vectors than fit in memory: python -m benchmarks.large_svm FOLDER (Linux)."""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpuenc as ge

FACTORS = 256
BATCH = 250


class Vectors:
    """Like Fisher vectors: ever weaker shared factors under noise, then a signed root and unit length.

    Classes differ only in the means of the factors, and overlap. Rows are sorted by class, as folders are.
    """

    def __init__(self, width: int, classes: int) -> None:
        self.rng = np.random.default_rng(0)
        strengths = np.arange(1, FACTORS + 1, dtype=np.float32)[:, None] ** -0.5
        self.axes = (
            self.rng.standard_normal((FACTORS, width), np.float32) * strengths / np.linalg.norm(strengths)
        )
        self.means = 0.3 + 0.25 * self.rng.standard_normal((classes, FACTORS), np.float32)

    def write(self, path: Path, count: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """A read-only map of `count` new vectors, and their labels."""
        labels = np.arange(count) * len(self.means) // count
        with path.open("wb") as file:
            for start in range(0, count, BATCH):
                means = self.means[labels[start : start + BATCH]]
                x = torch.from_numpy((means + self.rng.standard_normal(means.shape, np.float32)) @ self.axes)
                noise = self.rng.integers(256, size=x.shape, dtype=np.uint8)
                x.add_(torch.from_numpy(noise), alpha=1 / 74).sub_(
                    127.5 / 74
                )  # of variance 1, like the factors
                x = x.abs().sqrt_().copysign_(x)
                file.write(x.div_(x.norm(dim=1, keepdim=True)).to(getattr(torch, dtype)).numpy().data)
        return np.memmap(path, dtype, "r", shape=(count, self.axes.shape[1])), labels


class Counted:
    """Lazy rows that count how many were read."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, self.shape, self.dtype, self.read = rows, rows.shape, rows.dtype, 0

    def __getitem__(self, index: Any) -> np.ndarray:
        block = self.rows[index]
        self.read += len(block)
        return block


def anonymous_megabytes() -> float:
    """Resident memory that no file backs. The pages of a map are the system's to drop, and do not count."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


@contextmanager
def watching_memory() -> Iterator[list[float]]:
    samples, done = [anonymous_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(anonymous_megabytes())

    threading.Thread(target=watch).start()
    try:
        yield samples
    finally:
        done.set()


def relative_gradient(model: ge.LinearSVC, rows: np.ndarray, labels: np.ndarray) -> float:
    """The worst class's gradient norm over that at zero weights, computed here in float64."""
    weights = np.column_stack([model.coef_, model.intercept_]).astype(np.float64)
    gradient, at_zero = weights.copy(), np.zeros_like(weights)
    x = np.ones((BATCH, weights.shape[1]))
    for start in range(0, len(rows), BATCH):
        signs = np.where(labels[start : start + BATCH] == model.classes_[-len(weights) :, None], 1.0, -1.0)
        block = x[: signs.shape[1]]
        block[:, :-1] = rows[start : start + BATCH]
        gradient -= 2 * model.C * (signs * np.maximum(1 - signs * (weights @ block.T), 0)) @ block
        at_zero -= 2 * model.C * signs @ block
    return float((np.linalg.norm(gradient, axis=1) / np.linalg.norm(at_zero, axis=1)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the vectors lie until the end of the run")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=40_960)
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--dtype", choices=["float16", "float32"], default="float16")
    parser.add_argument("--tol", type=float, default=ge.LinearSVC().tol)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    vectors = Vectors(options.width, options.classes)
    model = ge.LinearSVC(C=10, tol=options.tol, device=options.device)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows, labels = vectors.write(Path(folder, "training"), options.rows, options.dtype)
        held_out = vectors.write(Path(folder, "held-out"), options.rows // 20, options.dtype)
        counted, start, cpu_start = Counted(rows), time.perf_counter(), time.process_time()
        with watching_memory() as memory:
            model.fit(counted, labels)
        results = {
            "Vectors": f"{options.rows:,} × {options.width:,} {options.dtype}, {rows.nbytes / 1e9:.1f} GB",
            "Classes": options.classes,
            "tol": f"{options.tol:g}",
            "Time": f"{time.perf_counter() - start:.0f} s",
            "CPU time": f"{time.process_time() - cpu_start:.0f} s",
            "Passes": f"{counted.read / options.rows:.1f}",
            "Peak anonymous memory": f"{max(memory):.0f} MB ({memory[0]:.0f} before)",
            "Relative gradient norm": f"{relative_gradient(model, rows, labels):.1e}",
            "Held-out accuracy": f"{model.score(*held_out):.1%}",
        }
    for cells in (results, ["---"] * len(results), results.values()):
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
