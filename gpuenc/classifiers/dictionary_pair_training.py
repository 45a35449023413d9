"""Training dictionary pairs, in float64, for many classes at once.

Atoms stay mixes of their class's rows, and projections mixes of those rows' solutions of one shared
system. So the rounds work on small matrices, and the features are read only to start and to finish.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from gpuenc.arrays import send
from gpuenc.chunks import budget, chunks
from gpuenc.kernels.layout import starts_of
from gpuenc.linear_systems import solve
from gpuenc.normalize import reciprocal, unit_rows
from gpuenc.products import product

_PRODUCT_VALUES = 2**23


class Penalties(NamedTuple):
    tau: float
    lam: float
    gamma: float
    mu: float


def learn_pairs(
    samples: Tensor,
    members: np.ndarray,
    n_atoms: int,
    penalties: Penalties,
    rounds: int,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """(classes, atoms, D) dictionaries and projections in the samples' type, and each round's objective."""
    rows, lengths = _summarize(samples, members, device)
    system, shares = _SharedSystem(rows, penalties), np.bincount(members) / len(members)
    shape = (len(lengths), n_atoms)
    dictionaries = samples.new_empty(*shape, rows.shape[1], device=device)
    projections = rows.new_empty(*shape, system.solved.shape[1])
    objectives = rows.new_zeros(rounds)
    for group, places in _groups(lengths):
        classes, slots = send(group, device), send(places, device)
        parts = chunks(len(group), places.shape[1] * rows.shape[1], device)
        grams = torch.cat([_inner(rows[slots[part]]) for part in parts])
        leverages = torch.cat([system.leverages(slots[part]) for part in parts])
        start = send(rng.standard_normal((len(group), n_atoms, places.shape[1])), device)
        atoms, filters, history = _alternate(
            grams, leverages, send(shares[group], device), start, penalties, rounds
        )
        objectives += history
        for part in parts:
            dictionaries[classes[part]] = product(atoms[part], rows[slots[part]]).to(samples.dtype)
            projections[classes[part]] = product(filters[part], system.solved[slots[part]])
    return dictionaries, system.to_features(projections, samples.dtype), objectives


def _groups(lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Classes whose lengths are within a factor of 2, with the places of their rows, padded by −1."""
    octaves, starts = np.log2(lengths.max() / lengths).astype(int), starts_of(lengths)
    for octave in np.unique(octaves):
        group = np.flatnonzero(octaves == octave)
        ranks = np.arange(lengths[group].max())
        yield group, np.where(ranks < lengths[group, None], starts[group, None] + ranks, -1)


def _summarize(samples: Tensor, members: np.ndarray, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Rows that stand in for each class's unit samples, and how many each class has: at most D + 1.

    They are the R of the QR factors of [1 X]. Its first row is ±√n times the mean, and the others have the
    scatter about the mean, which is all that the objective sees. A last row of zeros serves as padding.
    """
    counts, order, width = np.bincount(members), members.argsort(kind="stable"), samples.shape[1] + 1
    lengths = counts.clip(max=width)
    rows = torch.zeros(lengths.sum() + 1, width - 1, dtype=torch.float64, device=device)
    starts, block = starts_of(lengths), max(4 * width, budget(device) // width)
    for group, places in _groups(counts):
        for part in chunks(len(group), places.shape[1] * width, device):
            factor = rows.new_empty(len(group[part]), 0, width)
            for piece in np.split(places[part], range(block, places.shape[1], block), axis=1):
                unit = unit_rows(send(samples[send(order[piece], samples.device)], device, torch.float64))
                padded = torch.nn.functional.pad(unit, (1, 0), value=1) * send(piece[..., None] >= 0, device)
                factor = _r_factors(torch.cat([factor, padded], dim=1))
            ranks = np.arange(factor.shape[1])
            slots = np.where(ranks < lengths[group[part], None], starts[group[part], None] + ranks, -1)
            rows[send(slots, device)] = factor[..., 1:]
    return rows, lengths


def _r_factors(matrices: Tensor) -> Tensor:
    height, width = matrices.shape[1:]
    if height >= width:
        return torch.linalg.qr(matrices, mode="r").R
    # The first columns decide Q, and one product is many times faster than reflecting all the others.
    return product(torch.linalg.qr(matrices[..., :height]).Q.mT, matrices)


class _SharedSystem:
    """The rows X times the inverse of M = lam XᵀX + gamma I, which every class's projection needs.

    With fewer rows than features, X M⁻¹ = (lam X Xᵀ + gamma I)⁻¹ X, and `solved` holds the first factor.
    """

    def __init__(self, rows: Tensor, penalties: Penalties) -> None:
        self.rows, self.wide = rows, len(rows) < rows.shape[1]
        gram = _inner(rows if self.wide else rows.T)
        matrix = penalties.lam * gram
        matrix.diagonal().add_(penalties.gamma)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise ValueError(
                f"gamma={penalties.gamma} is too small for these samples: the system is singular"
            )
        inverse = torch.cholesky_inverse(factor).contiguous()
        self.solved, self.partners = (inverse, gram) if self.wide else (product(rows, inverse), rows)

    def leverages(self, slots: Tensor) -> Tensor:
        """X_k M⁻¹ X_kᵀ of each class."""
        return product(self.solved[slots], self.partners[slots].mT)

    def to_features(self, mixes: Tensor, dtype: torch.dtype) -> Tensor:
        """Mixes of `solved`, as vectors of features."""
        if not self.wide:
            return mixes.to(dtype)
        flat = mixes.flatten(0, 1)
        result = flat.new_empty(len(flat), self.rows.shape[1], dtype=dtype)
        size = max(_PRODUCT_VALUES // self.rows.shape[1], 1)
        for target, chunk in zip(result.split(size), flat.split(size), strict=True):
            target.copy_(product(chunk, self.rows))
        return result.unflatten(0, mixes.shape[:2])


def _alternate(
    grams: Tensor, leverages: Tensor, shares: Tensor, start: Tensor, penalties: Penalties, rounds: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Update codes, projections and atoms in turn. Returns the mixes of the last two, and the objectives."""
    tau, lam, _, mu = penalties
    size = grams.shape[1]
    # By Woodbury's identity, the best projection for codes A is A @ woodbury @ X_k M⁻¹.
    identities = _shifted(torch.zeros_like(leverages), 1)
    woodbury = tau * solve(_shifted((tau - lam) * leverages, 1), identities, check=True)
    smoother = woodbury @ leverages
    # The Fisher term is a ridge: mu n_k / N on the code of a class's mean, and 2 mu on the others.
    ridges = torch.full_like(grams[:, :1], 2 * mu)
    ridges[:, 0, 0] = mu * shares

    # Each atom is held as its mix of the rows, and then its inner products with them.
    atoms = torch.cat([start, start @ grams], dim=2)
    mixes, overlaps = atoms.split(size, dim=2)
    atoms *= reciprocal(vecdot(mixes, overlaps).clamp(min=0).sqrt())[..., None]
    atom_gram, projected, objectives = overlaps @ mixes.mT, torch.zeros_like(start), []
    for _ in range(rounds):
        target = overlaps + tau * projected
        mean_code = solve(_shifted(atom_gram, tau + ridges[:, 0, :1]), target[..., :1])
        codes = torch.cat([mean_code, solve(_shifted(atom_gram, tau + 2 * mu), target[..., 1:])], dim=2)
        projected, code_gram = codes @ smoother, codes @ codes.mT
        _sweep(atoms, torch.cat([codes, codes @ grams], dim=2), code_gram)
        atom_gram = overlaps @ mixes.mT
        # At the best projection, its three terms add up to tau ⟨A, A − P X⟩.
        linear = (tau + ridges) * codes - tau * projected - 2 * overlaps
        objectives.append((linear * codes).sum() + (atom_gram * code_gram).sum())
    return mixes, codes @ woodbury, torch.stack(objectives) + grams.diagonal(dim1=1, dim2=2).sum()


def _sweep(atoms: Tensor, pulls: Tensor, code_gram: Tensor) -> None:
    """Move each atom in turn to its best place within the unit ball. An unused atom stays."""
    rates = reciprocal(code_gram.diagonal(dim1=1, dim2=2))[..., None]
    by_atom = (part.split(1, dim=1) for part in (atoms, pulls * rates, code_gram * rates))
    for atom, pull, usage in zip(*by_atom, strict=True):
        atom += torch.baddbmm(pull, usage, atoms, alpha=-1)
        atom *= vecdot(*atom.chunk(2, dim=2)).clamp_(min=1).rsqrt_()[..., None]


def _inner(rows: Tensor) -> Tensor:
    return product(rows, rows.mT)


def _shifted(matrices: Tensor, amount: Tensor | float) -> Tensor:
    result = matrices.clone()
    result.diagonal(dim1=1, dim2=2).add_(amount)
    return result
