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
    first, *others = map(clone, getattr(recipe.encoder, "parts", [recipe.encoder]))
    changes = [
        others and "only its first part is used: each image has one set of descriptors",
        _read_files(first),
        _drop_scales(first),
        not placed and _drop_positions(first),
        _narrow_pca(first, width),
    ]
    for change in filter(None, changes):
        monitor.warn(f"recipe {recipe.name}: {change}")
    later_steps = {
        name: recipe.settings[name] for name in ("reduce", "classifier") if name in recipe.settings
    }
    return replace(recipe, encoder=first, settings=schema.describe(first, {}) | later_steps)


# Each of these alters an ImageEncoder where that is needed, and then says what it did.


def _read_files(model: Any) -> str | None:
    features, model.max_side = model.features, None
    if isinstance(features, StoredFeatures):
        return None
    model.features = StoredFeatures(append_xy=getattr(features, "append_xy", False))
    return "its features are not used: the items are descriptor files"


def _drop_scales(model: Any) -> str | None:
    """An encoder that applies another one to each scale gives way to that one."""
    outer = model.encoder
    if not hasattr(outer, "encoder"):
        return None
    model.set_params(encoder=outer.encoder, pca=model.pca or getattr(outer, "pca", None))
    if hasattr(model.encoder, "improved"):
        model.encoder.improved = True  # the outer encoder did the normalising
    return f"{type(outer).__name__} is left out, and its encoder takes all rows: the files give no scales"


def _drop_positions(model: Any) -> str | None:
    dropped = ["append_xy"] if model.features.append_xy else []
    model.features.append_xy = False
    if (encoder := model.encoder) is not None and encoder.regions.cells > 1:
        encoder.set_params(pyramid=None, **({"levels": 0} if hasattr(encoder, "levels") else {}))
        dropped.append("the pyramid")
    return (
        f"it runs without {' and '.join(dropped)}: not every file has {POSITIONS_HELP}" if dropped else None
    )


def _narrow_pca(model: Any, width: int) -> str | None:
    setting = "pca__n_components" if isinstance(model.pca, PCA) else "pca"
    if (components := model.get_params()[setting] or 0) <= width:
        return None
    model.set_params(**{setting: width})
    return f"the PCA keeps {width} components, not {components}: the descriptors have no more"
