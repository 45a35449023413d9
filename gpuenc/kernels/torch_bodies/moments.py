import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from gpuenc.arrays import send
from gpuenc.chunks import add_rows, chunks
from gpuenc.kernels.layout import MIN_POSTERIOR, Moments, Segments, work_list

MAX_TILE = 2048


def mixture_moments(
    x: Tensor,
    segments: Segments,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    support: Tensor | None = None,
) -> Moments:
    """The posterior-weighted moments of each segment under a diagonal Gaussian mixture.

    They are all that an EM step or a Fisher vector needs. Posteriors under MIN_POSTERIOR count as
    zero, and the others are not renormalised. An (N, k) `support` of distinct components confines each
    row's posteriors to those.
    """
    count, (K, D) = len(segments.offsets) - 1, means.shape
    moments = Moments(x.new_zeros(count, K), x.new_zeros(count, 2, K, D), x.new_zeros(count).double())
    origin, means, precisions = _centre(means, variances)
    coefficients, constants = _expand(weights, means, precisions)

    owners, rows, present = _tiles(segments, len(x))
    for tiles in chunks(len(owners), rows.shape[1] * max(K, 2 * D) + 2 * K * D, x.device):
        powers = _powers(x[rows[tiles]] - origin)
        log_joint = linear(powers, coefficients, constants)
        if support is not None:
            outside = torch.ones_like(log_joint, dtype=torch.bool).scatter_(2, support[rows[tiles]], False)
            # The clamp keeps a support of weightless components from giving NaN.
            log_joint = log_joint.clamp(min=-1e300).masked_fill(outside, -torch.inf)
        q = log_joint.softmax(dim=2)
        log_density = (log_joint.detach().amax(dim=2) - q.detach().amax(dim=2).log()) * present[tiles]
        q = torch.where((q >= MIN_POSTERIOR) & present[tiles, :, None], q, 0)

        mass = q.sum(dim=1)[..., None]
        sum_x, sum_xx = (q.mT @ powers).split(D, dim=2)
        first = sum_x.addcmul(mass, means, value=-1)
        second = sum_xx.addcmul(means, sum_x + first, value=-1)
        deviations = torch.stack([first * precisions.sqrt(), (-mass).addcmul(second, precisions)], dim=1)
        for total, part in zip(moments, (mass[..., 0], deviations, log_density.sum(dim=1)), strict=True):
            add_rows(total, owners[tiles], part.to(total.dtype))
    return moments


def mixture_densities(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """(N, K) logarithms of each component's weight times its density, in float64."""
    origin, means, precisions = _centre(means, variances)
    return linear(_powers(x - origin), *_expand(weights, means, precisions))


def _centre(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An origin, the means measured from it, and the precisions, in float64."""
    origin = means.detach().double().mean(dim=0)
    return origin, means - origin, variances.double().reciprocal()


def _expand(weights: Tensor, means: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
    """The log-densities as an affine function of a row's `_powers`."""
    slopes = means * precisions
    log_scales = precisions.log().addcmul_(means, slopes, value=-1).sum(dim=1) - means.shape[1] * math.log(
        math.tau
    )
    weightless = weights == 0  # the logarithm's own derivative there would make NaN
    log_weights = weights.double().masked_fill(weightless, 1).log().masked_fill(weightless, -torch.inf)
    return torch.cat([slopes, -0.5 * precisions], dim=1), log_weights + 0.5 * log_scales


def _powers(x: Tensor) -> Tensor:
    return torch.cat([x, x.square()], dim=-1)


def _tiles(segments: Segments, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut the segments into equal tiles, so that one batched product serves them all.

    Returns each tile's segment, its (tiles, size) rows, and which of those are not padding.
    """
    device, lengths = segments.offsets.device, segments.lengths.numpy(force=True)
    typical = max(1, math.ceil(total / max(1, int((lengths > 0).sum()))))
    size = math.ceil(typical / math.ceil(typical / MAX_TILE))
    owners, ranks = (send(column, device) for column in work_list(-(-lengths // size)))
    places = (segments.offsets[owners] + ranks * size)[:, None] + torch.arange(size, device=device)
    ends = segments.offsets[owners + 1, None]
    rows = places.minimum(ends - 1)
    return owners, rows if segments.order is None else segments.order[rows], places < ends
