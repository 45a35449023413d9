"""Estimators as plain data: the one schema of recipes and of model headers.

An estimator is a table of its `class` and its parameters. A model's tables also hold the fitted
attributes, and point to arrays that are kept outside the JSON.
"""

import inspect
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor, nn

import gpuenc
from gpuenc.arrays import Device, to_numpy
from gpuenc.estimator import Estimator
from gpuenc.io.weights import AbsentModule, fingerprint
from gpuenc.parameters import check_choice

# The only classes that a file can name: the public estimators.
CLASS_NAMES = (*(name for name in dir(gpuenc) if name[0].isupper() and name != "Descriptors"), "Pipeline")

# These describe a machine, not a model. (`memory` is a Pipeline's cache folder.)
_LOCAL_PARAMETERS = ("device", "memory")


def describe(value: Any, arrays: dict[str, np.ndarray], name: str = "model") -> Any:
    """Turn `value` into data that JSON can hold, and add its arrays to `arrays` under names from `name`."""
    match value:
        case np.number() | np.bool_():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case nn.Module():  # its code cannot be stored
            return {"module": fingerprint(value)}
        case list():
            return [describe(part, arrays, f"{name}.{place}") for place, part in enumerate(value)]
        case tuple() | range():
            return {"tuple": describe(list(value), arrays, name)}
        case Mapping():  # as pairs, because JSON's keys are all text
            return {"mapping": describe([list(pair) for pair in value.items()], arrays, name)}
        case Tensor():
            return describe(to_numpy(value), arrays, name)
        case np.ndarray() if value.dtype.hasobject:
            return {"objects": describe(value.tolist(), arrays, name)}
        case np.ndarray() if value.dtype.kind in "biuf":
            arrays[name] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
            return {"array": name}
        case np.ndarray():  # text and dates, which safetensors can only hold as bytes
            arrays[name] = np.ascontiguousarray(value).view(np.uint8)
            return {"array": name, "dtype": value.dtype.str}
        case np.random.RandomState():
            return {"generator": describe(value.get_state(), arrays, name)}
        case BaseEstimator() if (kind := type(value).__name__) in CLASS_NAMES and type(value) is _class(kind):
            keys = [*parameters_of(_class(kind)), *filter(is_fitted_attribute, vars(value))]
            parts = {key: describe(getattr(value, key), arrays, f"{name}.{key}") for key in keys}
            return {"class": kind, **parts}
    raise TypeError(
        f"{name} is a {type(value).__module__}.{type(value).__name__}, which cannot be saved; "
        "a model holds gpuenc's estimators, alone or in a Pipeline"
    )


def build(data: Any, device: Device = "auto", arrays: dict[str, np.ndarray] | None = None) -> Any:
    """The inverse of `describe`. Without `arrays`, the data is a recipe, and holds no fitted state.

    Each array is taken out of `arrays`, so that a short header cannot multiply a large one.
    """
    match data:
        case None | int() | float() | str():  # most values, which need not try every pattern
            return data
        case list():
            return [build(part, device, arrays) for part in data]
        case {"class": kind, **table}:
            return _build_estimator(_class(kind), table, device, arrays)
        case {"tuple": list(parts)}:
            return tuple(build(parts, device, arrays))
        case {"mapping": list(pairs)}:
            return dict(build(pairs, device, arrays))
        case {"objects": list(parts)}:
            return np.array(build(parts, device, arrays), dtype=object)
        case {"array": name} if arrays is not None:
            array = arrays.pop(name)
            return array.view(data.get("dtype", array.dtype))
        case {"module": str(digest)} if arrays is not None:
            return AbsentModule(digest)
        case {"generator": state} if arrays is not None:
            return _generator(build(state, device, arrays))
        case dict():
            raise ValueError(f"the table {data} needs a 'class', one of {', '.join(CLASS_NAMES)}")
    return data


def _build_estimator(
    kind: type, table: dict[Any, Any], device: Device, arrays: dict[str, np.ndarray] | None
) -> Any:
    parameters = parameters_of(kind)
    for key in table:
        if key not in parameters and (arrays is None or not is_fitted_attribute(key)):
            raise ValueError(f"{kind.__name__} has no parameter {key!r}; it has {', '.join(parameters)}")
    values = {key: build(data, device, arrays) for key, data in table.items()}
    estimator = kind(**{key: values.pop(key) for key in parameters if key in values})
    vars(estimator).update(values)
    if isinstance(estimator, Estimator):
        estimator.device = device
    return estimator


def _generator(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _class(name: Any) -> type:
    check_choice("class", name, CLASS_NAMES)
    return Pipeline if name == "Pipeline" else getattr(gpuenc, name)


@cache
def parameters_of(kind: type) -> Mapping[str, Any]:
    """The parameters that a file may hold, with their defaults."""
    parameters = inspect.signature(kind).parameters
    return {name: parameters[name].default for name in parameters if name not in _LOCAL_PARAMETERS}


def is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
