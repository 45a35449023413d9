"""Codebooks that other libraries fitted, as checked arrays of our own."""

import math
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpuenc.arrays import as_float, as_shaped, to_numpy
from gpuenc.codebooks.mixture import Mixture

_WEIGHT_TOLERANCE = 1e-2  # weights that went through a text file have few digits


def mixture_arrays(mixture: Any) -> list[np.ndarray]:
    """(K,) weights, (K, D) means and (K, D) variances, from a fitted mixture or a tuple of those three."""
    if isinstance(mixture, BaseEstimator):
        mixture = _attributes(mixture)
    if not isinstance(mixture, tuple | list) or len(mixture) != 3:
        raise TypeError(
            f"expected a fitted GaussianMixture or (weights, means, variances), not {type(mixture).__name__}"
        )
    weights, means, variances = map(as_float, mixture)
    _check_layout(weights, means, variances, 0, "for VLFeat's D × K arrays, use from_vlfeat")
    checked = Mixture.checked(weights, means, variances, means)
    if abs((total := float(checked.weights.detach().sum())) - 1) > _WEIGHT_TOLERANCE:
        raise ValueError(f"the weights must sum to 1, not {total:g}")
    return [to_numpy(part).copy() for part in checked]


def from_columns(means: Any, covariances: Any, priors: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, means and variances in what `vl_gmm` returns."""
    weights, means, variances = map(as_float, (priors, means, covariances))
    if weights.ndim == 2 and 1 in weights.shape:  # MATLAB has no plain vectors
        weights = weights.flatten()
    _check_layout(weights, means, variances, 1, "for K × D arrays, use from_mixture")
    return weights, means.T, variances.T


def center_array(codebook: Any) -> np.ndarray:
    """(K, D) centres, from a fitted k-means of scikit-learn, faiss or gpuenc, or from an array."""
    if isinstance(codebook, BaseEstimator):
        check_is_fitted(codebook)
        if not hasattr(codebook, "cluster_centers_"):
            raise TypeError(f"expected a fitted KMeans or (K, D) centres, not {type(codebook).__name__}")
        codebook = codebook.cluster_centers_
    elif hasattr(codebook, "centroids"):
        codebook = codebook.centroids
        if codebook is None:
            raise ValueError("this faiss.Kmeans has no centroids yet: call its train first")
    centers = as_float(codebook)
    if centers.ndim != 2 or centers.numel() == 0:
        raise ValueError(f"the centres must be a matrix, not shape {tuple(centers.shape)}")
    return to_numpy(as_shaped("the codebook", centers, tuple(centers.shape), centers)).copy()


def is_spherical(codebook: Any) -> bool:
    """Whether a k-means of faiss or gpuenc was fitted by cosine."""
    in_faiss = getattr(getattr(codebook, "cp", None), "spherical", False)
    return in_faiss or getattr(codebook, "metric", None) == "cosine"


def deviation(codebook: Any) -> float | None:
    """The root-mean-square deviation of the training rows along one axis, where the k-means kept it."""
    if not (hasattr(codebook, "inertia_") and hasattr(codebook, "labels_")):
        return None
    return math.sqrt(codebook.inertia_ / (len(codebook.labels_) * codebook.cluster_centers_.shape[1])) or 1.0


def _attributes(model: Any) -> tuple[Any, Any, Any]:
    check_is_fitted(model)
    if not hasattr(model, "covariances_"):
        raise TypeError(f"expected a fitted GaussianMixture, not {type(model).__name__}")
    if hasattr(model, "weight_concentration_"):
        raise TypeError(
            "a BayesianGaussianMixture's posteriors are not those of its weights, means and covariances; "
            "to use those all the same, pass (weights_, means_, covariances_)"
        )
    kind, variances = getattr(model, "covariance_type", "diag"), model.covariances_
    if kind not in ("diag", "spherical"):
        raise ValueError(f"a Fisher vector needs covariance_type 'diag' or 'spherical', not {kind!r}")
    if kind == "spherical":
        variances = torch.as_tensor(variances)[:, None].expand(model.means_.shape)
    return model.weights_, model.means_, variances


def _check_layout(weights: Tensor, means: Tensor, variances: Tensor, axis: int, if_transposed: str) -> None:
    """The components must run along `axis`."""
    tables = weights.ndim == 1 and means.ndim == 2 and means.shape == variances.shape and means.numel() > 0
    if not tables or means.shape[axis] != len(weights):
        layout = "D × K" if axis else "K × D"
        raise ValueError(
            f"expected K weights with {layout} means and variances, "
            f"not weights of shape {tuple(weights.shape)}, "
            f"means of shape {tuple(means.shape)} and variances of shape {tuple(variances.shape)}"
            + (f": they are transposed; {if_transposed}" if tables and len(weights) in means.shape else "")
        )
