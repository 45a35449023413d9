import torch
from torch import Tensor

from gpuenc import kernels
from gpuenc.kernels.layout import Segments


def sum_clusters(x: Tensor, segments: Segments, centers: Tensor, unit_rows: bool) -> tuple[Tensor, Tensor]:
    """(S, K) counts of each segment's rows that lie nearest to each centre, and their sums of x − c.

    With `unit_rows`, rows other than zero are first scaled to unit length. This body is two other
    primitives, each on its own fastest body; another can save their second pass over the rows.
    """
    count, (K, D) = len(segments.offsets) - 1, centers.shape
    if unit_rows:
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        x = x * ((lengths > 0) / lengths.masked_fill(lengths == 0, 1))
    words = kernels.nearest(x, centers, 1)[:, 0]
    keys = segments.owners(len(x)) * K + (words if segments.order is None else words[segments.order])
    offsets, order = clusters = Segments.by_key(keys, count * K)
    if segments.order is not None:
        clusters = Segments(offsets, segments.order[order])
    counts = clusters.lengths.view(count, K).to(x.dtype)
    return counts, kernels.sum_residuals(x, clusters, centers).view(count, K, D)
