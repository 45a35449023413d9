"""The pictures of a run, and the descriptors and model that gpuenc makes from them for all contenders."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from benchmarks.references import Mixture

STEP, BIN_SIZES, MAX_SIDE = 4, (4, 6, 8), 300
CROP_SIZES = np.array([(256, 256), (293, 220), (300, 225), (267, 250)])  # mixed, as in real collections
DISTINCT_CROPS = 256  # further files repeat these, which takes as long to encode and less to make
PYRAMID = [(1, 1), (2, 2), (3, 1)]


@dataclass(frozen=True)
class Load:
    """The sizes of the work. The defaults are the standard load on a CPU."""

    images: int = 12  # in a call of SIFT
    sets: int = 12  # in a call of the Fisher vector
    paths: int = 48  # in a call of the pipeline
    files: int = 2048  # generated where no data is given
    training_images: int = 64
    rows: int = 128_000
    pca: int = 80
    components: int = 256
    clusters: int = 1024
    em_steps: int = 10
    lloyd_steps: int = 15


GPU_LOAD = Load(images=256, sets=128, paths=2048, em_steps=50, lloyd_steps=50)


@dataclass
class Source:
    """Makes each input when a case first asks for it. `folder` is scratch space that outlives the cases."""

    data: Path | None
    folder: Path
    device: str
    load: Load

    @cached_property
    def collection(self) -> Path:
        """The user's data, or a folder of JPEG crops of the photographs that scikit-learn ships."""
        if self.data is not None:
            return self.data.absolute()
        (folder := self.folder / "crops").mkdir()
        distinct = cycle(islice(_jpeg_crops(), DISTINCT_CROPS))
        for number, content in enumerate(islice(distinct, self.load.files)):
            (folder / f"{number:05}.jpg").write_bytes(content)
        return folder

    @cached_property
    def all_paths(self) -> list[str]:
        """Every picture, shuffled, so that the first few stand for all."""
        from gpuenc.io.datasets import read_dataset

        return np.random.default_rng(0).permutation(read_dataset(self.collection).items).tolist()

    def paths(self, count: int) -> list[str]:
        return list(islice(cycle(self.all_paths), count))

    def images(self, count: int) -> list[np.ndarray]:
        """Grey float32 pictures in [0, 1], scaled down as the pipeline does."""
        from gpuenc.io.images import as_picture

        pictures = [as_picture(path, max_side=MAX_SIDE, grey=True) for path in self.paths(count)]
        return [p if p.dtype == np.float32 else p / np.float32(np.iinfo(p.dtype).max) for p in pictures]

    def descriptors(self, n_images: int) -> np.ndarray:
        """The RootSIFT rows of the first pictures, one picture after another."""
        return dense_sift(self.device).transform(self.images(n_images)).values.numpy(force=True)

    @cached_property
    def rows(self) -> np.ndarray:
        """A random sample of RootSIFT rows."""
        rows = self.descriptors(self.load.training_images)
        return np.random.default_rng(0).choice(rows, self.load.rows, replace=len(rows) < self.load.rows)

    @cached_property
    def encoder(self) -> Any:
        """A fitted `ImageEncoder`."""
        import gpuenc as ge

        return ge.ImageEncoder(
            features=dense_sift(self.device),
            max_side=MAX_SIDE,
            pca=self.load.pca,
            encoder=ge.FisherVector(n_components=self.load.components, pyramid=PYRAMID),
            n_samples=self.load.rows,
            random_state=0,
            device=self.device,
        ).fit(self.paths(self.load.training_images))

    @property
    def mixture(self) -> Mixture:
        return mixture_of(self.encoder.encoder_.mixture_)

    def project(self, rows: np.ndarray) -> np.ndarray:
        return self.encoder.pca_.transform(rows)


def dense_sift(device: str) -> Any:
    import gpuenc as ge

    return ge.DenseSIFT(step=STEP, bin_sizes=BIN_SIZES, device=device)


def mixture_of(model: Any) -> Mixture:
    return Mixture(*(part.astype(np.float32) for part in (model.weights_, model.means_, model.covariances_)))


def _jpeg_crops() -> Iterator[bytes]:
    from sklearn.datasets import load_sample_images

    generator = np.random.default_rng(0)
    photographs = [Image.fromarray(pixels).convert("L") for pixels in load_sample_images().images]
    for photograph in cycle(photographs):
        size = generator.choice(CROP_SIZES)
        corner = generator.integers(photograph.size - size + 1)
        # Dull areas would give many zeroed descriptors, which are cheap to encode.
        crop = ImageOps.equalize(photograph.crop(np.r_[corner, corner + size].tolist()))
        turn, file = Image.Transpose(int(generator.integers(len(Image.Transpose)))), BytesIO()
        crop.transpose(turn).save(file, "JPEG", quality=90)
        yield file.getvalue()
