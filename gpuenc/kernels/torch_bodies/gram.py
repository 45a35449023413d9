import torch
from torch import Tensor

from gpuenc.chunks import chunks


def additive_gram(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    """(len(a), len(b)) sums of min(a, b) over the features; with `chi2`, of 2ab / (a + b) for a, b ≥ 0."""
    gram = a.new_empty(len(a), len(b))
    for columns in chunks(len(b), b.shape[1], a.device):
        right = b[columns]
        for rows in chunks(len(a), right.numel(), a.device):
            left = a[rows, None]
            if chi2:
                sums = left + right
                terms = 2 * left * (right / sums.masked_fill(sums == 0, 1))
            else:
                terms = torch.minimum(left, right)
            gram[rows, columns] = terms.sum(dim=2)
    return gram
