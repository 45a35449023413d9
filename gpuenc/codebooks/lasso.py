"""Sparse codes: min ½|X − CB|² + α Σ|C| + ½ smoothness tr(CᵀQC)."""

import warnings
from typing import NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import pad

from gpuenc import kernels
from gpuenc.arrays import send
from gpuenc.chunks import add_rows, chunks
from gpuenc.codebooks.graphs import Graph
from gpuenc.descriptors import Descriptors
from gpuenc.kernels import pieces
from gpuenc.kernels.gradients import Gradient
from gpuenc.kernels.layout import Segments
from gpuenc.linear_systems import solve
from gpuenc.operators import Operator

GROUPS = 4  # of rows that take turns; more would hardly converge faster
MAX_SWEEPS = 200
PROBES = 8  # rows that are solved ahead, to foresee dense codes
DENSE = 256  # atoms in a code; its time grows with their cube
MIN_SPREAD = 0.03  # of the atoms about their mean, relative to their length, that float32 can work with


class Codes(NamedTuple):
    """(N, width) atoms and their values. A row's unused places come last, and have the value zero."""

    words: Tensor
    values: Tensor

    @classmethod
    def zeros(cls, x: Tensor) -> "Codes":
        return cls(x.new_zeros(len(x), 1, dtype=torch.int32), x.new_zeros(len(x), 1))

    def dense(self, K: int) -> Tensor:
        return self.values.new_zeros(len(self.values), K).scatter_add_(1, self.words.long(), self.values)

    def replaced(self, rows: Tensor, codes: "Codes") -> "Codes":
        """These codes with others at `rows`, in place unless those are wider."""
        extra = codes.words.shape[1] - self.words.shape[1]
        result = self if extra <= 0 else Codes(*(pad(part, (0, extra)) for part in self))
        for whole, part in zip(result, codes, strict=True):
            whole[rows] = pad(part, (0, max(0, -extra)))
        return result


class Coupling(NamedTuple):
    """The term ½ smoothness tr(CᵀQC) as `kernels.lasso` takes it, and each row's group."""

    ridge: Tensor
    offsets: Tensor
    others: Tensor
    weights: Tensor
    groups: Tensor

    @classmethod
    def none(cls, x: Tensor) -> "Coupling":
        places = x.new_zeros(len(x) + 1, dtype=torch.int64)
        return cls(x.new_zeros(len(x)), places, places.new_zeros(0, 1), x.new_zeros(0, 1), places[1:])

    @classmethod
    def of(cls, graph: Graph, smoothness: float, sets: Descriptors) -> "Coupling":
        """A group's rows move at once, so each gets a ridge that no joint move can overshoot.

        That holds where 2 diag(ridge) − Q is diagonally dominant within the group.
        """
        (N, m), blocks = graph.members.shape, graph.blocks * smoothness
        firsts = send(sets.offsets[:-1].repeat_interleave(sets.lengths), sets.device)
        groups = (torch.arange(N, device=sets.device) - firsts) % GROUPS
        turns = groups.to(torch.uint8)[graph.members]
        diagonals, spans = blocks.new_zeros(2, N)
        add_rows(diagonals, graph.members.flatten(), blocks.diagonal(dim1=1, dim2=2).flatten())
        together = blocks.abs().mul_(turns[:, :, None] == turns[:, None, :])
        add_rows(spans, graph.members.flatten(), together.sum(dim=2).flatten())
        offsets, lines = Segments.by_key(graph.members.flatten(), N)
        assert lines is not None
        others, weights = graph.members.index_select(0, lines // m), blocks.view(-1, m).index_select(0, lines)
        return cls(torch.maximum(diagonals, 0.55 * spans), offsets, others, weights, groups)


def _sparse_codes(x: Tensor, atoms: Tensor, alpha: float) -> Tensor:
    """(N, K) dense lasso codes."""
    return lasso(x, atoms, alpha).dense(len(atoms))


# As one operator it hides the sparse codes' varying width from `torch.compile`.
sparse_codes = Operator(_sparse_codes, lambda x, atoms, _: x.new_empty(x.shape[0], atoms.shape[0]))
Gradient(sparse_codes, _sparse_codes, pieces.by_rows, constant=())


def lasso(x: Tensor, atoms: Tensor, alpha: float) -> Codes:
    """The exact codes without a graph. Gradients hold each row's atoms and signs fixed."""
    codes, _ = improve(
        x, atoms, alpha, Codes.zeros(x), Coupling.none(x), torch.arange(len(x), device=x.device)
    )
    if not (torch.is_grad_enabled() and (x.requires_grad or atoms.requires_grad) and len(x)):
        return codes
    parts, signs, width = [], codes.values.sign().double()[..., None], codes.words.shape[1]
    for rows in chunks(len(x), width * max(width, x.shape[1]), x.device):
        chosen = atoms[codes.words[rows]] * signs[rows].abs()
        system = chosen @ chosen.mT + torch.diag_embed(1 - signs[rows, :, 0].abs())
        parts.append(solve(system, chosen @ x[rows, :, None].double() - alpha * signs[rows], check=True))
    return Codes(codes.words, torch.cat(parts)[..., 0].to(x.dtype))


def coupled_lasso(sets: Descriptors, atoms: Tensor, alpha: float, coupling: Coupling, tol: float) -> Codes:
    """Solve the groups in turn, until what each set has left to gain is under `tol` of its objective.

    The error falls at least as 1 / sweeps, so what is left is about the last gain times the sweeps so far.
    """
    x = sets.values
    warn_if_dense(x, atoms, alpha, coupling)
    codes, objectives = Codes.zeros(x), 0.5 * x.square().sum(dim=1)
    owners = send(torch.repeat_interleave(sets.lengths), x.device)

    def by_set(rows: Tensor, amounts: Tensor) -> Tensor:
        totals = x.new_zeros(len(sets))
        add_rows(totals, owners[rows], amounts)
        return totals

    going = by_set(torch.arange(len(x), device=x.device), objectives) > 0
    for turn in range(GROUPS * MAX_SWEEPS):
        rows = (going[owners] & (coupling.groups == turn % GROUPS)).nonzero()[:, 0]
        found, gains = improve(x, atoms, alpha, codes, coupling, rows)
        codes = codes.replaced(rows, found)
        if turn < GROUPS:
            objectives[rows] -= gains
            continue
        # A group of flat or missing rows says nothing about the others.
        scale = by_set(rows, objectives[rows])
        going &= (turn // GROUPS * by_set(rows, gains) > tol * scale) | (scale <= 0)
        if not going.any():
            return codes
    message = f"some codes had not converged after {MAX_SWEEPS} sweeps; lower `smoothness`"
    warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return codes


def warn_if_dense(x: Tensor, atoms: Tensor, alpha: float, coupling: Coupling) -> None:
    """A ridge spreads a code over every atom whose correlation exceeds alpha, even past the rank."""
    if len(atoms) <= DENSE or len(coupling.others) == 0:
        return
    rows = torch.arange(0, len(x), -(-len(x) // PROBES), device=x.device)
    if improve(x, atoms, alpha, Codes.zeros(x), coupling, rows)[0].words.shape[1] > DENSE:
        warnings.warn(
            f"with this regularizer some codes use over {DENSE} atoms, so one image can take hours; lower "
            "`smoothness` or `n_components`, keep `scale_blocks` on, or raise `alpha` for long rows",
            ConvergenceWarning,
            stacklevel=2,
        )


def improve(
    x: Tensor, atoms: Tensor, alpha: float, start: Codes, coupling: Coupling, rows: Tensor
) -> tuple[Codes, Tensor]:
    """The best codes for `rows` while the others keep theirs, and what each gains."""
    wide = widened(x.detach(), atoms)
    words, values, gains = kernels.lasso(wide, atoms.detach(), float(alpha), rows, *start, *coupling[:4])
    return Codes(words, values.to(x.dtype)), gains.to(x.dtype)


def widened(x: Tensor, atoms: Tensor) -> Tensor:
    """The rows in float64 if all atoms are nearly alike, as for data that lies far from the origin."""
    alike = len(atoms) > 1 and (atoms - atoms.mean(dim=0)).norm() < MIN_SPREAD * atoms.norm()
    return x.double() if alike else x
