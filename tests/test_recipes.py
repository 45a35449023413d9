import pytest

import gpuenc as ge
from gpuenc.io import schema
from gpuenc.recipes.catalog import recipe_text, shipped_recipes
from gpuenc.recipes.recipe import load_recipe


def settings(*estimators):
    return schema.describe(estimators, {})


@pytest.mark.parametrize(
    ("name", "features", "options"),
    [("fisher", "DenseSIFT", {}), ("fisher-kornia", "KorniaSIFT", {"engine": "faiss"})],
)
def test_shipped_recipes_are_the_documented_pipelines(name, features, options):
    if options:
        pytest.importorskip("faiss")
    encoder = ge.ImageEncoder(
        features=getattr(ge, features)(step=4, bin_sizes=[4, 6, 8]),
        max_side=300,
        pca=80,
        encoder=ge.FisherVector(n_components=256, pyramid=[[1, 1], [2, 2], [3, 1]], power=0.25, **options),
    )
    recipe = load_recipe(name)
    assert name in shipped_recipes()
    assert settings(recipe.encoder, recipe.classifier) == settings(encoder, ge.LinearSVC(C=10))


def test_a_copy_saved_on_windows_is_the_same_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text(recipe_text("fisher"), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(tmp_path / "mine.toml")).settings == load_recipe("fisher").settings


def test_overrides_take_toml_values_and_bare_words():
    overrides = ["pca=none", "features.bin_sizes = [5]", "features.class=KorniaSIFT", "classifier.C=1e-2"]
    recipe = load_recipe("fisher", [*overrides, "classifier.fit_intercept=False"], device="cpu")
    assert recipe.encoder.pca is None
    assert settings(recipe.encoder.features) == settings(ge.KorniaSIFT(step=4, bin_sizes=[5]))
    assert (recipe.classifier.C, recipe.classifier.fit_intercept) == (0.01, False)
    assert recipe.encoder.device == recipe.classifier.device == "cpu"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("encoder.k=3", "FisherVector has no parameter 'k'; it has .*n_components"),
        ("classifier.coef_=3", "no parameter 'coef_'"),
        ("feature.step=3", "'feature' is not a table .*features, encoder, classifier"),
        ("encoder.class=Fisher", "must be one of .*'FisherVector'"),
        ("encoder={n_components=2}", "needs a 'class'"),
        ("encoder.n_components=many", "n_components must be a whole number"),
        ("features.step=0", "step must be"),
        ("features=3", "features must be"),
        ("classifier.C=-1", "C must be"),
        ("classifier={class='PCA'}", "such as LinearSVC"),
        ("random_state=1", "--seed"),
        ("pca", "key=value"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(ValueError, match=f"recipe fisher: .*{message}"):
        load_recipe("fisher", [override])


def test_a_missing_or_broken_recipe_is_named(tmp_path):
    with pytest.raises(ValueError, match="one of fisher, fisher-kornia"):
        load_recipe("fischer")
    (tmp_path / "bad.toml").write_text("pca = 8\n[features")
    with pytest.raises(ValueError, match=r"bad\.toml: Expected '\]'"):
        load_recipe(str(tmp_path / "bad.toml"))
