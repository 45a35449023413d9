import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.cli import main
from tests.fixtures.pictures import TINY, stripes, write_classes

SETTINGS = [f"--set={override}" for override in TINY]


class Run(NamedTuple):
    status: int
    out: str
    err: str


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.fixture
def run(capsys):
    return lambda *arguments: Run(status_of(*arguments), *capsys.readouterr())


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """Each test runs in its own folder, beside photos/CLASS/N.png."""
    monkeypatch.chdir(tmp_path)
    return write_classes(Path("photos"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    assert status_of("fit", write_classes(root / "photos"), "-o", root / "model", *SETTINGS) == 0
    return root / "model"


@pytest.fixture
def no_work(monkeypatch):
    for name in ("fit", "transform_batches"):
        monkeypatch.setattr(ge.ImageEncoder, name, lambda *_, **__: pytest.fail("the long work began"))


def rows(text):
    return list(csv.DictReader(text.splitlines()))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def spoil(photos):
    (photos / "across/1.png").write_bytes(b"")
    (photos / "slanted/4.png").write_bytes((photos / "slanted/4.png").read_bytes()[:300])


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gpuenc", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "evaluate" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "sklearn", "PIL"}


def test_demo_is_far_above_chance(run):
    status, out, _ = run("demo")
    assert status == 0
    assert float(out.partition("Accuracy: ")[2].partition("%")[0]) > 90
    assert "images/s" in out
    assert "gpuenc evaluate" in out


def test_info_names_the_body_in_use(run):
    with ge.use_backend("torch"):
        status, out, _ = run("info", "--device", "cpu")
    assert status == 0
    assert ge.__version__ in out
    assert {line.split()[-1] for line in out.partition("Primitives\n")[2].splitlines()} == {"torch"}


def test_a_printed_recipe_can_be_compared_with_the_original(run, photos):
    assert [line.split()[0] for line in run("recipes").out.splitlines()] == sorted(
        path.stem for path in Path(ge.__file__).parent.glob("recipes/*.toml")
    )
    Path("mine.toml").write_text(run("recipes", "fisher").out)
    recipes = ["--recipe", "fisher", "--recipe", "mine.toml"]
    status, out, _ = run("evaluate", photos, *recipes, "--repeats", 2, "--json", "r.json", *SETTINGS)
    results = json.loads(Path("r.json").read_text())["results"]
    assert status == 0
    assert [line.split()[:2] for line in out.splitlines()[1:]] == [
        ["fisher", "100.0%"],
        ["mine.toml", "100.0%"],
    ]
    assert [(result["recipe"], result["mean_class_accuracy"]) for result in results] == [
        ("fisher", 1),
        ("mine.toml", 1),
    ]
    assert [(split["seed"], split["test_images"]) for split in results[0]["splits"]] == [(0, 9), (1, 9)]


def test_the_kornia_recipe_runs(run, photos):
    pytest.importorskip("faiss")
    status, out, _ = run("evaluate", photos, "--recipe", "fisher-kornia", *SETTINGS)
    assert (status, "100.0%" in out) == (0, True)


def test_the_seed_decides_the_model(run, photos, model):
    for seed in (0, 1):
        run("fit", photos, "-o", seed, "--seed", seed, *SETTINGS)
    assert model.read_bytes() == Path("0").read_bytes() != Path("1").read_bytes()


def test_a_flat_folder_gives_an_encoder_alone(run, photos):
    assert "no classifier" in run("fit", photos / "across", "-o", "m", *SETTINGS).out
    assert run("encode", "m", photos / "upright/0.png", "-o", "v.npy").status == 0
    assert ge.read_vectors("v.npy")[0] == ["0.png"]
    assert "error: the model has no classifier" in run("predict", "m", photos).err


@pytest.mark.parametrize("dropped", [[], ["slanted"]])
def test_predictions_are_the_models_own(run, photos, dropped):
    for name in dropped:
        shutil.rmtree(photos / name)
    run("fit", photos, "-o", "m", *SETTINGS)
    status, out, _ = run("predict", "m", photos)
    scores = ge.load("m").decision_function([photos / row["id"] for row in rows(out)])
    assert status == 0
    assert all(row["id"].startswith(row["label"]) for row in rows(out))
    assert_allclose(
        [float(row["score"]) for row in rows(out)], abs(scores) if dropped else scores.max(axis=1), atol=1e-4
    )
    run("predict", "m", photos, "-o", "p.csv")
    assert Path("p.csv").read_text() == out


@pytest.mark.parametrize("bare", [False, True])
def test_encode_applies_every_step_but_the_classifier(run, photos, model, bare):
    paths = sorted(photos.glob("*/*"))
    start = [ge.DenseSIFT(append_xy=True), ge.FisherVector(1)] if bare else [ge.load(model)[0]]
    steps = make_pipeline(*start, ge.PCA(3), ge.LinearSVC()).fit(paths, [path.parent.name for path in paths])
    ge.save(steps, "m")
    run("encode", "m", photos, "-o", "v.npy")
    assert_allclose(ge.read_vectors("v.npy")[1], steps[:-1].transform(paths), atol=1e-4)


def test_a_model_that_does_not_take_images_is_refused(run, photos):
    ge.save(ge.PCA(1).fit(np.eye(3)), "m")
    status, _, err = run("encode", "m", photos, "-o", "v.npy")
    assert (status, "it starts with a PCA" in err) == (1, True)


def test_encode_skips_bad_files_and_keeps_ids_aligned(run, photos, model):
    spoil(photos)
    status, _, err = run("encode", model, photos, "-o", "v.npy")
    ids, vectors = ge.read_vectors("v.npy")
    assert (status, len(ids)) == (3, 16)
    assert "skipped across/1.png: the file is empty" in err
    assert "skipped slanted/4.png: the picture cannot be read" in err
    assert_allclose(vectors, ge.load(model)[0].transform([photos / item for item in ids]), atol=1e-5)


def test_fit_and_predict_skip_bad_files_and_keep_labels_aligned(run, photos):
    spoil(photos)
    status, _, err = run("fit", photos, "-o", "m", *SETTINGS)
    assert (status, err.count("skipped across/1.png")) == (3, 1)
    status, out, _ = run("predict", "m", photos)
    assert (status, len(rows(out))) == (3, 16)
    assert all(row["id"].startswith(row["label"]) for row in rows(out))


def test_evaluate_skips_bad_files(run, photos):
    spoil(photos)
    status, out, _ = run("evaluate", photos, "--repeats", 3, "--json", "r.json", *SETTINGS)
    assert (status, "100.0%" in out) == (3, True)
    assert set(json.loads(Path("r.json").read_text())["skipped"]) == {"across/1.png", "slanted/4.png"}


def test_a_tiny_picture_is_named_in_a_plain_warning(run, photos, model):
    Image.fromarray(stripes(0, 0, side=8)).save(photos / "across/tiny.png")
    status, _, err = run("encode", model, photos, "-o", "v.npy")
    ids, vectors = ge.read_vectors("v.npy")
    assert status == 0
    assert any(line.startswith("warning: ") and "tiny.png" in line for line in err.splitlines())
    assert [item for item, vector in zip(ids, vectors, strict=True) if not vector.any()] == [
        "across/tiny.png"
    ]


def test_a_class_with_nothing_left_to_test_is_named_and_not_scored(run, photos):
    (photos / "across/0.png").unlink()
    (photos / "empty").mkdir()
    status, _, err = run("evaluate", photos, "--train-per-class", 5, "--json", "r.json", *SETTINGS)
    assert (status, "no score: across (5)" in err) == (0, True)
    assert json.loads(Path("r.json").read_text())["results"][0]["class_accuracy"] == {
        "slanted": 1,
        "upright": 1,
    }


def test_names_stay_text(run, photos):
    (photos / "across").rename(photos / "=1+1")
    (photos / "upright").rename(photos / "[red]<b>\x1b[2J")
    (photos / "slanted/[bold]:smile:\x1b[2J.png").touch()
    assert r"skipped slanted/[bold]:smile:\x1b[2J.png" in run("fit", photos, "-o", "m", *SETTINGS).err
    predictions = rows(run("predict", "m", photos).out)
    assert {row["label"] for row in predictions} == {"'=1+1", r"[red]<b>\x1b[2J", "slanted"}
    assert predictions[0]["id"] == "'=1+1/0.png"


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate nowhere", "nowhere: No such file"),
        ("evaluate photos/across", "no labels"),
        ("evaluate photos --train-per-class 7", "across (6)"),
        ("evaluate photos --json no/r.json", "cannot write no/r.json"),
        ("evaluate photos --recipe fisher --recipe fischer", "no recipe 'fischer'"),
        ("evaluate photos --set classifier=none", "no [classifier]"),
        ("evaluate photos --report no/r.html", "cannot write no/r.html"),
        ("evaluate photos --report photos/across/0.png", "one of the inputs"),
        ("evaluate photos --report r --json ./r", "cannot both write"),
        ("evaluate photos --test photos", "every test image is also a training image"),
        ("evaluate photos --test photos/across", "the test images have no labels"),
        ("evaluate photos --choose-c --train-per-class 1", "at least two training images"),
        ("evaluate photos --choose-c --recipe fdpl", "needs a classifier that has a C"),
        ("fit photos -o m --multi-label commas", "multi_label must be one of"),
        ("evaluate photos --device tpu", "device must be"),
        ("fit photos -o m --set classifier.C=0", "C must be"),
        ("fit photos -o photos/across/0.png", "one of the inputs"),
        ("fit photos -o photos", "folder"),
        ("encode model photos -o v.txt", "must end in .npy"),
        ("encode photos/across/0.png photos -o v.npy", "not a gpuenc model"),
        ("predict model photos -o model", "one of the inputs"),
        ("predict photos m.safetensors", "m.safetensors, must come first: gpuenc predict MODEL DATA"),
        ("encode photos m.safetensors -o v/", "must come first"),
        ("search v.npy m.safetensors photos", "must come first"),
        ("search model photos/across/0.png v.npy", "gpuenc search MODEL VECTORS QUERY"),
        ("predict nothing photos", "nothing: No such file"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(run, model, command, message):
    shutil.copy(model, "model")
    before = files()
    status, out, err = run(*command.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert err.startswith("error: ")
    assert message in err
    assert files() == before


def full_disk():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (full_disk, 1),
        (lambda: signal.default_int_handler(signal.SIGINT, None), 130),  # a background job ignores the signal
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
    ],
)
def test_a_stopped_command_keeps_the_good_output(run, photos, model, monkeypatch, fault, status):
    def stopping(*_, **__):
        yield np.arange(2), np.ones((2, 4), np.float32)
        fault()

    run("encode", model, photos, "-o", "v.npy")
    before = files()
    monkeypatch.setattr(ge.ImageEncoder, "transform_batches", stopping)
    assert run("encode", model, photos, "-o", "v.npy").status == status
    assert files() == before


@pytest.mark.parametrize("command", ["encode", "predict"])
def test_a_command_that_can_read_nothing_fails(run, model, command):
    Path("bad.jpg").touch()
    assert run(command, model, "bad.jpg", "-o", "out.npy").status == 1
    assert not Path("out.npy").exists()


def test_a_recipe_can_reduce_the_vectors_to_as_many_components_as_they_span(run, photos):
    assert (
        run("fit", photos, "-o", "m", *SETTINGS, '--set=reduce={class="PCA", n_components=3000}').status == 0
    )
    assert run("encode", "m", photos, "-o", "v.npy").status == 0
    ids, vectors = ge.read_vectors("v.npy")
    assert vectors.shape[1] == ge.load("m")[1].n_components_ < len(ids)


@pytest.mark.parametrize("command", ["fit photos -o m", "evaluate photos"])
def test_one_picture_in_two_classes_is_named(run, photos, command):
    shutil.copy(photos / "across/0.png", photos / "upright/misfiled.png")
    shutil.copy(photos / "across/1.png", photos / "across/twin.png")
    status, _, err = run(*command.split(), *SETTINGS)
    assert status == 0
    assert "copies with different labels: across/0.png = upright/misfiled.png\n" in err


def test_predict_takes_the_files_that_a_shell_spells_out(run, model):
    paths = ["photos/across/0.png", "photos/upright/0.png"]
    status, out, err = run("predict", model, *paths, "gone.png")
    assert [(row["id"], row["label"]) for row in rows(out)] == [(path, path.split("/")[1]) for path in paths]
    assert (status, "skipped gone.png" in err) == (3, True)


def test_one_image_is_not_a_plural(run, model):
    _, out, err = run("predict", model, "photos/across/0.png", "-o", "labels.csv")
    assert (out, "Classifying 1 image " in err) == ("Wrote labels.csv: 1 prediction\n", True)
