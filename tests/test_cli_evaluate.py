"""Fixed splits, several labels, choosing C and the report, from the command line."""

import json
import shlex
import shutil
from html.parser import HTMLParser
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import gpuenc as ge
from tests.fixtures.pictures import ANGLES, stripes
from tests.jobs.test_evaluate import spy
from tests.test_cli import SETTINGS, photos, rows, run  # noqa: F401 (fixtures)

# ruff: noqa: F811 (imported fixtures)


class Page(HTMLParser):
    def __init__(self, path="r.html"):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


def result():
    return json.loads(Path("r.json").read_text())["results"][0]


def write_list(photos, names):
    """Picture N of each class is in the split `names[N]`."""
    lines = [f"{path},{path.parent.name},{names[int(path.stem)]}" for path in photos.glob("*/*")]
    Path("list.csv").write_text("\n".join(["path,label,split", *lines]))


@pytest.fixture
def folders(photos):
    for path in photos.glob("*/*"):
        folder = Path("parts", "train" if int(path.stem) < 4 else "test", path.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{int(path.stem) % 4}.png")  # both parts use the same names


@pytest.fixture
def fitted_on(monkeypatch):
    seen = []
    spy(monkeypatch, ge.ImageEncoder, "fit", lambda items: seen.append([Path(i).read_bytes() for i in items]))
    return seen


@pytest.mark.usefixtures("folders")
@pytest.mark.parametrize(
    "data", ["list.csv", "parts", "parts/train --test parts/test", "parts --test list.csv"]
)
def test_a_fixed_split_is_followed_in_every_form(run, photos, fitted_on, data):
    write_list(photos, ["train", "Train", "training", "TRAIN", "test", "Test"])
    assert run("evaluate", *data.split(), "--json=r.json", "--choose-c", *SETTINGS).status == 0
    assert run("fit", data.split()[0], "-o", "m", "--choose-c", *SETTINGS).status == 0
    assert fitted_on == [[path.read_bytes() for path in sorted(photos.glob("*/[0-3].png"))]] * 2
    (split,) = result()["splits"]
    assert (split["train_images"], split["test_images"], result()["mean_class_accuracy"]) == (12, 6, 1)
    assert [trial["score"] for trial in split["cross_validation"]] == ge.load("m")[-1].cv_scores_.tolist()
    assert split["C"] == ge.load("m")[-1].C_ == 1000


def test_a_fixed_split_can_be_thinned_or_ignored(run, photos, fitted_on):
    write_list(photos, ["train", "train", "train", "trian", "val", "val"])
    status, _, err = run("evaluate", "list.csv", "--train-per-class=2", "--repeats=2", *SETTINGS)
    assert (status, "validation images are tested" in err, "left out: 'trian' (3)" in err) == (0, True, True)
    assert fitted_on[0] != fitted_on[1]
    assert {*fitted_on[0], *fitted_on[1]} <= {path.read_bytes() for path in photos.glob("*/[0-2].png")}
    write_list(photos, ["train"] * 5 + ["later"])
    assert "--ignore-split" in run("evaluate", "list.csv", *SETTINGS).err
    write_list(photos, ["tr", "te"] * 3)
    for command in (["evaluate"], ["fit", "-o", "m"]):
        assert "no images for 'train'" in run(*command, "list.csv", *SETTINGS).err
        assert run(*command, "list.csv", "--ignore-split", *SETTINGS).status == 0
    assert list(map(len, fitted_on)) == [6, 6, 9, 18]


@pytest.mark.parametrize("names", ["012345", [""] * 6, ["train"] * 6, ["test"] * 6])
def test_a_split_column_that_parts_nothing_is_passed_over(run, photos, fitted_on, names):
    write_list(photos, names)
    status, _, err = run("evaluate", "list.csv", *SETTINGS)
    assert (status, "the split column is not used" in err) == (0, True)
    status, _, err = run("fit", "list.csv", "-o", "m", *SETTINGS)
    assert (status, "the split column is not used" in err) == (0, names[0] != "train")
    assert list(map(len, fitted_on)) == [9, 18]


@pytest.mark.usefixtures("folders")
def test_an_image_on_both_sides_does_not_leak_in_silence(run, photos):
    shutil.copy("parts/train/across/0.png", "parts/test/across/copy.png")
    Path("parts/test/upright/link.png").symlink_to(Path("parts/train/upright/1.png").resolve())
    status, _, err = run("evaluate", "parts", "--json=r.json", *SETTINGS)
    assert (status, result()["splits"][0]["test_images"]) == (3, 6)
    assert "skipped test/across/copy.png: it is not tested, because the training image train/across/0" in err
    for number in range(1, 6):
        shutil.copy(photos / "across/0.png", photos / f"across/{number}.png")
    status, _, err = run("evaluate", photos, *SETTINGS)
    assert (status, "copies of training images" in err) == (0, True)


@pytest.mark.usefixtures("folders")
def test_classes_that_one_side_lacks_are_named(run):
    Path("parts/test/across").rename("parts/test/new")
    status, _, err = run("evaluate", "parts", "--json=r.json", "--report=r.html", *SETTINGS)
    assert (status, "score zero: new" in err, "no score: across" in err) == (0, True, True)
    assert result()["class_accuracy"] == {"new": 0, "slanted": 1, "upright": 1}


def test_several_labels_are_scored_as_scikit_learn_does_and_predicted(run):
    names, lines, truth = list(ANGLES), ["path,label,split"], {}
    for seed, looks in enumerate(2 * list(product(names, repeat=2))):
        Image.fromarray(np.hstack([stripes(ANGLES[look], seed) for look in looks])).save(f"{seed}.png")
        truth[f"{seed}.png"] = {*looks} if seed % 7 else {"across"}  # some are wrong
        lines.append(f"{seed}.png,{';'.join(truth[f'{seed}.png'])},{'train' if seed < 9 else 'test'}")
    Path("list.csv").write_text("\n".join(lines))
    status, out, _ = run("evaluate", "list.csv", "--json=r.json", "--report=r.html", *SETTINGS)
    assert (status, "mean average precision" in out) == (0, True)
    assert "multi-label classifier of 3" in run("fit", "list.csv", "-o", "m", *SETTINGS).out
    scores = ge.load("m").decision_function(list(truth))
    marks = [[name in labels for name in names] for labels in truth.values()]
    expected = average_precision_score(marks[9:], scores[9:], average=None)
    assert result()["class_average_precision"] == pytest.approx(dict(zip(names, expected, strict=True)))
    assert result()["mean_average_precision"] == pytest.approx(expected.mean())
    assert len(Page().all("img")) == ((scores > 0) != marks)[9:].any(axis=1).sum() > 0

    given = {
        (row["id"], row["label"]): float(row["score"]) for row in rows(run("predict", "m", "list.csv").out)
    }
    wanted = {(list(truth)[i], names[k]): scores[i, k] for i, k in np.argwhere(scores > 0)}
    wanted |= {(item, ""): row.max() for item, row in zip(truth, scores, strict=True) if row.max() <= 0}
    assert given == pytest.approx(wanted, abs=1e-4)
    assert "DictionaryPairClassifier takes only one" in run("evaluate", "list.csv", "--recipe=fdpl").err


def test_a_short_test_list_is_read_as_its_training_list_is(run, photos):
    train = [f'{photos}/across/{n}.png,"{label}"' for n, label in enumerate(["a", "b", "c", "a, b"])]
    Path("train.csv").write_text("\n".join(["path,label", *train]))
    Path("test.csv").write_text(f'path,label\n{photos}/upright/0.png,"a, b"\n{photos}/upright/1.png,c')
    assert run("evaluate", "train.csv", "--test=test.csv", "--json=r.json", *SETTINGS).status == 0
    assert list(result()["class_average_precision"]) == ["a", "b", "c"]


def test_commands_that_use_no_labels_do_not_ask_about_them(run, photos):
    Path("list.csv").write_text(f"path,label\n{photos}/across/0.png,n1|hen")
    assert run("fit", photos, "-o", "m", *SETTINGS).status == 0
    for command in (["encode", "m", "list.csv", "-o", "v.npy"], ["predict", "m", "list.csv"]):
        status, _, err = run(*command)
        assert (status, "warning" in err) == (0, False)


@pytest.mark.usefixtures("folders")
def test_the_report_stands_alone_keeps_names_as_text_and_repeats_its_run(run):
    data, name, file = "it's $HOME", '<script>&"{{7*7}}', '"><img src=x>\udcff.png'
    for part in ("train", "test"):
        Path("parts", part, "across").rename(Path("parts", part, name))
    Image.fromarray(stripes(90, 9)).save(Path("parts/test", name, file))
    Path("parts").rename(data)
    assert run("evaluate", data, "--json=r.json", "--report=r.html", "--repeats=2", *SETTINGS).status == 0
    page, first = Page(), result()
    assert (page.all("script"), page.all("link"), name in page.texts) == ([], [], True)
    assert all(link["href"].startswith("#") for link in page.all("a"))
    (picture,) = page.all("img")
    assert picture["src"].startswith("data:image/jpeg;base64,")
    assert picture["alt"] == f'test/{name}/"><img src=x>\\udcff.png'
    assert [text for text in page.texts if "→" in text] == [
        f"{name} → {name}: 4 (66.7%)",
        f"{name} → upright: 2 (33.3%)",
        "slanted → slanted: 4 (100.0%)",
        "upright → upright: 4 (100.0%)",
    ]
    (command,) = (text for text in page.texts if text.startswith("gpuenc evaluate"))
    Path("r.json").unlink()
    assert run(*shlex.split(command)[1:]).status == 0
    assert [result()[key] for key in ("class_accuracy", "settings")] == [
        first["class_accuracy"],
        first["settings"],
    ]


def test_descriptor_files_get_a_report_without_thumbnails(run, rng):
    for name, number in product("ab", range(8)):
        Path("sets", name).mkdir(parents=True, exist_ok=True)
        np.save(f"sets/{name}/{number}", rng.normal(size=(20 + number, 4)))
    assert (
        run("evaluate", "sets", "--recipe=vlad", "--set=encoder.n_clusters=2", "--report=r.html").status == 0
    )
    assert (Page().all("img"), "margin" in Page().texts, "StoredFeatures" in Page().texts) == ([], True, True)


def test_a_failing_report_keeps_the_results(run, photos, monkeypatch):
    monkeypatch.setattr("gpuenc.report.page.matrix", lambda _: 1 / 0)
    status, out, err = run("evaluate", photos, "--json=r.json", "--report=r.html", *SETTINGS)
    assert (status, "100.0%" in out, result()["mean_class_accuracy"]) == (1, True, 1)
    assert ("the results stand" in err, Path("r.html").exists()) == (True, False)
