"""What each group of an image's descriptors puts into the pool of a region, before any normalisation."""

from copy import copy

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import send
from gpuenc.descriptors import Descriptors
from gpuenc.encoders.bag_of_words import BagOfWords
from gpuenc.encoders.base import Encoder
from gpuenc.encoders.fisher import FisherVector
from gpuenc.encoders.llc import LLC
from gpuenc.encoders.regions import Regions
from gpuenc.encoders.sparse import SparseCoding
from gpuenc.encoders.vlad import VLAD
from gpuenc.encoders.words import soft_sums
from gpuenc.normalize import unit_rows

MAX_POOLING = (LLC, SparseCoding)  # all others sum


def terms_of(encoder: Encoder, groups: Descriptors) -> Tensor:
    """(groups, region_dimension) sums over each group's rows, or maxima for `MAX_POOLING`.

    The groups are the sets of `groups`. Together they are one image, and none is empty.
    """
    plain, lengths = copy(encoder).set_params(pyramid=None), send(groups.lengths, groups.device)
    match plain:
        case FisherVector():
            return plain.set_params(improved=False).encode(groups) * lengths[:, None]
        case BagOfWords():
            return plain.set_params(levels=0).encode(groups) * lengths[:, None]
        case VLAD():
            return _residuals(plain, groups).flatten(1)
        case LLC():
            alone = Descriptors(groups.values, torch.arange(len(groups.values) + 1))
            codes = plain.transform(alone)
            return torch.segment_reduce(codes / codes.sum(dim=1, keepdim=True), "max", lengths=lengths)
        case SparseCoding():  # a regularizer links the rows of the whole image
            image = Descriptors(groups.values, groups.offsets[[0, -1]])
            codes = plain.codes(image).dense(plain.region_dimension)
            return torch.segment_reduce(codes.abs(), "max", lengths=lengths)
    raise ValueError(f"the vector of a {type(encoder).__name__} cannot be traced to patches")


def _residuals(encoder: VLAD, groups: Descriptors) -> Tensor:
    centers, whole = (
        send(encoder.kmeans_.cluster_centers_, groups.device, groups.values.dtype),
        Regions.of(None),
    )
    if encoder.assignment == "soft":
        return soft_sums(groups, centers, whole, encoder.soft_sigma(encoder.sigma))[1]
    cosine = encoder.assignment == "cosine"
    centers = unit_rows(centers) if cosine else centers
    return kernels.sum_clusters(groups.values, whole.segments(groups), centers, cosine)[0]
