"""Learning atoms for sparse codes."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpuenc.arrays import Device, as_rows, like, resolve_device, send, to_numpy
from gpuenc.chunks import add_rows, chunks
from gpuenc.codebooks.graphs import hessian_graph, laplacian_graph
from gpuenc.codebooks.lasso import GROUPS, Codes, Coupling, coupled_lasso, improve, lasso, warn_if_dense
from gpuenc.descriptors import Descriptors, offsets_of
from gpuenc.estimator import Estimator
from gpuenc.kernels.layout import Segments
from gpuenc.normalize import reciprocal, unit_rows
from gpuenc.parameters import check_choice, check_flags, check_integer, check_number
from gpuenc.sampling import draw_seed

NEIGHBORS = {None: 0, "laplacian": 5, "hessian": 10}
MAX_NEIGHBORS = 64
MAX_TANGENT_DIMENSIONS = 9  # a quadratic in more has more terms than there can be neighbours
MAX_ATOMS = 16_384  # their update holds a K × K matrix
ATOM_STEPS = 30


class DictionaryLearning(TransformerMixin, Estimator):
    """Find atoms B of length at most 1 that minimise ½|X − CB|² + α Σ|C| + ½ smoothness tr(CᵀQC).

    X is a matrix or `Descriptors`. Q ties similar rows within each set, and a matrix is one set.

    Args:
        n_components: K, the number of atoms.
        alpha: the weight of the L1 norm. The default suits rows of unit length.
        regularizer: None for no Q, "laplacian" or "hessian".
        smoothness: the weight of the regularizer.
        neighbors: the rows that Q ties to each; by default 5 for the Laplacian and 10 for the Hessian.
        tangent_dimensions: the principal directions in which the Hessian is estimated.
        scale_blocks: give every neighbourhood's Hessian energy the same weight.
        max_iter: the most rounds, each of which improves the codes and then the atoms.
        tol: fitting, and coding with a regularizer, end about this close to the least objective, relatively.

    Attributes:
        components_: (K, D) atoms.
        n_iter_: the rounds that ran.
    """

    def __init__(
        self,
        n_components: int = 1024,
        *,
        alpha: float = 0.15,
        regularizer: str | None = None,
        smoothness: float = 0.03,
        neighbors: int | None = None,
        tangent_dimensions: int = 2,
        scale_blocks: bool = True,
        max_iter: int = 20,
        tol: float = 1e-3,
        random_state: Any = None,
        device: Device = "auto",
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.regularizer = regularizer
        self.smoothness = smoothness
        self.neighbors = neighbors
        self.tangent_dimensions = tangent_dimensions
        self.scale_blocks = scale_blocks
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        for name in ("n_components", "tangent_dimensions", "max_iter"):
            check_integer(name, getattr(self, name))
        check_choice("regularizer", self.regularizer, NEIGHBORS)
        check_number("alpha", self.alpha)
        check_number("smoothness", self.smoothness, allow_zero=True)
        check_number("tol", self.tol, allow_zero=True)
        check_flags(scale_blocks=self.scale_blocks)
        if self.neighbors is not None:
            check_integer("neighbors", self.neighbors)
        for name, value, limit in (
            ("n_components", self.n_components, MAX_ATOMS),
            ("neighbors", self._neighbors, MAX_NEIGHBORS),
            ("tangent_dimensions", self.tangent_dimensions, MAX_TANGENT_DIMENSIONS),
        ):
            if value > limit:
                raise ValueError(f"{name} may be at most {limit:,}, not {value:,}")
        if self.regularizer == "hessian" and self.tangent_dimensions > self._neighbors:
            raise ValueError(
                f"tangent_dimensions={self.tangent_dimensions} needs at least as many neighbors, "
                f"not {self._neighbors}"
            )

    def fit(self, X: Any, y: Any = None) -> Self:
        sets = _as_sets(X, self._rows_to_fit(_values(X)).detach())
        x, K = sets.values, int(self.n_components)
        if len(x) < K:
            raise ValueError(f"n_components={K} needs at least {K} rows, but there are only {len(x)}")
        atoms = _first_atoms(x, K, np.random.default_rng(draw_seed(self.random_state)))
        coupling = self._coupling(sets) or Coupling.none(x)
        warn_if_dense(x, atoms, self.alpha, coupling)
        turns = [rows for group in range(GROUPS) if len(rows := (coupling.groups == group).nonzero()[:, 0])]
        codes = Codes.zeros(x)
        for self.n_iter_ in range(1, self.max_iter + 1):  # noqa: B020
            gain = 0.0
            for rows in turns:
                found, gains = improve(x, atoms, self.alpha, codes, coupling, rows)
                codes, gain = codes.replaced(rows, found), gain + float(gains.sum())
            errors = _squared_errors(x, atoms, codes)
            atoms = _better_atoms(x, atoms, codes, errors)
            if self.n_iter_ * gain <= self.tol * float(
                errors.sum() / 2 + self.alpha * codes.values.abs().sum()
            ):
                break
        self.components_, self.n_features_in_ = to_numpy(atoms), x.shape[1]
        return self

    def transform(self, X: Any) -> Any:
        """(N, K) dense codes."""
        codes = self.code(_as_sets(X, self._rows_to_apply(_values(X))))
        return like(codes.dense(len(self.components_)), X)

    def inverse_transform(self, X: Any) -> Any:
        """The rows that these (N, K) codes stand for."""
        check_is_fitted(self)
        codes = as_rows(X, resolve_device(self.device, X), len(self.components_))
        return like((codes.double() @ send(self.components_, codes.device, torch.float64)).to(codes.dtype), X)

    def code(self, sets: Descriptors) -> Codes:
        """`transform` for one checked batch, on its own device. The codes stay sparse."""
        atoms = send(self.components_, sets.device, sets.values.dtype).contiguous()
        fixed = sets.with_values(sets.values.detach())
        if (coupling := self._coupling(fixed)) is None:
            return lasso(sets.values, atoms, self.alpha)
        return coupled_lasso(fixed, atoms, self.alpha, coupling, self.tol)

    @property
    def _neighbors(self) -> int:
        return int(self.neighbors or NEIGHBORS[self.regularizer])

    def _coupling(self, sets: Descriptors) -> Coupling | None:
        if self.regularizer is None or self.smoothness == 0 or len(sets.values) == 0:
            return None
        if self.regularizer == "laplacian":
            graph = laplacian_graph(sets, self._neighbors)
        else:
            graph = hessian_graph(sets, self._neighbors, int(self.tangent_dimensions), self.scale_blocks)
        return Coupling.of(graph, self.smoothness, sets)


def _values(X: Any) -> Any:
    return X.values if isinstance(X, Descriptors) else X


def _as_sets(X: Any, rows: Tensor) -> Descriptors:
    return Descriptors(rows, X.offsets if isinstance(X, Descriptors) else offsets_of([len(rows)]))


def _first_atoms(x: Tensor, K: int, rng: np.random.Generator) -> Tensor:
    """Random rows at unit length; zero rows only if there are too few others."""
    order = send(rng.permutation(len(x)), x.device)
    return unit_rows(x[order[(~x.any(dim=1))[order].to(torch.uint8).argsort(stable=True)[:K]]])


def _squared_errors(x: Tensor, atoms: Tensor, codes: Codes) -> Tensor:
    errors = x.new_empty(len(x))
    for rows in chunks(len(x), x.shape[1], x.device):
        rebuilt = embedding_bag(codes.words[rows], atoms, per_sample_weights=codes.values[rows], mode="sum")
        errors[rows] = rebuilt.sub_(x[rows]).square_().sum(dim=1)
    return errors


def _better_atoms(x: Tensor, atoms: Tensor, codes: Codes, errors: Tensor) -> Tensor:
    """Projected gradient steps on ½|X − CB|², each short enough to lower it, for all atoms at once.

    An atom that no code uses costs nothing to move, so it becomes one of the rows that are coded worst.
    """
    usage, targets = _code_products(x, codes, len(atoms))
    bounds = usage.abs().sum(dim=1, keepdim=True)  # diag(bounds) − CᵀC is positive semi-definite
    better, steps = atoms.double(), reciprocal(bounds)
    for _ in range(ATOM_STEPS):
        better = better + steps * (targets - usage @ better)
        better /= better.norm(dim=1, keepdim=True).clamp(min=1)
    unused = (bounds == 0).nonzero()[:, 0]
    better[unused] = unit_rows(x[errors.topk(len(unused)).indices]).double()
    return better.to(atoms.dtype)


def _code_products(x: Tensor, codes: Codes, K: int) -> tuple[Tensor, Tensor]:
    """CᵀC and CᵀX in float64, from the non-zero entries alone."""
    sizes = (codes.values != 0).sum(dim=1)
    usage = x.new_zeros(K * K, dtype=torch.float64)
    for size in sizes.unique().tolist():
        members = (sizes == size).nonzero()[:, 0]
        for chunk in chunks(len(members), max(size, 1) ** 2, x.device):
            words, values = (part[members[chunk], :size] for part in codes)
            pairs = words[:, :, None] * K + words[:, None, :]
            add_rows(usage, pairs.flatten(), (values[:, :, None].double() * values[:, None, :]).flatten())
    rows, places = codes.values.nonzero().unbind(1)
    offsets, order = Segments.by_key(codes.words[rows, places], K)
    weights = codes.values[rows, places][order]
    targets = embedding_bag(rows[order], x, offsets[:-1], per_sample_weights=weights, mode="sum")
    return usage.view(K, K), targets.double()
