"""Recipes, which are written for pictures, on descriptor files."""

from dataclasses import replace
from typing import Any

from sklearn.base import clone

from gpuenc.codebooks.pca import PCA
from gpuenc.features.stored import StoredFeatures, survey
from gpuenc.io import schema
from gpuenc.io.datasets import Dataset
from gpuenc.io.descriptor_files import POSITIONS_HELP, common_width
from gpuenc.jobs.monitor import Monitor
from gpuenc.recipes.recipe import Recipe


def adapted(recipe: Recipe, data: Dataset, monitor: Monitor) -> Recipe:
    """The recipe with stored descriptors as its features, and without the settings that those rule out."""
    if not data.holds_descriptors:
        return recipe
    headers = survey(data.items)
    width = common_width(headers)
    placed = all(header.has_positions for header in headers if 0 not in header.shape)
    encoder, *others = map(clone, getattr(recipe.encoder, "parts", [recipe.encoder]))
    changes = []
    if not isinstance(encoder.features, StoredFeatures):
        changes.append("its features are not used, since the items are descriptor files")
    if others:
        changes.append("only its first part is used, since there is one set of descriptors for each image")
    append_xy = getattr(encoder.features, "append_xy", False)
    if not placed and (dropped := _drop_pyramid(encoder.encoder) + ["append_xy"] * append_xy):
        changes.append(f"{' and '.join(dropped)} left out: not every file has {POSITIONS_HELP}")
    encoder.set_params(features=StoredFeatures(append_xy=append_xy and placed), max_side=None)
    setting = "pca__n_components" if isinstance(encoder.pca, PCA) else "pca"
    if (components := encoder.get_params()[setting] or 0) > width:
        encoder.set_params(**{setting: width})
        changes.append(f"the PCA keeps {width} components, not {components}: the descriptors have no more")
    for change in changes:
        monitor.warn(f"recipe {recipe.name}: {change}")
    settings = {name: recipe.settings[name] for name in ("reduce", "classifier") if name in recipe.settings}
    return replace(recipe, encoder=encoder, settings=schema.describe(encoder, {}) | settings)


def _drop_pyramid(encoder: Any) -> list[str]:
    if encoder is None or encoder.regions.cells == 1:
        return []
    encoder.set_params(pyramid=None, **({"levels": 0} if "levels" in encoder.get_params() else {}))
    return ["the pyramid"]
