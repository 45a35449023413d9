import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.recipes.recipe import load_recipe


@pytest.mark.parametrize(("name", "dimension"), [("spm", 21 * 8), ("llc", 21 * 8), ("vlad", 8 * 8 * 80)])
def test_recipe_learns_stripes_and_survives_saving(rng, tmp_path, name, dimension):
    y = np.arange(12) % 2
    stripes = [
        0.7 * np.sin(np.arange(48) / 2 + phase) ** 2 + rng.uniform(0, 0.3, (48, 48)) for phase in range(12)
    ]
    images = [image.T if upright else image for image, upright in zip(stripes, y, strict=True)]
    recipe = load_recipe(name, ["encoder.n_clusters=8"])
    model = make_pipeline(recipe.encoder.set_params(random_state=0), recipe.classifier).fit(images[:8], y[:8])
    ge.save(model, tmp_path / "model.safetensors")
    assert model[0].transform(images).shape == (12, dimension)
    assert model.score(images[:8], y[:8]) == 1
    loaded = ge.load(tmp_path / "model.safetensors")
    assert np.array_equal(loaded.decision_function(images), model.decision_function(images))
