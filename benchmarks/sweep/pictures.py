"""Reading and describing one picture, from a thumbnail to 12 megapixels."""

from collections.abc import Iterator
from functools import partial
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


def extractor(name: str, images: list[np.ndarray], device: str) -> Job:
    import gpuenc as ge

    return one_call(partial(getattr(ge, name)(device=device).transform, [resident(images[0], device)]))


def scikit_image_hog(images: list[np.ndarray], device: str) -> Job:
    from skimage.feature import hog

    return one_call(partial(hog, images[0], cells_per_block=(2, 2)))


def network(alone: bool, images: list[np.ndarray], device: str) -> Job:
    """ResNet-18 up to its last map. Random weights take as long as learned ones, and need no download."""
    import torch
    from torchvision.models import resnet18

    import gpuenc as ge

    module = torch.nn.Sequential(*list(resnet18().children())[:-2]).eval().requires_grad_(False).to(device)
    if alone:
        pixels = torch.as_tensor(images[0], device=device).expand(1, 3, -1, -1)
        return one_call(partial(module, pixels.contiguous(memory_format=torch.channels_last)))
    return one_call(partial(ge.DeepFeatures(module, device=device).fit().transform, images))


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


def _pixels(size: tuple[int, int], corpus: Corpus) -> list[np.ndarray]:
    return [corpus.pixels(*size)]


def _jpeg(size: tuple[int, int], corpus: Corpus) -> str:
    return corpus.jpeg(*size)


def _model(size: tuple[int, int], corpus: Corpus) -> pipeline.Input:
    return pipeline.input_for(corpus.source)._replace(paths=[corpus.jpeg(*size)])


def probes() -> Iterator[Probe]:
    def named(name: str, size: tuple[int, int]) -> str:
        return "{}: {:,} × {:,} pixels".format(name, *size)

    for name, contenders in {
        "DenseSIFT": {
            OURS: partial(three_scales, sift.ours),
            "VLFeat": partial(three_scales, sift.vlfeat_phow),
        },
        "dense_sift": {OURS: one_scale, "VLFeat": vlfeat_one_scale},
        "DenseHOG": {OURS: partial(extractor, "DenseHOG"), "scikit-image": scikit_image_hog},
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
    for size in (THUMBNAIL, ORDINARY):
        for name in ("KorniaSIFT", "FusedFeatures"):
            yield Probe(named(name, size), partial(_pixels, size), {OURS: partial(extractor, name)})
        contenders = {OURS: partial(network, False), "its network alone": partial(network, True)}
        yield Probe(named("DeepFeatures", size), partial(_pixels, size), contenders)
