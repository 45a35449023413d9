"""Whether a model's arrays fit each other and its settings. The compiled kernels take that on trust."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from gpuenc.arrays import MAX_MAGNITUDE
from gpuenc.estimator import Estimator
from gpuenc.io.schema import is_fitted_attribute, parameters_of
from gpuenc.parameters import check_flags, check_integer, check_number


class _Array(NamedTuple):
    """Floats within bounds. Axes of one name have one length, and a fitted attribute may give it."""

    axes: tuple[str, ...]
    low: float = -MAX_MAGNITUDE
    high: float = MAX_MAGNITUDE


_D = "n_features_in_"
_TINY, _HUGE = float(np.finfo(np.float64).smallest_subnormal), float(np.finfo(np.float64).max)
_INTERCEPT = _Array(("scores",), -_HUGE, _HUGE)

# What a fitted estimator holds, by the name of its class or of a base class.
_CONTENTS: dict[str, dict[str, _Array]] = {
    "PCA": {
        "mean_": _Array((_D,)),
        "components_": _Array(("n_components_", _D)),
        "explained_variance_": _Array(("n_components_",), 0, _HUGE),
    },
    "KMeans": {"cluster_centers_": _Array(("n_clusters", _D))},
    "GaussianMixture": {
        "weights_": _Array(("n_components",), 0, 1.01),
        "means_": _Array(("n_components", _D)),
        "covariances_": _Array(("n_components", _D), _TINY, _HUGE),
    },
    "FisherVector": {"mixture_.means_": _Array(("n_components", _D))},
    "KDNFisherVector": {"directions_": _Array(("n_components", _D))},
    "WordEncoder": {"kmeans_.cluster_centers_": _Array(("n_clusters", _D))},
    "MOP": {"scales_": _Array(("levels",))},
    "DictionaryLearning": {"components_": _Array(("n_components", _D), -1.01, 1.01)},
    "SparseCoding": {"dictionary_.components_": _Array(("n_components", _D))},
    "DictionaryPairClassifier": {
        "dictionaries_": _Array(("classes", "n_components", _D)),
        "projections_": _Array(("classes", "n_components", _D)),
    },
    "LinearSVC": {"intercept_": _INTERCEPT, "coef_": _Array(("scores", _D), -_HUGE, _HUGE)},
    "KernelSVC": {
        "intercept_": _INTERCEPT,
        "support_vectors_": _Array(("vectors", _D)),
        "dual_coef_": _Array(("scores", "vectors"), -_HUGE, _HUGE),
    },
}

# The classes that a fitted part may have, and those of the members of a list of parts.
_PARTS = {
    "mixture_": ("GaussianMixture",),
    "kmeans_": ("KMeans",),
    "dictionary_": ("DictionaryLearning",),
    "features_": ("LocalFeatures",),
    "encoder_": ("Encoder",),
    "pca_": ("PCA", "NoneType"),
}
_LISTS = {
    "parts_": ("ImageEncoder",),
    "encoders_": ("Encoder", "NoneType"),
    "pcas_": _PARTS["pca_"],
    "reductions_": _PARTS["pca_"],
}

# Settings that only `fit` reads, and checks. Users may have changed them since, so they keep no model shut.
_CODEBOOK = ("n_samples", "max_iter", "tol", "engine")
_FOR_FITTING = {
    "PCA": ("n_components",),
    "KMeans": ("init", "n_init", *_CODEBOOK),
    "GaussianMixture": ("variance_floor", *_CODEBOOK),
    "FisherVector": _CODEBOOK,
    "WordEncoder": _CODEBOOK,
    "LinearSVC": ("C", "tol", "max_iter", "fit_intercept", "class_weight"),
    "KernelSVC": ("C", "tol"),
    "ImageEncoder": ("features", "pca", "encoder", "n_samples"),
}


def estimators_in(value: Any, name: str = "model") -> Iterator[tuple[str, Any]]:
    """Every estimator within `value` with its dotted name, parts before the whole."""
    if isinstance(value, list | tuple):
        for place, part in enumerate(value):
            yield from estimators_in(part, f"{name}.{place}")
    elif isinstance(value, BaseEstimator):
        for key, part in vars(value).items():
            yield from estimators_in(part, f"{name}.{key}")
        yield name, value


def check_model(scratch: Any) -> None:
    """Raise a ValueError that names the part at fault. `scratch` is a copy that may be altered."""
    if not isinstance(scratch, BaseEstimator):
        raise ValueError(f"it holds a {type(scratch).__name__}, not an estimator")
    for _, estimator in estimators_in(scratch):
        _reset_unread(estimator)
    for name, estimator in estimators_in(scratch):
        try:
            _check(estimator)
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{name} is not a sound {type(estimator).__name__}: {error}") from error
    check_is_fitted(scratch)


def check_feature_width(encoder: Any, device: torch.device) -> None:
    """The link that `check_model` leaves out, since it takes running an `ImageEncoder`'s features."""
    width = encoder.features_.describe_batch([], device).values.shape[1]
    appended = 0 if encoder.pca_ else 2 * encoder.features_.append_xy
    _check_chain("features_", width, encoder.pca_ or encoder.encoder_, appended)


def _reset_unread(estimator: Any) -> None:
    """Give their defaults to the settings that applying the estimator never reads."""
    unread = {name for kind in _class_names(estimator) for name in _FOR_FITTING.get(kind, ())}
    if getattr(estimator, "assignment", None) != "soft":
        unread.add("sigma")
    for name, default in parameters_of(estimator.__class__).items():
        if name in unread:
            setattr(estimator, name, default)


def _check(estimator: Any) -> None:
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps]
        if not steps or not all(
            isinstance(step, BaseEstimator) or step in (None, "passthrough") for step in steps
        ):
            raise ValueError("its steps must be estimators")
        return
    if any(map(is_fitted_attribute, vars(estimator))):
        _check_parts(estimator)
        lengths = _check_arrays(estimator)
        for size in {"n_clusters", "n_components"} & lengths.keys():
            setattr(estimator, size, lengths[size])  # other settings must fit the codebook as it is
        _check_links(estimator)
    estimator.check_parameters()


def _check_parts(estimator: Estimator) -> None:
    for name, kinds in (_PARTS | _LISTS).items():
        if name not in vars(estimator):
            continue
        parts = getattr(estimator, name) if name in _LISTS else [getattr(estimator, name)]
        if not isinstance(parts, list) or not parts:
            raise ValueError(f"{name} must list its parts")
        for part in parts:
            if not set(kinds) & set(_class_names(part)):
                raise ValueError(f"{name} must hold a {kinds[0]}, not a {type(part).__name__}")
            if part is not None:
                check_is_fitted(part)


def _check_arrays(estimator: Any) -> dict[str, Any]:
    """Returns the lengths of their axes, by name."""
    lengths = {name: value for name, value in vars(estimator).items() if is_fitted_attribute(name)}
    if "Classifier" in _class_names(estimator):
        if not isinstance(classes := estimator.classes_, np.ndarray) or classes.ndim != 1 or len(classes) < 2:
            raise ValueError("classes_ must list at least two labels")
        check_flags(multilabel_=estimator.multilabel_)
        shared = len(classes) == 2 and not estimator.multilabel_
        lengths |= {"classes": len(classes), "scores": 1 if shared else len(classes)}
    for kind in reversed(_class_names(estimator)):
        for name, (axes, low, high) in _CONTENTS.get(kind, {}).items():
            array = attrgetter(name)(estimator)
            if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float64):
                raise ValueError(f"{name} must be an array of float32 or float64")
            for axis in filter(is_fitted_attribute, axes):
                check_integer(axis, getattr(estimator, axis))
            shape = tuple(map(lengths.setdefault, axes, array.shape))
            empty = array.size == 0 and "vectors" not in axes  # a loose `tol` leaves no support vector
            if array.ndim != len(axes) or array.shape != shape or empty:
                wanted = ", ".join(f"{axis} = {lengths.get(axis, 'any')}" for axis in axes)
                raise ValueError(f"{name} has shape {array.shape}, which does not fit {wanted}")
            if array.size and not low <= float(array.min()) <= float(array.max()) <= high:
                raise ValueError(f"{name} cannot have values from {array.min():g} to {array.max():g}")
    return lengths


def _check_links(estimator: Any) -> None:
    """What no single array shows: the numbers, and the widths along a chain of parts."""
    kinds = _class_names(estimator)
    if "PCA" in kinds:
        check_number("rounding_variance_", estimator.rounding_variance_, allow_zero=True)
    elif "WordEncoder" in kinds and estimator.sigma_ is not None:
        if not 0 < estimator.sigma_ <= 2 * MAX_MAGNITUDE:
            raise ValueError(f"sigma_ cannot be {estimator.sigma_}")
    elif "GaussianMixture" in kinds and not estimator.weights_.any():
        raise ValueError("weights_ cannot all be 0")
    elif "KDNFisherVector" in kinds and not estimator.directions_.any(axis=1).all():
        raise ValueError("directions_ cannot have a row of zeros")
    elif "MPP" in kinds:
        _check_chain(_D, estimator.n_features_in_, estimator.encoder_)
    elif "MOP" in kinds:
        levels = estimator.scales_, estimator.pcas_, estimator.encoders_, estimator.reductions_
        for _, pca, encoder, reduction in zip(*levels, strict=True):
            if encoder is None and (pca or reduction):
                raise ValueError("a level without an encoder cannot have a PCA")
            _check_chain(_D, estimator.n_features_in_, pca or encoder)
            if pca:
                _check_chain("a level's PCA", pca.n_components_, encoder)
            if reduction:
                _check_chain("a level's encoder", encoder.dimension, reduction)
    elif kinds[0] == "ImageEncoder":
        features, pca, encoder = estimator.features_, estimator.pca_, estimator.encoder_
        if pca:
            _check_chain("pca_", pca.n_components_, encoder, 2 * features.append_xy)


def _check_chain(source: str, width: int, taker: Any, appended: int = 0) -> None:
    check_integer(source, width)
    if taker is not None and width + appended != taker.n_features_in_:
        raise ValueError(
            f"{source} gives rows of width {width + appended}, "
            f"but the {type(taker).__name__} after it takes {taker.n_features_in_}"
        )


def _class_names(value: Any) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]
