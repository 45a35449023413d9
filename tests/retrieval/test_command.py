import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import gpuenc as ge
from gpuenc.io.vectors import write_vectors
from tests.fixtures.pictures import stripes, write_classes
from tests.test_cli import SETTINGS, Run, rows, status_of

JOINED = """
[[parts]]
recipe = "vlad"
pca = 8
encoder.n_clusters = 2

[[parts]]
recipe = "spm"
encoder.n_clusters = 4
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("search")
    photos = write_classes(root / "photos")
    (photos / "across/0.png").rename(photos / "=1+1.png")
    assert status_of("fit", photos, "-o", root / "model", *SETTINGS, "--set=classifier=none") == 0
    assert status_of("encode", root / "model", photos, "-o", root / "v.npy") == 0
    return root


@pytest.fixture
def search(prepared, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "copy"))
    return lambda *arguments: Run(status_of("search", "model", "v.npy", *arguments), *capsys.readouterr())


def test_files_folders_and_lists_find_themselves(search):
    Path("list.csv").write_text("path\nphotos/slanted/2.png\n")
    status, out, _ = search("photos/=1+1.png", "photos/upright", "list.csv", "--top", 3)
    found = rows(out)
    names = ["=1+1.png", *(f"upright/{seed}.png" for seed in range(6)), "slanted/2.png"]
    assert status == 0
    assert [row["rank"] for row in found] == ["1", "2", "3"] * 8
    assert [row["query"] for row in found[::3]] == [f"photos/{name}" for name in names]
    assert [row["id"] for row in found[::3]] == ["'=1+1.png", *names[1:]]
    assert [float(row["score"]) for row in found[::3]] == pytest.approx([1] * 8, abs=1e-4)


def test_unusable_queries_are_named_and_the_others_done(search):
    Path("broken.png").write_bytes(b"no picture")
    Image.fromarray(stripes(0, 0, side=4)).save("tiny.png")
    status, out, err = search("broken.png", "gone.png", "tiny.png", "photos/upright/1.png", "--top", 99)
    assert status == 3
    assert [row["query"] for row in rows(out)] == ["photos/upright/1.png"] * 18
    for text in ("skipped broken.png", "skipped gone.png", "tiny.png: its vector is zero", "only 18 vectors"):
        assert text in err
    for query in ("broken.png", "gone.png"):
        status, out, err = search(query)
        assert (status, out) == (1, "")
        assert "none of the queries" in err


def test_an_index_is_kept_and_gives_the_same_match(search):
    pytest.importorskip("faiss")
    query = "photos/upright/1.png", "--top", 1
    assert search(*query, "--index", "v.index", "--shortlist", 9)[:2] == search(*query)[:2]
    assert Path("v.index").exists()
    assert "not a gpuenc index" in search(*query, "--index", "model").err
    assert search(*query, "--shortlist", 9).status == 2


def test_vectors_of_another_model_are_refused_before_an_index_is_built(search):
    pytest.importorskip("faiss")
    write_vectors("v.npy", [(["a"], np.ones((1, 5)))])
    status, _, err = search("photos", "--index", "v.index")
    assert status == 1
    assert "queries have 16 values each, but the vectors have 5" in err
    assert not Path("v.index").exists()


def test_missing_faiss_names_the_install_command(search, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    status, _, err = search("photos", "--index", "index")
    assert status == 1
    assert "pip install" in err


def test_joined_and_whitened_vectors_are_scored_by_cosine(search, capsys):
    Path("joined.toml").write_text(JOINED)
    whiten = "--set=reduce.n_components=6", "--set=reduce.whiten=true"
    assert status_of("fit", "photos", "-o", "model", "--recipe", "joined.toml", *whiten) == 0
    assert status_of("encode", "model", "photos", "-o", "v.npy") == 0
    capsys.readouterr()
    ids, vectors = ge.read_vectors("v.npy")
    assert np.cov(vectors.T) == pytest.approx(np.eye(6), abs=1e-3)
    scores = [float(row["score"]) for row in rows(search(f"photos/{ids[3]}").out)]
    assert scores == pytest.approx(-np.sort(-cosine_similarity(vectors)[3])[:10], abs=1e-3)


def test_descriptor_files_are_queries_too(search, rng, capsys):
    Path("sets").mkdir()
    for number in range(5):
        np.savez(f"sets/{number}.npz", sift=rng.random((40 + number, 8)), hog=rng.random((40 + number, 6)))
    assert status_of("fit", "sets", "-o", "model", "--key", "sift", *SETTINGS) == 0
    model = ge.load("model")
    data = ge.read_dataset("sets", key="sift")
    write_vectors("v.npy", [(data.ids, model.transform(data.items))])
    capsys.readouterr()
    status, out, _ = search("sets/3.npz", "sets/1.npz", "--key", "sift", "--top", 1)
    assert status == 0
    assert [(row["query"], row["id"]) for row in rows(out)] == [
        ("sets/3.npz", "3.npz"),
        ("sets/1.npz", "1.npz"),
    ]


def test_shards_of_another_model_get_a_warning(search, capsys):
    assert status_of("encode", "model", "photos", "-o", "shards/") == 0
    assert status_of("fit", "photos/upright", "-o", "refitted", *SETTINGS) == 0
    for model in ("model", "refitted"):
        capsys.readouterr()
        assert status_of("search", model, "shards", "photos/upright/0.png") == 0
        assert ("encoded with another model" in capsys.readouterr().err) == (model == "refitted")
