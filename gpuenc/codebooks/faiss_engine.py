"""Lloyd's steps in faiss."""

from typing import Any

import torch
from torch import Tensor

from gpuenc.arrays import send, to_numpy


def import_faiss() -> Any:
    try:
        import faiss  # only on request: on macOS its OpenMP clashes with torch's
    except ImportError as error:
        raise ImportError("faiss is not installed: pip install faiss-cpu (or faiss-gpu)") from error
    return faiss


def faiss_lloyd(x: Tensor, centers: Tensor, max_iter: int, cosine: bool) -> tuple[Tensor, int]:
    """The centres after at most `max_iter` steps on all rows, and the number of steps."""
    faiss = import_faiss()
    origin = torch.zeros_like(x[0]) if cosine else x.mean(dim=0)  # faiss expands squares in float32
    kmeans = faiss.Kmeans(
        x.shape[1],
        len(centers),
        niter=int(max_iter),
        spherical=cosine,
        min_points_per_centroid=1,
        max_points_per_centroid=len(x),
        gpu=int(x.is_cuda and faiss.get_num_gpus() > 0),
    )
    kmeans.train(to_numpy((x - origin).float()), init_centroids=to_numpy((centers - origin).float()))
    return send(kmeans.centroids, x.device, x.dtype) + origin, len(kmeans.obj)
