from torch import Tensor

from gpuenc.chunks import chunks


def project(x: Tensor, origin: Tensor, axes: Tensor) -> Tensor:
    """(N, M) coordinates of the (N, D) rows along (M, D) axes through `origin`: (x − origin) @ axes.T."""
    coordinates = x.new_empty(len(x), len(axes))
    origin, axes = origin.double(), axes.double()
    for rows in chunks(len(x), min(max(axes.shape), 4096), x.device):
        coordinates[rows] = (x[rows] - origin) @ axes.T
    return coordinates
