from torch import Tensor

from gpuenc import kernels, normalize
from gpuenc.kernels.layout import Clusters, Segments


def sum_clusters(x: Tensor, segments: Segments, centers: Tensor, unit_rows: bool) -> Clusters:
    """Assign each row to its nearest centre, and sum each segment's residuals by centre.

    With `unit_rows`, rows other than zero are first scaled to unit length. This body is two other
    primitives, each on its own fastest body; another can save their second pass over the rows.
    """
    count, (K, D) = len(segments.offsets) - 1, centers.shape
    if unit_rows:
        x = normalize.unit_rows(x)
    words = kernels.nearest(x, centers, 1)[:, 0]
    keys = words if segments.order is None else words[segments.order]
    if count > 1:
        keys = keys + segments.owners(len(x)) * K
    offsets, order = clusters = Segments.by_key(keys, count * K)
    if segments.order is not None:
        clusters = Segments(offsets, segments.order[order])
    residuals = kernels.sum_residuals(x, clusters, centers).view(count, K, D)
    return Clusters(residuals, clusters.lengths.view(count, K), words)
