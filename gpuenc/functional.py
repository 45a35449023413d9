"""Stateless, differentiable functions. They compute on the device that holds their first argument.

`sets` is a `Descriptors`, a list of (N_i, D) matrices, or a (B, N, D) array. Tensors, lists of tensors
and `Descriptors` give tensors; anything else gives NumPy arrays. Float64 descriptors are computed in
float64, and all others in float32. All but `dense_sift` work under `torch.compile(fullgraph=True)`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.arrays import as_rows, device_of, like
from gpuenc.codebooks import lasso
from gpuenc.codebooks.mixture import Mixture
from gpuenc.descriptors import Descriptors, as_descriptors
from gpuenc.encoders import bag_of_words as _bag
from gpuenc.encoders import fisher, kdn
from gpuenc.encoders import llc as _llc
from gpuenc.encoders import vlad as _vlad
from gpuenc.encoders.regions import Pyramid, Regions
from gpuenc.encoders.words import as_words, check_assignment
from gpuenc.features import sift
from gpuenc.features.pictures import as_items, pack, prepare, warn_too_small
from gpuenc.kernels.layout import SiftFrames, SiftScale
from gpuenc.parameters import check_count, check_number


def dense_sift(images: Any, step: int = 4, bin_size: int = 4) -> Descriptors:
    """VLFeat's flat-window `vl_dsift` for a list of grey images in [0, 1]: one scale, no blur, no root.

    The first descriptor is centred on x = y = 1.5 `bin_size`, and x runs fastest. Value t + 8 ix + 32 iy
    is orientation t of cell (iy, ix). The position of pixel (x, y) is ((x + ½) / W, (y + ½) / H).
    """
    sift.check_grid(step, bin_size)
    items = as_items(images)
    pictures = [(index, prepare(item, index, grey=True)) for index, item in enumerate(items)]
    pixels, sizes = pack(pictures, device_of(items) or torch.device("cpu"), grey=True)
    sets = sift.describe_frames(pixels, SiftFrames(sizes, (SiftScale(int(step), int(bin_size)),)), 0, False)
    warn_too_small(items, sets.empty_items())
    return sets


def fisher_vector(
    sets: Any,
    weights: Any,
    means: Any,
    variances: Any,
    improved: bool = True,
    *,
    power: float = 0.5,
    pyramid: Pyramid = None,
    weight_block: bool = False,
    layout: str = "vlfeat",
) -> Any:
    """(B, 2 K D) Fisher vectors in VLFeat's layout, for (K,) weights and (K, D) means and variances.

    The other parameters are those of `FisherVector`.
    """
    return _fisher(sets, (weights, means, variances), pyramid, improved, power, weight_block, layout)


def kdn_fisher_vector(
    sets: Any,
    weights: Any,
    means: Any,
    variances: Any,
    directions: Any,
    candidates: int = 20,
    keep: int = 15,
    *,
    keep_best: bool = False,
    improved: bool = True,
    power: float = 0.5,
    pyramid: Pyramid = None,
    weight_block: bool = False,
    layout: str = "vlfeat",
) -> Any:
    """(B, 2 K D) KDN Fisher vectors, for a mixture and its components' (K, D) principal directions.

    The signs and lengths of the directions do not matter. The other parameters are those of
    `KDNFisherVector`. Gradients hold each descriptor's kept components fixed.
    """

    def choose(x: Tensor, mixture: Mixture) -> Tensor:
        kdn.check_neighborhood(candidates, keep, keep_best, len(mixture.means))
        axes = kdn.checked_directions(directions, mixture, x)
        return kdn.densest_neighborhoods(x, mixture, axes, candidates, keep, keep_best)

    return _fisher(sets, (weights, means, variances), pyramid, improved, power, weight_block, layout, choose)


def sparse_fisher_vector(
    sets: Any,
    weights: Any,
    means: Any,
    variances: Any,
    neighbors: int = 5,
    *,
    improved: bool = True,
    power: float = 0.5,
    pyramid: Pyramid = None,
    weight_block: bool = False,
    layout: str = "vlfeat",
) -> Any:
    """(B, 2 K D) Fisher vectors that share each descriptor among its `neighbors` likeliest components.

    The other parameters are those of `SparseFisherVector`. Gradients hold those components fixed.
    """

    def choose(x: Tensor, mixture: Mixture) -> Tensor:
        check_count("neighbors", neighbors, "len(weights)", len(mixture.weights))
        return kernels.likeliest(x, *mixture, int(neighbors))

    return _fisher(sets, (weights, means, variances), pyramid, improved, power, weight_block, layout, choose)


def local_gaussians(
    sets: Any,
    weights: Any,
    means: Any,
    variances: Any,
    neighbors: int = 5,
    *,
    improved: bool = True,
    power: float = 0.5,
    pyramid: Pyramid = None,
    weight_block: bool = False,
    layout: str = "vlfeat",
) -> Any:
    """(B, 2 K D) Fisher vectors that share each descriptor among its `neighbors` nearest means.

    The other parameters are those of `LocalGaussians`. Gradients hold those components fixed.
    """

    def choose(x: Tensor, mixture: Mixture) -> Tensor:
        check_count("neighbors", neighbors, "len(weights)", len(mixture.weights))
        return kernels.nearest(x, mixture.means, int(neighbors))

    return _fisher(sets, (weights, means, variances), pyramid, improved, power, weight_block, layout, choose)


def bag_of_words(
    sets: Any,
    centers: Any,
    *,
    levels: int = 0,
    pyramid: Pyramid = None,
    assignment: str = "hard",
    sigma: float | None = None,
) -> Any:
    """(B, K) histograms over (K, D) centres, each of which sums to 1.

    The other parameters are those of `BagOfWords`. Soft assignment needs `sigma`, and only it has gradients.
    """
    check_assignment(assignment, _bag.ASSIGNMENTS, sigma, learned=False)
    batch, regions = _placed(sets, _bag.pyramid_of(levels, pyramid))
    centers = as_words("centers", centers, batch.values)
    return like(_bag.bag_of_words(batch, centers, regions, levels, sigma), sets)


def vlad(
    sets: Any,
    centers: Any,
    *,
    pyramid: Pyramid = None,
    assignment: str = "hard",
    sigma: float | None = None,
    by_mass: bool = False,
    power: float = 1.0,
    per_block: bool = True,
) -> Any:
    """(B, K D) sums of residuals to (K, D) centres, scaled to unit length by block and then as a whole.

    The other parameters are those of `VLAD`. Soft assignment needs `sigma`.
    """
    check_assignment(assignment, _vlad.ASSIGNMENTS, sigma, learned=False)
    _vlad.check_normalization(by_mass, power, per_block)
    batch, regions = _placed(sets, pyramid)
    centers = as_words("centers", centers, batch.values)
    return like(_vlad.vlad(batch, centers, regions, assignment, sigma, by_mass, power, per_block), sets)


def llc(
    sets: Any, atoms: Any, neighbors: int = 5, *, nonnegative: bool = False, pyramid: Pyramid = None
) -> Any:
    """(B, K) locality-constrained codes over (K, D) atoms, max-pooled and scaled to unit length.

    The other parameters are those of `LLC`.
    """
    batch, regions = _placed(sets, pyramid)
    atoms = as_words("atoms", atoms, batch.values)
    _llc.check_coding(neighbors, nonnegative, len(atoms), "len(atoms)")
    return like(_llc.llc(batch, atoms, regions, int(neighbors), nonnegative), sets)


def sparse_codes(x: Any, atoms: Any, alpha: float) -> Any:
    """(N, K) dense codes c that minimise ½ |x − c B|² + alpha |c|₁, for (N, D) rows and (K, D) atoms B.

    Gradients hold each code's atoms and signs fixed.
    """
    check_number("alpha", alpha)
    rows = as_rows(x)
    return like(lasso.sparse_codes(rows, as_words("atoms", atoms, rows), float(alpha)), x)


def intersection_kernel(a: Any, b: Any) -> Any:
    """(len(a), len(b)) values of Σ min(a, b), for two matrices with one histogram in each row."""
    left = as_rows(a)
    right = as_rows(b, left.device)
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"a and b must have one width, not shapes {tuple(left.shape)} and {tuple(right.shape)}"
        )
    return like(kernels.additive_gram(left, right.to(left.dtype), False), a)


def _fisher(
    sets: Any,
    arrays: tuple[Any, Any, Any],
    pyramid: Pyramid,
    improved: bool,
    power: float,
    weight_block: bool,
    layout: str,
    choose: Callable[[Tensor, Mixture], Tensor] | None = None,
) -> Any:
    """`choose` gives the components that may take each row."""
    fisher.check_normalization(improved, power, weight_block, layout)
    batch, regions = _placed(sets, pyramid)
    mixture = Mixture.checked(*arrays, batch.values)
    support = None if choose is None else choose(batch.values, mixture)
    vectors = fisher.fisher_vector(batch, mixture, regions, improved, power, weight_block, support, layout)
    return like(vectors, sets)


def _placed(sets: Any, pyramid: Pyramid) -> tuple[Descriptors, Regions]:
    batch, regions = as_descriptors(sets), Regions.of(pyramid)
    return regions.check(batch), regions
