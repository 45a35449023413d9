import json
import random
import warnings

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
        ("feature.step=3", "no setting 'feature'; it has features, .*reduce, classifier"),
        ("max_side.step=3", "cannot set max_side.step: max_side is 300, not a table"),
        ("features.bin_sizes.3=3", r"bin_sizes is a list, so give one of 0, 1, 2, \*, not '3'"),
        ("encoder={class=VLAD}", "is not TOML; quote it"),
        ("features.device=cpu", "--device"),
        ("reduce.class=KMeans", "for the class PCA"),
        ("classifier={class='Pipeline', steps=[]}", "such as LinearSVC"),
        ("classifier.class_weight.cat=heavy", r"class_weight\['cat'\] must be a number"),
        ("encoder.class=Fisher", "must be one of .*'FisherVector'"),
        ("encoder.engine={name='faiss'}", "table encoder.engine needs a 'class'"),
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
    with pytest.raises(ValueError, match=r"one of .*fisher, fisher-kornia"):
        load_recipe("fischer")
    (tmp_path / "bad.toml").write_text("pca = 8\n[features")
    with pytest.raises(ValueError, match=r"bad\.toml: Expected '\]'"):
        load_recipe(str(tmp_path / "bad.toml"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("pca = 8".encode("utf-16"), "not UTF-8"),
        ("pca = 8\n[encoder]\nclass = “VLAD”\n".encode(), r"line 3.*class = \\u201cVLAD"),
        (b"# nothing\n", "no settings"),
        (b"pca = " + b"[" * 5000, "nested too deeply"),
        (b"#" * 1_000_001, "more than 1,000,000 bytes"),
        (b"[classifier]\nC = 1", "table classifier needs a 'class'"),
        (b"parts = ['mine.toml']", "a part can name one of .*fisher"),
        (b"parts = ['vlad']\npca = 8", r"no setting 'pca'.*parts\.0\.pca"),
        (b"parts = ['vlad', {pca = 0}]", "part 1: pca must be"),
        (b"[[parts]]\nclassifier = 'LinearSVC'", r"parts\.0 has no setting 'classifier'"),
        (b"[[parts]]\nencoder = {class = 'VLAD', random_state = 1}", "--seed"),
        (b"parts = ['vlad']\nweights = [1, 2]", "each of the 1 parts"),
    ],
    ids=range(12),
)
def test_a_file_that_is_no_recipe_is_explained(tmp_path, content, message):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(ValueError, match=rf"mine\.toml.*{message}"):
        load_recipe(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["reduce.n_components=256", "reduce.whiten=true"],
        ["reduce=none", "reduce.whiten=true", "reduce.n_components=256"],
        ["reduce=256", "reduce.whiten=true"],
        ["reduce={n_components=256, whiten=true}"],
    ],
)
def test_a_reduction_can_be_added_to_a_recipe_without_one(overrides):
    assert settings(load_recipe("vlad", overrides).reduce) == settings(ge.PCA(256, whiten=True))


def test_whitening_the_descriptors_keeps_their_number_of_components():
    assert settings(load_recipe("vlad", ["pca.whiten=true"]).encoder.pca) == settings(ge.PCA(80, whiten=True))


PYRAMID = [[1, 1], [2, 2], [3, 1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("override", "encoder"),
    [
        ("encoder.class=KDNFisherVector", ge.KDNFisherVector(256, pyramid=PYRAMID, power=0.25)),
        ("encoder={n_components=2}", ge.FisherVector(2, pyramid=PYRAMID, power=0.25)),
        ("encoder={class='VLAD', n_clusters=3}", ge.VLAD(3)),
        ("encoder=VLAD", ge.VLAD()),
        ("encoder.pyramid.2.0=4", ge.FisherVector(256, pyramid=[[1, 1], [2, 2], [4, 1]], power=0.25)),
    ],
)
def test_an_encoder_can_be_swapped_or_changed(override, encoder):
    assert settings(load_recipe("fisher", [override]).encoder.encoder) == settings(encoder)


def test_a_new_class_names_the_settings_that_it_cannot_keep():
    with pytest.warns(UserWarning, match="VLAD does not take .*: n_components = 256$"):
        recipe = load_recipe("fisher", ["encoder.n_clusters=8", "encoder.class=VLAD"])
    assert settings(recipe.encoder.encoder) == settings(ge.VLAD(8, pyramid=PYRAMID, power=0.25))


def test_class_weights_are_a_table_whatever_the_labels():
    overrides = ["classifier.class_weight={class=2, device=3}", 'classifier.class_weight."St. Bernard"=0.5']
    weights = load_recipe("fisher", overrides).classifier.class_weight
    assert weights == {"class": 2, "device": 3, "St. Bernard": 0.5}


JOINED = """weights = [1, 0.5]

[[parts]]
recipe = "vlad"
encoder.n_clusters = 16

[[parts]]
pca = 32
features = { class = "DenseSIFT", step = 8 }
encoder = { class = "FisherVector", n_components = 4 }

[reduce]
whiten = true

[classifier]
class = "LinearSVC"
class_weight = { cat = 2 }
"""


@pytest.fixture
def joined(tmp_path):
    (tmp_path / "joined.toml").write_text(JOINED)
    return str(tmp_path / "joined.toml")


def test_parts_name_recipes_and_are_reached_by_number(joined):
    recipe = load_recipe(joined, ["parts.0.pca=64", "parts.*.features.step=6", "weights.1=2"])
    parts = [
        ge.ImageEncoder(
            ge.DenseSIFT(step=6, bin_sizes=[4, 6, 8]), pca=64, encoder=ge.VLAD(16, pyramid=PYRAMID, power=0.5)
        ),
        ge.ImageEncoder(ge.DenseSIFT(step=6), pca=32, encoder=ge.FisherVector(4)),
    ]
    assert settings(recipe.encoder) == settings(ge.ConcatenatedEncoder(parts, [1, 2]))


@pytest.mark.parametrize("override", ["parts=['vlad', 'llc']", "parts.1=llc", "parts.1.recipe=llc"])
def test_a_part_can_be_swapped_for_a_recipe(joined, override):
    assert settings(load_recipe(joined, [override]).encoder.parts[1]) == settings(load_recipe("llc").encoder)


VALUES = (
    *("0", "-1", "1.5", "nan", "inf", "1e400", "true", "1979-05-27", "1000000000000", "9" * 400),
    *("''", "'none'", "'PCA'", "'Pipeline'", "'vlad'", "[]", "[[]]", "[1, [2]]", "[[0, 1]]", "['a']", "[{}]"),
    *("{}", "{a = 1}", "{class = 3}", "{class = []}", "{class = 'KMeans'}", "{recipe = []}", "{parts = 1}"),
)


def mutated(text, generator):
    lines = text.splitlines()
    place, other = generator.randrange(len(lines)), generator.choice(lines)
    line, cut = lines[place], generator.randrange(len(lines[place]) + 1)
    lines[place] = generator.choice(
        [
            "",
            other,
            line[:cut],
            line[:cut] + generator.choice("[]{}.,='\"#\\\0é7") + line[cut + 1 :],
            *[f"{line.partition('=')[0]}= {generator.choice(VALUES)}"] * 4,
        ]
    )
    return "\n".join(lines)


@pytest.mark.parametrize("text", [JOINED, recipe_text("kdn-fisher"), recipe_text("spm")], ids=range(3))
def test_a_mutated_recipe_is_usable_or_refused_by_name(tmp_path, text):
    generator, path, refusals = random.Random(0), tmp_path / "mutant.toml", []
    keys = ("pca", "pca.whiten", "reduce", "encoder", "encoder.class", "parts", "parts.0", "parts.*.features")
    for attempt in range(400):
        path.write_text(mutated(text, generator) if attempt % 4 else text, encoding="utf-8")
        overrides = [] if attempt % 4 else [f"{generator.choice(keys)}={generator.choice(VALUES)}"]
        try:
            with warnings.catch_warnings(action="ignore"):
                recipe = load_recipe(str(path), overrides)
        except ValueError as error:
            refusals.append(str(error))
        else:  # `evaluate` writes the settings, and `fit` the estimators
            json.dumps([recipe.settings, settings(recipe.encoder, recipe.classifier)], allow_nan=False)
    assert 100 < len(refusals) < 390
    assert all(message.startswith(f"recipe {path}: ") and "\n" not in message for message in refusals)


def test_a_class_name_alone_serves_inside_an_estimator_too():
    fused = 'features={class="FusedFeatures", parts=["DenseSIFT"]}'
    model = load_recipe("mpp-cnn", ["encoder.encoder=VLAD", "encoder.encoder.n_clusters=8", fused]).encoder
    assert model.encoder.encoder.get_params() == ge.VLAD(8).get_params()
    assert [part.get_params() for part in model.features.parts] == [ge.DenseSIFT().get_params()]
