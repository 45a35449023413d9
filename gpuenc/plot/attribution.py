"""Which parts of a picture drove a decision, by layer-wise relevance propagation (Bach et al., 2015).

The score is a sum over the values of the vector. Each value is a positive multiple of a pooled statistic,
whatever the normalisation, so its part of the score is handed on to the tiles that made that statistic.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuenc.arrays import send, share, to_numpy
from gpuenc.classifiers.kernel_svc import KERNELS, KernelSVC
from gpuenc.classifiers.labels import for_each_class
from gpuenc.classifiers.linear_svc import LinearSVC
from gpuenc.codebooks.pca import PCA
from gpuenc.descriptors import Descriptors, offsets_of
from gpuenc.encoders.base import Encoder
from gpuenc.io.text import listed
from gpuenc.jobs.apply import parts_of
from gpuenc.normalize import reciprocal
from gpuenc.parameters import check_count
from gpuenc.plot.described import describe, image_encoders, in_pixels, pixels_of
from gpuenc.plot.terms import MAX_POOLING, terms_of

MAX_TILES = 64
MAX_SIDE = 1024  # of a heat map


class Explanation(NamedTuple):
    """`heat.sum() + baseline` is `score`.

    Attributes:
        label: the class that is explained.
        score: the classifier's decision value for it.
        baseline: that of a vector of zeros; for a `LinearSVC` alone, its intercept.
        heat: (H, W) each pixel's part of the score: positive for the class, and negative against it.
        pixels: the picture at that size, as H×W or H×W×3 floats in [0, 1].
    """

    label: Any
    score: float
    baseline: float
    heat: np.ndarray
    pixels: np.ndarray


def explain(model: Any, image: Any, label: Any = None, *, tiles: int = 24) -> Explanation:
    """Share out a class's score among the pixels of one picture.

    Args:
        model: a fitted pipeline of an `ImageEncoder`, any `PCA` of its vectors, and a `LinearSVC`; or,
            without that PCA, a `KernelSVC`.
        image: a path, a PIL image, an array or a tensor.
        label: the class; by default the one with the highest score.
        tiles: descriptors are credited together, by a grid of this many tiles a side.
    """
    check_count("tiles", tiles, "the limit", MAX_TILES)
    (encoder, *reductions), classifier = parts_of(model)
    parts = image_encoders(encoder)
    _check_steps(reductions, classifier)
    pixels = pixels_of(image, MAX_SIDE)
    vector = share(encoder.transform([image]))[0].cpu()
    rows = to_numpy(torch.stack([vector, torch.zeros_like(vector)]))
    for step in reductions:
        rows = step.transform(rows)
    scores, baselines = for_each_class(classifier.decision_function(rows))
    names = classifier.classes_.tolist()
    if label is not None and label not in names:
        raise ValueError(f"the model has no class {label!r}; it has {listed(list(map(repr, names)))}")
    chosen = int(scores.argmax()) if label is None else names.index(label)

    relevance = _relevance(reductions, classifier, chosen, vector.double())
    sizes, heat = [part.dimension for part in parts], np.zeros(pixels.shape[:2])
    for part, values, amounts in zip(parts, vector.split(sizes), relevance.split(sizes), strict=True):
        sets, boxes = describe(part, image)
        if len(boxes):
            credits = _by_descriptor(part.encoder_, sets, values, amounts, tiles)
            heat += _painted(in_pixels(boxes, heat.shape), credits, heat.shape)
    return Explanation(names[chosen], float(scores[chosen]), float(baselines[chosen]), heat, pixels)


def _check_steps(reductions: list[Any], classifier: Any) -> None:
    if classifier is None:
        raise ValueError("the model has no classifier, so there is no decision to explain")
    linear = isinstance(classifier, LinearSVC) and all(isinstance(step, PCA) for step in reductions)
    if not linear and (reductions or not isinstance(classifier, KernelSVC)):
        steps = " and a ".join(type(step).__name__ for step in [*reductions, classifier])
        raise ValueError(
            f"the score of a {steps} cannot be shared out among the values of the vector; "
            "that takes gpuenc's LinearSVC, alone or after its PCA, or a KernelSVC alone"
        )


def _relevance(reductions: list[PCA], classifier: Any, chosen: int, vector: Tensor) -> Tensor:
    """(dimension,) what each value of the vector adds to a class's score."""
    shared = len(classifier.intercept_) == 1  # by two classes, and positive for the second
    problem, sign = (0, 2 * chosen - 1) if shared else (chosen, 1)
    if isinstance(classifier, KernelSVC):
        kernel, weights = KERNELS[classifier.kernel].term, share(classifier.dual_coef_[problem])
        total, zero = torch.zeros_like(vector), torch.zeros_like(vector)
        for place in weights.nonzero()[:, 0].tolist():
            support = share(classifier.support_vectors_[place]).double()
            total += weights[place] * (kernel(support, vector) - kernel(support, zero))
        return sign * total
    weights = classifier.coef_[problem].astype(float)
    for step in reversed(reductions):
        if step.whiten:
            weights = weights * to_numpy(reciprocal(share(step.deviations())))
        weights = weights.astype(step.components_.dtype) @ step.components_
    return sign * share(weights) * vector


def _by_descriptor(
    encoder: Encoder, sets: Descriptors, vector: Tensor, relevance: Tensor, tiles: int
) -> np.ndarray:
    """(N,) each descriptor's part of the score. Those of one tile and pyramid cell get equal parts."""
    assert sets.positions is not None
    regions, (x, y) = encoder.regions, (sets.positions * tiles).long().clamp(max=tiles - 1).T
    keys = (regions.cell_of_rows(sets).long() * tiles + y) * tiles + x
    keys, owners, counts = keys.unique(return_inverse=True, return_counts=True)
    terms = terms_of(encoder, sets.take_rows(owners.argsort(stable=True), offsets_of(counts.cpu())))
    # Merging one image for each cell, with a mark in that cell alone, shows which cells a region has.
    marks = regions.merge(torch.eye(regions.cells).view(-1, 1))[..., 0].T.bool()
    inside = send(marks, sets.device)[:, keys // tiles**2]
    values, amounts = (send(part, sets.device).view(regions.count, -1) for part in (vector, relevance))

    credits = amounts.new_zeros(len(keys))
    for members, value, amount in zip(inside, values, amounts, strict=True):
        if members.any():
            credits[members] += _shared_out(amount, terms[members], value, isinstance(encoder, MAX_POOLING))
    return to_numpy((credits / counts)[owners])


def _shared_out(amounts: Tensor, terms: Tensor, values: Tensor, by_maximum: bool) -> Tensor:
    """(groups,) sums of `amounts`, each of which goes to the groups whose `terms` made its value.

    A maximum goes to the groups that reach it. A sum goes, in proportion, to the terms that have its sign:
    the plain ratio of a term to the sum would explode where terms cancel, which the signed root favours.
    """
    claims = (
        (terms == terms.amax(dim=0)).to(terms.dtype)
        if by_maximum
        else terms.mul_(values.sign()).clamp_(min=0)
    )
    totals = claims.sum(dim=0)
    unclaimed = totals == 0  # rounding may have turned the sign of a sum that is nearly zero
    claimed = (claims.div_(totals.masked_fill(unclaimed, 1)) * amounts.to(claims.dtype)).sum(dim=1)
    return claimed.double() + amounts[unclaimed].sum() / len(terms)


def _painted(boxes: np.ndarray, credits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Spread each credit evenly over its box, by marking the corners and summing along both axes."""
    left, top, right, bottom = boxes.T
    density, corners = credits / ((right - left) * (bottom - top)), np.zeros((shape[0] + 1, shape[1] + 1))
    for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(corners, (rows, columns), sign * density)
    return corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
