"""Descriptors of any width, codebooks of any size and pictures of any size, all from real photographs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from benchmarks.references import Mixture
from benchmarks.source import Source, mixture_of

SIFT_WIDTH = 128
ROWS_FOR_EACH_WORD = 30  # to fit a codebook on


@dataclass
class Corpus:
    source: Source

    @cached_property
    def sift(self) -> np.ndarray:
        """RootSIFT rows in the order of their pictures, without the zeros of flat areas, which are cheap."""
        rows = self.source.descriptors(self.source.load.training_images)
        return rows[rows.any(axis=1)]

    @cached_property
    def axes(self) -> np.ndarray:
        return np.linalg.eigh(np.cov(self.sift[::16].T)).eigenvectors[:, ::-1].astype(np.float32)

    def rows(self, count: int, width: int, seed: int | None = None) -> np.ndarray:
        """SIFT reduced by PCA, or joined with its neighbours. With a seed they are a random sample."""
        total = len(self.sift)
        places = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(total)
        places = np.resize(places, count)
        if width < SIFT_WIDTH:
            return (self.sift @ self.axes[:, :width])[places % total]
        joined = (places[:, None] + 4 * np.arange(-(-width // SIFT_WIDTH))) % total
        return np.ascontiguousarray(self.sift[joined].reshape(count, -1)[:, :width])

    def sets(self, count: int, length: int, width: int) -> np.ndarray:
        return self.rows(count * length, width).reshape(count, length, width)

    def centers(self, count: int, width: int) -> np.ndarray:
        """Random rows, each moved a little so that no descriptor lies on its centre."""
        return 0.9 * self.rows(count, width, seed=1) + 0.1 * self.rows(count, width, seed=2)

    def mixture(self, count: int, width: int) -> Mixture:
        import gpuenc as ge

        model = ge.GaussianMixture(count, max_iter=2, tol=0, means_init=self.centers(count, width))
        return mixture_of(model.fit(self.rows(max(ROWS_FOR_EACH_WORD * count, 5000), width, seed=3)))

    def labelled(self, count: int, width: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Unit rows whose class is the nearest of some centres, but for a tenth with a random one."""
        rows, rng = self.rows(count, width, seed=4), np.random.default_rng(0)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        centers = rows[:classes] - rows.mean(axis=0)
        labels = ((rows - rows.mean(axis=0)) @ centers.T).argmax(axis=1)
        return rows, np.where(rng.random(count) < 0.1, rng.integers(classes, size=count), labels)

    def pixels(self, height: int, width: int) -> np.ndarray:
        """A grey float32 picture, tiled from a small one."""
        tile = self.source.images(1)[0]
        return np.pad(tile, [(0, height), (0, width)], "symmetric")[:height, :width].copy()

    def jpeg(self, height: int, width: int) -> str:
        grey = np.rint(255 * self.pixels(height, width)).astype(np.uint8)
        path = self.source.folder / f"{height}x{width}.jpg"
        Image.fromarray(np.dstack([grey, grey, grey // 2 + 60])).save(path, quality=90)
        return str(path)
