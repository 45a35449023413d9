"""The commands on descriptor files and tar shards."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.stored import adapted
from gpuenc.recipes.catalog import shipped_recipes
from gpuenc.recipes.recipe import load_recipe
from tests.fixtures.descriptors import (
    CLASSES,
    WIDTH,
    WRITERS,
    descriptor_set,
    write_hloc,
    write_sets,
    write_tar,
)
from tests.references import SAME, distance
from tests.test_cli import SETTINGS, photos, rows, run  # noqa: F401 (fixtures)

# ruff: noqa: F811

FEW_WORDS = "--recipe=vlad", "--set=encoder.n_clusters=2"


@pytest.fixture
def sets():
    return write_sets(Path("sets"))


@pytest.fixture
def vlad(sets):
    ge.save(encoder := ge.VLAD(2, random_state=0).fit(list(sets.values())), "vlad")
    return encoder


def test_fit_and_predict_say_what_the_recipe_gave_up(run, sets):
    status, _, err = run("fit", "sets", "-o", "m", *FEW_WORDS)
    assert status == 0
    for change in ("features are not used", "without the pyramid", f"keeps {WIDTH} components, not 80"):
        assert change in err
    labels = [name.partition("/")[0] for name in sets]
    assert [(row["id"], row["label"]) for row in rows(run("predict", "m", "sets").out)] == list(
        zip(sets, labels, strict=True)
    )
    assert ge.load("m").predict(list(sets.values())).tolist() == labels


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_every_recipe_adapts(recipe, sets):
    encoder = adapted(load_recipe(recipe), ge.read_dataset("sets"), Monitor()).encoder
    encoder.check_parameters()
    assert isinstance(encoder.features, ge.StoredFeatures)
    assert encoder.encoder.regions.count == 1
    assert (getattr(encoder.pca, "n_components", encoder.pca) or 0) <= WIDTH


def test_evaluate_reports_the_settings_that_ran(run, sets):
    assert run("evaluate", "sets", "--recipe=spm", "--set=encoder.n_clusters=9", "--json=r.json").status == 0
    (result,) = json.loads(Path("r.json").read_text())["results"]
    assert result["mean_class_accuracy"] == 1
    assert (result["settings"]["features"]["class"], result["settings"]["encoder"]["levels"]) == (
        "StoredFeatures",
        0,
    )


def test_a_bare_encoder_takes_every_format_in_one_folder(run, vlad, sets):
    Path("mixed").mkdir()
    given = dict(zip(sorted(WRITERS), sets.values(), strict=False))
    for kind, values in given.items():
        WRITERS[kind](Path("mixed", kind), values)
    for _ in range(2):  # the first run's output is no item of the second
        assert run("encode", "vlad", "mixed", "-o", "mixed/v.npy").status == 0
    ids, vectors = ge.read_vectors("mixed/v.npy")
    assert ids == list(given)
    assert distance(vectors, vlad.transform(list(given.values()))) < SAME


def test_a_pipeline_on_descriptors_takes_an_hloc_file(run, rng):
    sets = {f"{label}/{seed}.jpg": descriptor_set(label, seed) for label in CLASSES for seed in range(3)}
    keypoints = {name: rng.integers([640, 480], size=(len(x), 2)) for name, x in sets.items()}
    write_hloc("feats.h5", sets, keypoints)
    batch = ge.Descriptors.from_list(
        list(sets.values()), [(xy + 0.5) / [640, 480] for xy in keypoints.values()]
    )
    model = make_pipeline(ge.PCA(5), ge.FisherVector(1, pyramid=[(1, 1), (2, 2)]), ge.LinearSVC())
    ge.save(model.fit(batch, np.repeat(CLASSES, 3)), "m")
    assert run("encode", "m", "feats.h5", "-o", "v.npy").status == 0
    assert distance(ge.read_vectors("v.npy")[1], model[:-1].transform(batch)) < SAME
    assert [row["label"] for row in rows(run("predict", "m", "feats.h5").out)] == np.repeat(
        CLASSES, 3
    ).tolist()
    assert "pyramid" not in run("fit", "feats.h5", "-o", "kept", *FEW_WORDS).err
    assert ge.load("kept")[0].encoder_.regions.count == 8

    np.save("bare.npy", descriptor_set("left", 0))
    assert "skipped bare.npy: the model needs positions" in run("predict", "m", "bare.npy").err


def test_bad_files_are_named_and_the_rest_are_done(run, vlad, sets):
    Path("sets/left/0.plain.npy").write_bytes(Path("sets/left/0.plain.npy").read_bytes()[:500])
    np.save("sets/left/1.plain.npy", np.full((3, WIDTH), np.nan))
    np.save("sets/middle/2.plain.npy", np.ones((30, 7)))
    np.save("sets/right/3.plain.npy", np.array([]))
    sets["right/3.plain.npy"] = np.empty((0, WIDTH))
    status, _, err = run("encode", "vlad", "sets", "-o", "v.npy")
    ids, vectors = ge.read_vectors("v.npy")
    assert (status, len(ids)) == (3, 15)
    assert "skipped left/0.plain.npy: the descriptors cannot be read" in err
    assert "skipped left/1.plain.npy: descriptor 0 holds NaN" in err
    assert f"skipped middle/2.plain.npy: the descriptors have shape (30, 7), not (N, {WIDTH})" in err
    assert "without any descriptor, so encoded as zeros: sets/right/3.plain.npy" in err
    assert distance(vectors, vlad.transform([sets[name] for name in ids])) < SAME
    assert run("evaluate", "sets", *FEW_WORDS).status == 3


def test_the_options_reach_every_command(run):
    for label in CLASSES:
        Path("square", label).mkdir(parents=True)
        for seed in range(4):
            np.savez(f"square/{label}/{seed}", a=descriptor_set(label, seed, WIDTH).T, b=np.eye(WIDTH))
    commands = [["fit", "-o", "m", *FEW_WORDS], ["evaluate", *FEW_WORDS], ["predict", "m"]]
    for command in [*commands, ["encode", "m", "-o", "v.npy"]]:
        for options, missing in [([], "--key"), (["--key=a"], "--layout")]:
            status, _, err = run(*command, "square", *options)
            assert (status, missing in err) == (1, True)
        assert run(*command, "square", "--key=a", "--layout=columns").status == 0


def test_a_model_for_the_other_kind_of_item_is_refused(run, photos, vlad):
    run("fit", photos, "-o", "m", *SETTINGS)
    for model, data, message in [("m", "sets", "takes pictures"), ("vlad", photos, "takes descriptor files")]:
        status, _, err = run("encode", model, data, "-o", "v.npy")
        assert (status, len(err.splitlines()), message in err) == (1, 1, True)


def test_a_list_may_name_descriptor_files(run, vlad, sets):
    Path("list.csv").write_text("path\nsets/left/2.plain.npy\nsets/left/1.plain.npy\nphotos/across/0.png")
    status, _, err = run("encode", "vlad", "list.csv", "-o", "v.npy")
    assert (status, "skipped photos/across/0.png" in err) == (3, True)
    assert distance(ge.read_vectors("v.npy")[1], vlad.transform(list(sets.values())[1:3])) < SAME


def test_shards_give_the_model_and_vectors_of_their_folder(run, photos):
    Path("shards").mkdir()
    for folder in photos.iterdir():
        pictures = [(path.name, path.read_bytes()) for path in sorted(folder.iterdir())]
        labels = [(name.replace("png", "cls"), folder.name.encode()) for name, _ in pictures]
        write_tar(f"shards/{folder.name}.tar", pictures + labels)
    for data in ("photos", "shards"):
        assert run("fit", data, "-o", f"{data}.model", *SETTINGS).status == 0
    assert Path("photos.model").read_bytes() == Path("shards.model").read_bytes()
    assert "one of the inputs" in run("predict", "photos.model", "shards", "-o", "shards/across.tar").err

    Path("shards/slanted.tar").write_bytes(Path("shards/slanted.tar").read_bytes()[:8000])
    for command in (["predict", "photos.model"], ["fit", "-o", "m", *SETTINGS], ["evaluate", *SETTINGS]):
        status, _, err = run(*command, "shards")
        assert (status, "skipped slanted.tar: the tar is cut short" in err) == (3, True)
