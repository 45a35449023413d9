"""Turning a recipe and its overrides into estimators."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpuenc.arrays import Device, resolve_device
from gpuenc.codebooks.pca import PCA
from gpuenc.io import schema
from gpuenc.pipeline import ImageEncoder
from gpuenc.recipes.catalog import recipe_text


@dataclass(frozen=True)
class Recipe:
    """Unfitted estimators with checked settings, and the table that they were built from."""

    name: str
    settings: dict[str, Any]
    encoder: ImageEncoder
    reduce: PCA | None
    classifier: Any


def load_recipe(name: str, overrides: Iterable[str] = (), device: Device = "auto") -> Recipe:
    """Read a shipped recipe or a TOML file, and apply overrides such as "encoder.n_components=64".

    The file's top level is the table of an `ImageEncoder`, with two more tables: `reduce`, a PCA of
    the vectors, and `classifier`.
    """
    resolve_device(device)
    try:
        settings = tomllib.loads(recipe_text(name))
        for override in overrides:
            _apply(override, settings)
        return Recipe(name, settings, *_build(_with_nones(settings), device))
    except (ValueError, TypeError) as error:
        raise ValueError(f"recipe {name}: {error}") from error


def _apply(override: str, settings: dict[str, Any]) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise ValueError(f"--set takes key=value, not {override!r}")
    *parents, last = key.split(".")
    table = settings
    for parent in parents:
        tables = [name for name, value in table.items() if isinstance(value, dict)]
        if parent not in tables:
            raise ValueError(
                f"cannot set {key}: {parent!r} is not a table ({', '.join(tables) or 'none is'})"
            )
        table = table[parent]
    try:
        table[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a word whose quotes the shell took, or Python's spelling of a flag
        table[last] = {"True": True, "False": False}.get(text, text)


def _with_nones(value: Any) -> Any:
    """TOML has no null, so a recipe spells it "none"."""
    if isinstance(value, dict):
        return {key: _with_nones(part) for key, part in value.items()}
    return None if value in ("none", "None") else value


def _build(table: dict[str, Any], device: Device) -> tuple[ImageEncoder, PCA | None, Any]:
    if any("random_state" in part for part in (table, *table.values()) if isinstance(part, dict)):
        raise ValueError("random_state is set by --seed, not by a recipe")
    reduce, classifier = (schema.build(table.pop(name, None), device) for name in ("reduce", "classifier"))
    encoder = schema.build({"class": "ImageEncoder", **table}, device)
    if not isinstance(encoder, ImageEncoder):
        raise ValueError(f"the top level describes an ImageEncoder, not a {type(encoder).__name__}")
    encoder.check_parameters()
    if reduce is not None:
        if not isinstance(reduce, PCA):
            raise ValueError(f"reduce must be a table for the class PCA, not {reduce!r}")
        reduce.check_parameters()
    if classifier is not None:
        if not hasattr(classifier, "decision_function"):
            raise ValueError(f"classifier must be a table for a class such as LinearSVC, not {classifier!r}")
        classifier.check_parameters()
    return encoder, reduce, classifier
