"""The obvious float32 torch encodings of (B, N, D) descriptors over (K, D) centres. TF32 stays off."""

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from benchmarks.cases.words import NEIGHBORS, RIDGE


def bag_of_words(x: Tensor, centers: Tensor) -> Tensor:
    words = _costs(x, centers).argmin(dim=2)
    return x.new_zeros(len(x), len(centers)).scatter_add_(1, words, x.new_ones(words.shape)) / x.shape[1]


def vlad(x: Tensor, centers: Tensor) -> Tensor:
    words = _costs(x, centers).argmin(dim=2)
    blocks = x.new_zeros(len(x), *centers.shape)
    blocks.scatter_add_(1, words[..., None].expand_as(x), x - centers[words])
    return normalize(normalize(blocks, dim=2).flatten(1))


def cosine_vlad(x: Tensor, centers: Tensor) -> Tensor:
    return vlad(normalize(x, dim=2), normalize(centers))


def vlad_loop(x: Tensor, centers: Tensor) -> Tensor:
    """One masked sum for each image and cluster, which reads each row once."""
    blocks = x.new_empty(len(x), *centers.shape)
    for image, (rows, words) in enumerate(zip(x, _costs(x, centers).argmin(dim=2), strict=True)):
        for word, center in enumerate(centers):
            blocks[image, word] = (rows[words == word] - center).sum(dim=0)
    return normalize(normalize(blocks, dim=2).flatten(1))


def cosine_vlad_loop(x: Tensor, centers: Tensor) -> Tensor:
    return vlad_loop(normalize(x, dim=2), normalize(centers))


def llc(x: Tensor, atoms: Tensor) -> Tensor:
    words = _costs(x, atoms).topk(NEIGHBORS, largest=False, sorted=False).indices
    z = atoms[words] - x[:, :, None]
    systems = z @ z.mT
    traces = systems.diagonal(dim1=2, dim2=3).sum(dim=2)[..., None, None]
    systems = systems + RIDGE * traces * torch.eye(NEIGHBORS, device=x.device)
    codes = torch.linalg.solve_ex(systems, x.new_ones(*words.shape, 1))[0][..., 0]
    codes = codes / codes.sum(dim=2, keepdim=True)
    pooled = x.new_zeros(len(x), len(atoms)).scatter_reduce(1, words.flatten(1), codes.flatten(1), "amax")
    return normalize(pooled)


def _costs(x: Tensor, centers: Tensor) -> Tensor:
    return linear(x, -2 * centers, (centers**2).sum(dim=1))
