"""The whole job, from picture files to Fisher vectors: in a warm process, and as a command."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks import references, vlfeat
from benchmarks.case import OURS, Case, Job, on_all_cores
from benchmarks.cases.fisher import in_vlfeat_layout, scikit_image_encoder
from benchmarks.references import Mixture
from benchmarks.source import BIN_SIZES, MAX_SIDE, STEP, Source


class Input(NamedTuple):
    paths: list[str]
    collection: Path
    model: Path
    pca_mean: np.ndarray
    pca_axes: np.ndarray
    mixture: Mixture


def input_for(source: Source) -> Input:
    import gpuenc as ge

    if not (model := source.folder / "model.safetensors").exists():
        ge.save(source.encoder, model)
    mean, axes = (
        part.astype(np.float32) for part in (source.encoder.pca_.mean_, source.encoder.pca_.components_)
    )
    return Input(source.paths(source.load.paths), source.collection, model, mean, axes, source.mixture)


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    data, descriptors = input_for(source), references.phow(source.images(1)[0], STEP, BIN_SIZES)
    return data, references.fisher_vector((descriptors - data.pca_mean) @ data.pca_axes.T, source.mixture)


def ours(data: Input, device: str) -> Job:
    import gpuenc as ge

    encode = ge.load(data.model, device=device).transform
    return Job(lambda: encode(data.paths), lambda: _whole_image(encode(data.paths[:1])[0], data.mixture))


def our_command(data: Input, device: str) -> Job:
    output = data.model.with_name("vectors.npy")

    def encode(pictures: Path | str) -> np.ndarray:
        command = [sys.executable, "-m", "gpuenc", "encode", data.model, pictures, "-o", output]
        finished = subprocess.run([*map(str, command), "--device", device], capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(finished.stderr)
        return np.load(output, mmap_mode="r")

    return Job(lambda: encode(data.collection), lambda: _whole_image(encode(data.paths[0])[0], data.mixture))


def glued_peers(data: Input, device: str) -> Job:
    fisher_vector, shift = scikit_image_encoder(data.mixture), data.pca_axes @ data.pca_mean

    def encode_file(path: str) -> np.ndarray:
        with Image.open(path) as image:
            image.draft("L", (2 * MAX_SIDE, 2 * MAX_SIDE))
            grey = image.convert("L")
        grey.thumbnail((MAX_SIDE, MAX_SIDE))
        _, descriptors = vlfeat.phow(np.asarray(grey) / np.float32(255), STEP, BIN_SIZES)
        return fisher_vector(descriptors @ data.pca_axes.T - shift)

    encode = on_all_cores(encode_file, len(data.paths))
    # The sample takes in every thread, since it is the only warm-up beside the command.
    return Job(lambda: encode(data.paths), lambda: in_vlfeat_layout(encode(data.paths)[0], data.mixture))


def _whole_image(vector: np.ndarray, mixture: Mixture) -> np.ndarray:
    """The pyramid's first region, at unit length."""
    region = vector[: 2 * mixture.means.size].astype(np.float64)
    return region / np.linalg.norm(region)


PEERS = "VLFeat + scikit-image"
PIPELINE = Case(
    "pipeline",
    "image",
    "files to Fisher vectors in a warm process. gpuenc pools 8 regions and a peer only the whole image, "
    "whose error is shown.",
    prepare,
    cpu={OURS: ours, PEERS: glued_peers},
    cuda={OURS: ours},
)
COMMAND = Case(
    "command",
    "image",
    "one `gpuenc encode` of all the pictures, start-up and writing included. "
    "A peer is timed warm on a subset, and writes nothing.",
    prepare,
    cpu={OURS: our_command, PEERS: glued_peers},
    cuda={OURS: our_command},
    once=True,
)
