from torch import Tensor

from gpuenc.chunks import chunks


def project(x: Tensor, origin: Tensor, axes: Tensor, bias: Tensor) -> Tensor:
    """(x − origin) @ axes.T + bias, for (M, D) axes. A row at the origin gives exactly `bias`."""
    coordinates = x.new_empty(len(x), len(axes))
    origin, axes = origin.double(), axes.double()
    for rows in chunks(len(x), min(max(axes.shape), 4096), x.device):
        coordinates[rows] = (x[rows] - origin) @ axes.T + bias
    return coordinates
