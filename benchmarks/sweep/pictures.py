"""Reading and describing one picture, from a thumbnail to 12 megapixels; models on disk; and start-up."""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import vlfeat
from benchmarks.case import OURS, Contender, Job, resident
from benchmarks.cases import pipeline, sift
from benchmarks.source import MAX_SIDE
from benchmarks.sweep.corpus import Corpus
from benchmarks.sweep.probe import Probe, one_call

THUMBNAIL, ORDINARY, LARGE, HUGE = (64, 64), (225, 300), (948, 1266), (3000, 4000)


def three_scales(contender: Contender, images: list[np.ndarray], device: str) -> Job:
    return one_call(contender(images, device).run)  # a sample of 12 megapixels would take 2 GB


def one_scale(images: list[np.ndarray], device: str) -> Job:
    from gpuenc.functional import dense_sift

    return one_call(partial(dense_sift, [resident(images[0], device)]))


def vlfeat_one_scale(images: list[np.ndarray], device: str) -> Job:
    return one_call(partial(vlfeat.dense_sift, images[0], 4, 4))


def hog(images: list[np.ndarray], device: str) -> Job:
    import gpuenc as ge

    return one_call(partial(ge.DenseHOG(device=device).transform, [resident(images[0], device)]))


def scikit_image_hog(images: list[np.ndarray], device: str) -> Job:
    from skimage.feature import hog

    return one_call(partial(hog, images[0], cells_per_block=(2, 2)))


def read(settings: dict[str, Any], path: str, device: str) -> Job:
    import gpuenc as ge

    return one_call(partial(ge.read_image, path, **settings))


def pillow(settings: dict[str, Any], path: str, device: str) -> Job:
    def decode() -> np.ndarray:
        with Image.open(path) as image:
            if side := settings.get("max_side"):
                image.thumbnail((side, side))
            return np.asarray(image.convert("L") if settings.get("grey") else image)

    return one_call(decode)


def stored(action: str, data: pipeline.Input, device: str) -> Job:
    import gpuenc as ge

    load = partial(ge.load, data.model, device=device)
    return one_call(load if action == "load" else partial(ge.save, load(), data.model.with_name("copy")))


def pickled(action: str, data: pipeline.Input, device: str) -> Job:
    """The same model by `pickle`, which checks nothing and does not wait for the disk."""
    import gpuenc as ge

    model, path = ge.load(data.model, device=device), data.model.with_name("pickled")
    path.write_bytes(pickle.dumps(model))
    if action == "load":
        return one_call(lambda: pickle.loads(path.read_bytes()))
    return one_call(lambda: path.write_bytes(pickle.dumps(model)))


def python(arguments: list[str], data: pipeline.Input, device: str) -> Job:
    names = {"MODEL": data.model, "PICTURE": data.paths[0], "OUT": data.model.with_name("one.npy")}
    command = [sys.executable, *(str(names.get(argument, argument)) for argument in arguments)]
    return one_call(partial(subprocess.run, command, check=True, capture_output=True))


def _pixels(size: tuple[int, int], corpus: Corpus) -> list[np.ndarray]:
    return [corpus.pixels(*size)]


def _jpeg(size: tuple[int, int], corpus: Corpus) -> str:
    return corpus.jpeg(*size)


def _model(size: tuple[int, int], corpus: Corpus) -> pipeline.Input:
    return pipeline.input_for(corpus.source)._replace(paths=[corpus.jpeg(*size)], collection=Path())


def probes() -> Iterator[Probe]:
    def named(name: str, size: tuple[int, int]) -> str:
        return "{}: {:,} × {:,} pixels".format(name, *size)

    for name, contenders in {
        "DenseSIFT": {
            OURS: partial(three_scales, sift.ours),
            "VLFeat": partial(three_scales, sift.vlfeat_phow),
        },
        "dense_sift": {OURS: one_scale, "VLFeat": vlfeat_one_scale},
        "DenseHOG": {OURS: hog, "scikit-image": scikit_image_hog},
    }.items():
        for size in (THUMBNAIL, ORDINARY, LARGE):
            yield Probe(named(name, size), partial(_pixels, size), contenders)
        yield Probe(named(name, HUGE), partial(_pixels, HUGE), contenders, named(name, LARGE))
    for name, settings in {
        "read_image": {},
        "read_image, scaled": {"max_side": MAX_SIDE, "grey": True},
    }.items():
        for size in (ORDINARY, HUGE):
            contenders = {OURS: partial(read, settings), "Pillow": partial(pillow, settings)}
            yield Probe(named(name, size), partial(_jpeg, size), contenders)
    for size in (THUMBNAIL, ORDINARY, HUGE):
        contenders = {OURS: pipeline.ours, pipeline.PEERS: pipeline.glued_peers}
        yield Probe(named("ImageEncoder, one JPEG", size), partial(_model, size), contenders)
    for action in ("save", "load"):
        contenders = {OURS: partial(stored, action), "pickle": partial(pickled, action)}
        yield Probe(f"{action}: the encoder of `fisher`", partial(_model, ORDINARY), contenders)
    for name, arguments, imports in (
        ("gpuenc --help", ["--help"], "typer"),
        (
            "gpuenc encode: one JPEG",
            ["encode", "MODEL", "PICTURE", "-o", "OUT"],
            "torch, sklearn.base, numba",
        ),
    ):
        contenders = {
            OURS: partial(python, ["-m", "gpuenc", *arguments]),
            "its imports alone": partial(python, ["-c", f"import {imports}"]),
        }
        yield Probe(name, partial(_model, ORDINARY), contenders)
