import torch
from torch import Tensor

from gpuenc.chunks import chunks
from gpuenc.linear_systems import solve


def solve_locally(x: Tensor, atoms: Tensor, words: Tensor, free: Tensor, ridge: float) -> Tensor:
    """Solve A v = 1 for each row, where A = C / tr C + ridge I, C = Z Zᵀ and Z = atoms[words] − x.

    `words`, the boolean `free` and the result are (N, k). An unknown that is not free is held at zero,
    and its place gives the slack 1 − (A v)ᵢ instead: its column of A becomes that of the identity.
    Every body forms and solves A in float64, since its condition number reaches 1 / ridge.
    """
    (N, k), atoms = words.shape, atoms.double()
    solutions, identity = x.new_empty(N, k), torch.eye(k, dtype=torch.float64, device=x.device)
    for rows in chunks(N, k * max(k, x.shape[1]), x.device):
        z = atoms[words[rows]] - x[rows, None]
        products = z @ z.mT
        trace = products.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]
        system = products / trace.masked_fill(trace == 0, 1) + ridge * identity
        system = torch.where(free[rows, None], system, identity)
        solutions[rows] = solve(system, z.new_ones(len(z), k, 1))[..., 0]
    return solutions
