import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuenc.io.vectors import read_vectors, write_vectors

IDS = ["a.jpg", "é/b.jpg", "c\udcff.jpg"]
VECTORS = np.arange(15, dtype=np.float32).reshape(3, 5)


@pytest.fixture
def path(tmp_path):
    batches = [(IDS[:2], VECTORS[:2]), ([], VECTORS[:0]), (IDS[2:], VECTORS[2:].astype(float))]
    assert write_vectors(tmp_path / "v.npy", batches) == (3, 5)
    return tmp_path / "v.npy"


def test_batches_come_back_as_one_mapped_array(path):
    ids, vectors = read_vectors(path)
    assert ids == IDS
    assert isinstance(vectors, np.memmap)
    assert_array_equal(vectors, VECTORS)


def test_the_files_are_plain_numpy_and_json(path):
    assert_array_equal(np.load(path), VECTORS, strict=True)
    assert json.loads(path.with_name("v.ids.json").read_text()) == IDS


def test_the_ids_of_another_array_of_the_same_shape_are_refused(path):
    write_vectors(path.with_name("w.npy"), [(IDS[::-1], VECTORS[::-1])])
    path.with_name("w.ids.json").replace(path.with_name("v.ids.json"))
    with pytest.raises(ValueError, match="do not belong"):
        read_vectors(path)


def test_an_array_saved_over_the_vectors_is_refused(path):
    np.save(path, VECTORS[::-1])
    with pytest.raises(ValueError, match="do not belong"):
        read_vectors(path)


@pytest.mark.parametrize(("name", "length"), [("v.npy", 0), ("v.npy", 140), ("v.ids.json", 10)])
def test_a_truncated_file_is_refused(path, name, length):
    path.with_name(name).write_bytes(path.with_name(name).read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged"):
        read_vectors(path)


@pytest.mark.parametrize(
    ("batches", "message"), [([], "no vectors"), ([(IDS, VECTORS), (IDS, VECTORS[:, :2])], r"not \(3, 2\)")]
)
def test_a_failed_write_keeps_the_good_pair(path, batches, message):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(ValueError, match=message):
        write_vectors(path, batches)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_file_that_outgrows_its_share_of_the_cache_is_whole(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("gpuenc.io.vectors.CACHED_BYTES", 4096)
    rows = rng.random((40, 5001), np.float32)
    write_vectors(tmp_path / "v.npy", (([str(i)], rows[i : i + 1]) for i in range(40)))
    assert_array_equal(np.load(tmp_path / "v.npy"), rows)
