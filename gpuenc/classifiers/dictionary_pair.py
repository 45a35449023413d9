"""`DictionaryPairClassifier`: projective dictionary pair learning, with or without a Fisher term."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from gpuenc.arrays import Device, device_of, resolve_device, send, to_numpy
from gpuenc.classifiers.base import Classifier
from gpuenc.classifiers.dictionary_pair_training import Penalties, learn_pairs
from gpuenc.codebooks.lasso import sparse_codes
from gpuenc.normalize import unit_rows
from gpuenc.parameters import check_choice, check_integer, check_number
from gpuenc.products import product
from gpuenc.rows import Rows
from gpuenc.sampling import draw_seed

_SCORING_VALUES = 2**23


class DictionaryPairClassifier(Classifier):
    """DPL (Gu et al., 2014) and FDPL (Guo et al., 2017): the class that best rebuilds a sample wins.

    Each class learns a dictionary D and a projection P. With its samples X, its codes A and the other
    classes' samples Y as columns, it minimises |X − D A|² + tau |P X − A|² + lam |P Y|² + gamma |P|².
    Samples are scaled to unit length, in training and afterwards.

    Args:
        n_components: the atoms of each class.
        tau: how closely the projection must give the codes.
        lam: how little it may respond to other classes.
        gamma: its ridge penalty.
        mu: the weight of FDPL's Fisher term on the codes; 0 gives DPL.
        rule: 1 scores a sample y by −|y − D P y|². 2 also subtracts `code_weight` |a − P y|², where a is
            the class's part of y's lasso code over all atoms.
        code_weight: for rule 2.
        alpha: for rule 2, the lasso's weight in ½|y − D a|² + alpha |a|₁.
        max_iter: the rounds of training.
        random_state: seeds the first atoms.
        device: where to compute.

    Attributes:
        classes_: the sorted labels.
        dictionaries_: (classes, n_components, D) atoms of length at most 1, in the samples' type.
        projections_: (classes, n_components, D) rows of each P.
        objectives_: (max_iter,) the objective after each round, summed over the classes.
        n_iter_: the rounds that were run.
    """

    def __init__(
        self,
        n_components: int = 30,
        *,
        tau: float = 0.05,
        lam: float = 3e-3,
        gamma: float = 1e-4,
        mu: float = 0.0,
        rule: int = 1,
        code_weight: float = 0.05,
        alpha: float = 0.02,
        max_iter: int = 20,
        random_state: Any = 0,
        device: Device = "auto",
    ) -> None:
        self.n_components = n_components
        self.tau = tau
        self.lam = lam
        self.gamma = gamma
        self.mu = mu
        self.rule = rule
        self.code_weight = code_weight
        self.alpha = alpha
        self.max_iter = max_iter
        self.random_state = random_state
        self.device = device

    def check_parameters(self) -> None:
        for name in ("n_components", "max_iter"):
            check_integer(name, getattr(self, name))
        for name in ("tau", "gamma", "alpha"):
            check_number(name, getattr(self, name))
        for name in ("lam", "mu", "code_weight"):
            check_number(name, getattr(self, name), allow_zero=True)
        check_choice("rule", self.rule, (1, 2))

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (N, D) samples and their N labels."""
        self.check_parameters()
        device = resolve_device(self.device, X)
        rows = Rows(X, device_of(X) or torch.device("cpu")).whole().detach()
        labels = self._labels_to_fit(y, len(rows))
        penalties = Penalties(*map(float, (self.tau, self.lam, self.gamma, self.mu)))
        rng = np.random.default_rng(draw_seed(self.random_state))
        learned = learn_pairs(rows, labels.members, self.n_components, penalties, self.max_iter, rng, device)
        self.dictionaries_, self.projections_, self.objectives_ = map(to_numpy, learned)
        self.classes_, self.n_features_in_, self.n_iter_ = labels.classes, rows.shape[1], self.max_iter
        return self

    def _scores(self, rows: Tensor, device: torch.device) -> Tensor:
        self.check_parameters()
        dtype = torch.float64 if device.type == "cuda" else None  # out of reach of TF32 and autocast
        atoms, projections = send(self.dictionaries_, device, dtype), send(self.projections_, device, dtype)
        atom_grams = product(atoms, atoms.mT).double()
        size = max(_SCORING_VALUES // max(rows.shape[1], atoms.shape[:2].numel()), 1)
        samples = (
            unit_rows(send(chunk, device, torch.float64)).to(atoms.dtype) for chunk in rows.split(size)
        )
        errors = torch.cat([self._errors(chunk, atoms, projections, atom_grams) for chunk in samples])
        return errors[:, :1] - errors[:, 1:] if len(self.classes_) == 2 else -errors

    def _errors(self, samples: Tensor, atoms: Tensor, projections: Tensor, atom_grams: Tensor) -> Tensor:
        """(N, classes). The square is expanded, so that no sample is rebuilt once for each class."""

        def by_class(values: Tensor) -> Tensor:
            return values.double().unflatten(1, atoms.shape[:2]).transpose(0, 1)

        codes, overlaps = (by_class(product(samples, part.flatten(0, 1).T)) for part in (projections, atoms))
        errors = vecdot(product(codes, atom_grams) - 2 * overlaps, codes) + samples.any(dim=1)
        if self.rule == 2:  # only float32 reaches the lasso's fast bodies
            sparse = by_class(sparse_codes(samples.float(), atoms.flatten(0, 1).float(), self.alpha))
            errors += self.code_weight * (sparse - codes).square().sum(dim=2)
        return errors.T

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # subspaces cannot separate scikit-learn's blobs in a plane
        return tags
