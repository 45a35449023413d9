"""Turning a recipe and its overrides into estimators."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpuenc.arrays import Device, resolve_device
from gpuenc.codebooks.pca import PCA
from gpuenc.estimator import Estimator
from gpuenc.io import schema
from gpuenc.pipeline import ImageEncoder
from gpuenc.recipes.catalog import recipe_text
from gpuenc.recipes.tables import LATER_STEPS, NONES, Table, expanded, override, parameters_of, parse

COSTS = [0.1, 1, 10, 100, 1000]  # for vectors of unit length or sum, as the encoders give

_MAPPINGS = ("class_weight",)  # parameters whose table is a dict, not an estimator
_OPTIONS = {"random_state": "--seed", "seed": "--seed", "device": "--device"}


@dataclass(frozen=True)
class Recipe:
    """Unfitted estimators with checked settings, and the table that they were built from."""

    name: str
    settings: Table
    encoder: ImageEncoder
    reduce: PCA | None
    classifier: Any


def load_recipe(
    name: str, overrides: Iterable[str] = (), device: Device = "auto", choose_c: bool = False
) -> Recipe:
    """Read a shipped recipe or a TOML file, and apply overrides such as "encoder.n_components=64".

    The file's top level is the table of an `ImageEncoder`, or with `parts` of a `ConcatenatedEncoder`.
    It may have two more tables: `reduce`, a PCA of the vectors, and `classifier`.
    `choose_c` gives the classifier a list of C to cross-validate, unless it has one.
    """
    resolve_device(device)
    text = recipe_text(name)
    try:
        settings = expanded(parse(text))
        for assignment in overrides:
            settings = override(settings, assignment)
        encoder, reduce, classifier = _build(settings, device)
        if choose_c and not hasattr(classifier, "C"):
            raise ValueError("--choose-c needs a classifier that has a C: LinearSVC or KernelSVC")
        if choose_c and not isinstance(classifier.C, list):
            classifier.C, settings = COSTS, override(settings, f"classifier.C={COSTS}")
        return Recipe(name, settings, encoder, reduce, classifier)
    except RecursionError as error:
        raise ValueError(f"recipe {name}: its tables or lists are nested too deeply") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"recipe {name}: {error}") from error


def _build(settings: Table, device: Device) -> tuple[ImageEncoder, PCA | None, Any]:
    table = _in_schema(_with_class(settings, "", LATER_STEPS), "")
    reduce, classifier = (schema.build(table.pop(name, None), device) for name in LATER_STEPS)
    encoder = schema.build(table, device)
    if not isinstance(encoder, ImageEncoder):
        raise ValueError(f"the top level describes an ImageEncoder, not a {type(encoder).__name__}")
    if not isinstance(reduce, PCA | None):
        raise ValueError(f"reduce must be a table for the class PCA, not {reduce!r}")
    classifies = isinstance(classifier, Estimator) and hasattr(classifier, "decision_function")
    if classifier is not None and not classifies:
        raise ValueError(f"classifier must be a table for a class such as LinearSVC, not {classifier!r}")
    for step in (encoder, reduce, classifier):
        if step is not None:
            step.check_parameters()
    return encoder, reduce, classifier


def _with_class(table: Table, path: str, extras: tuple[str, ...] = ()) -> Table:
    """The table of an image encoder, whose class goes without saying, once its keys are known to fit."""
    table = {"class": "ConcatenatedEncoder" if "parts" in table else "ImageEncoder", **table}
    known = [key for key in parameters_of(table["class"]) if key not in _OPTIONS]
    for key in table:
        if known and key not in ("class", *known, *extras, *_OPTIONS):
            where = path.rstrip(".") or "the top level"
            hint = f"; for a part's own, use parts.0.{key} or parts.*.{key}" if "parts" in known else ""
            raise ValueError(f"{where} has no setting {key!r}; it has {', '.join([*known, *extras])}{hint}")
    if isinstance(table.get("parts"), list):
        table["parts"] = [
            _with_class(part, f"{path}parts.{place}.") if isinstance(part, dict) else part
            for place, part in enumerate(table["parts"])
        ]
    return table


def _in_schema(value: Any, path: str) -> Any:
    """A recipe's value as a model's header spells it."""
    if isinstance(value, list):
        return [_in_schema(part, f"{path}{place}.") for place, part in enumerate(value)]
    if not isinstance(value, dict):
        return None if value in NONES else value
    if path.rstrip(".").rpartition(".")[2] in _MAPPINGS:
        return {"mapping": [list(pair) for pair in value.items()]}
    for key, option in _OPTIONS.items():
        if key in value:
            raise ValueError(f"{key} is set by {option}, not by a recipe")
    if "class" not in value:
        raise ValueError(
            f"the table {path.rstrip('.')} needs a 'class', one of {', '.join(schema.CLASS_NAMES)}"
        )
    return {key: _in_schema(part, f"{path}{key}.") for key, part in value.items()}
