from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuenc.chunks import add_rows, chunks
from gpuenc.linear_systems import solve

ROUNDING = 1e-13  # of a correlation, relative to the sizes of its terms
MIN_PIVOT = 1e-12  # relative; a dependent atom then causes a long step, which pushes another out


def lasso(
    x: Tensor,
    atoms: Tensor,
    alpha: float,
    rows: Tensor,
    words: Tensor,
    values: Tensor,
    ridge: Tensor,
    link_offsets: Tensor,
    link_rows: Tensor,
    link_weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each i of `rows`, minimise ½|xᵢ − cB|² + α|c|₁ + c · Σⱼ wᵢⱼ sⱼ + ½ ridgeᵢ |c − sᵢ|² exactly.

    The start s holds a code for every row of x, as (N, width) int32 `words` and their `values`, with
    zeros last. Row i's pairs (j, wᵢⱼ) fill the lines `link_offsets[i]:link_offsets[i + 1]` of the matrices
    `link_rows` and `link_weights`. Returns the new codes of `rows` in the same form, as wide as they
    need to be, and how far each objective fell.
    """
    links = link_offsets, link_rows, link_weights
    return lasso_by(_subtract_pull, feature_sign, x, atoms, alpha, rows, words, values, ridge, *links)


@torch.no_grad()
def lasso_by(
    subtract_pull: Callable[..., None], improve: Callable[..., tuple[Tensor, Tensor, Tensor]], *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`lasso` in chunks of rows, by these functions in place of `_subtract_pull` and `feature_sign`."""
    x, atoms, alpha, rows, words, values, ridge, *links = arguments
    B, parts = atoms.double(), []
    for chunk in chunks(len(rows), max(len(atoms), words.shape[1]), x.device):
        own = rows[chunk]
        start, ridges = (words[own].long(), values[own].double()), ridge[own, None].double()
        targets = (x[own].double() @ B.T).scatter_add_(1, start[0], ridges * start[1])
        subtract_pull(targets, own, words, values, *links)
        parts.append(improve(targets, B, alpha, ridges, *start))

    width = max([1, *(part[0].shape[1] for part in parts)])
    found = words.new_zeros(len(rows), width), x.new_zeros(len(rows), width), x.new_zeros(len(rows), 1)
    for whole, pieces in zip(found, zip(*parts, strict=True), strict=False):
        whole.copy_(torch.cat([pad(piece, (0, whole.shape[1] - piece.shape[1])) for piece in pieces]))
    return found[0], found[1], found[2][:, 0]


def _subtract_pull(
    targets: Tensor,
    rows: Tensor,
    words: Tensor,
    values: Tensor,
    offsets: Tensor,
    others: Tensor,
    weights: Tensor,
) -> None:
    """Take Σⱼ wᵢⱼ sⱼ from the (len(rows), K) `targets`."""
    if len(others) == 0:
        return
    for chunk in chunks(len(rows), 1 + others.numel() // len(words) * words.shape[1], rows.device):
        firsts = offsets[rows[chunk]]
        owner = torch.repeat_interleave(offsets[rows[chunk] + 1] - firsts)
        line = firsts[owner] + torch.arange(len(owner), device=rows.device) - torch.searchsorted(owner, owner)
        places = owner[:, None, None] * targets.shape[1] + words[others[line]]
        pulls = weights[line, :, None].double() * values[others[line]]
        add_rows(targets[chunk].view(-1), places.flatten(), -pulls.flatten())


def feature_sign(
    targets: Tensor,
    atoms: Tensor,
    alpha: float,
    ridge: Tensor,
    words: Tensor,
    values: Tensor,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Minimise ½ c (B Bᵀ + ridge I) cᵀ − c · target + α|c|₁ for all `wanted` rows (Lee et al., 2007).

    Each round heads for the minimum under the present signs, and stops where a value reaches zero. A row
    that got all the way takes in its most correlated atom in the next round, or is done.
    """
    falls = targets.new_zeros(len(targets), 1)
    rows = torch.arange(len(targets), device=targets.device) if wanted is None else wanted.nonzero()[:, 0]
    for chunk in chunks(len(rows), 16 * atoms.shape[1], targets.device):
        words, values = _improve(rows[chunk], targets, atoms, alpha, ridge, words, values, falls)
    width = int(values.any(dim=0).sum())
    return words[:, :width], values[:, :width], falls


def _improve(
    waiting: Tensor,
    targets: Tensor,
    atoms: Tensor,
    alpha: float,
    ridge: Tensor,
    words: Tensor,
    values: Tensor,
    falls: Tensor,
) -> tuple[Tensor, Tensor]:
    largest_square, arrived = atoms.square().sum(dim=1).max(), ~values[waiting].any(dim=1, keepdim=True)
    for _ in range(16 * len(atoms) + 64):  # a bound that only rounding could reach
        if values[:, -1].any():
            words, values = pad(words, (0, 4)), pad(values, (0, 4))
        used, code, target, ridges = words[waiting], values[waiting], targets[waiting], ridge[waiting]
        correlations = target - (code[:, None] @ atoms[used])[:, 0] @ atoms.T
        correlations.scatter_add_(1, used, -ridges * code)
        signs = code.sign()

        excess, word = (
            (correlations.abs() - alpha).scatter_add_(1, used, -alpha * signs.abs()).max(1, keepdim=True)
        )
        terms = target.abs().amax(1, keepdim=True) + (largest_square + ridges) * code.abs().sum(
            1, keepdim=True
        )
        enters = arrived & (excess > ROUNDING * terms)
        used[:, -1:], signs[:, -1:] = word, correlations.gather(1, word).sign() * enters

        slopes = (correlations.gather(1, used) - alpha * signs) * signs.abs()
        step = _newton_step(atoms[used] * signs.abs()[..., None], ridges, slopes)
        crossings = torch.where((code + step) * signs < 0, -code / step, 1)
        reach = crossings.amin(dim=1, keepdim=True)
        code = (code + reach * step) * ((crossings > reach) | (reach == 1))
        falls[waiting] += (slopes * step).sum(dim=1, keepdim=True) * reach * (1 - reach / 2)

        order = (code == 0).to(torch.uint8).argsort(dim=1, stable=True)
        words[waiting], values[waiting] = used.gather(1, order), code.gather(1, order)
        going = (~arrived | (enters & (reach > 0))).nonzero()[:, 0]
        waiting, arrived = waiting[going], reach[going] == 1
        if len(waiting) == 0:
            break
    return words, values


def _newton_step(chosen: Tensor, ridge: Tensor, slopes: Tensor) -> Tensor:
    """Solve (Z Zᵀ + ridge I) step = slopes, where the rows of Z at unused places are zero."""
    system = chosen @ chosen.mT
    diagonal = system.diagonal(dim1=1, dim2=2)
    diagonal += ridge + MIN_PIVOT * diagonal + (diagonal + ridge == 0)
    return solve(system, slopes[..., None])[..., 0]
