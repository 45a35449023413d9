import json
import os
import resource
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuenc as ge
from gpuenc.cli import main
from gpuenc.io import stamps
from gpuenc.io.items import Member
from gpuenc.io.manifest import Manifest
from gpuenc.io.shard import ShardWriter
from gpuenc.io.shard_folder import ShardFolder
from tests.fixtures.commands import MODEL
from tests.fixtures.pictures import stripes, write_classes

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1-shards"
VECTORS = np.random.default_rng(0).normal(size=(23, 5)).astype(np.float32)
GAPS = [0, 8, 9, 10, 11, 14]  # all of shard 2 among them
ROWS = np.delete(VECTORS, GAPS, axis=0)


def write_folder(path, vectors=VECTORS, shard_size=4, gaps=GAPS, model="m"):
    ids = [f"é{place}\udcff" for place in range(len(vectors))]
    folder = ShardFolder(path, Manifest(model, "i", len(ids), shard_size, "float32", {}))
    path.mkdir(exist_ok=True)
    folder.begin()
    for number in range(folder.manifest.shards):
        start = number * shard_size
        writer = ShardWriter(path, number, folder.manifest, ids[start : start + shard_size], None)
        if (kept := np.setdiff1d(folder.manifest.places(number), gaps)).size:
            writer.add(kept - start, vectors[kept], np.zeros(len(kept), stamps.STAMP))
        writer.commit({ids[place]: "broken" for place in gaps})
    return [item for place, item in enumerate(ids) if place not in gaps]


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    written = write_folder(path)
    ids, rows = ge.read_vectors(path)
    assert ids == written
    return rows


def test_the_rows_look_like_a_matrix(rows):
    assert (rows.shape, rows.dtype, rows.ndim, len(rows)) == (ROWS.shape, np.float32, 2, len(ROWS))
    assert_array_equal(np.asarray(rows), ROWS, strict=True)
    assert_array_equal(np.asarray(rows, np.float64), ROWS.astype(np.float64), strict=True)
    assert_array_equal(list(rows), ROWS)


NUMBERS = st.integers(-len(ROWS), len(ROWS) - 1)


@pytest.mark.parametrize(
    "keys",
    [
        NUMBERS,
        NUMBERS.map(np.int32),
        st.slices(len(ROWS) + 3),
        st.lists(NUMBERS),
        st.lists(NUMBERS, min_size=6, max_size=6).map(lambda numbers: np.reshape(numbers, (2, 3))),
        st.lists(st.integers(0, len(ROWS) - 1)).map(lambda numbers: np.array(numbers, np.uint8)),
        st.lists(st.booleans(), min_size=len(ROWS), max_size=len(ROWS)).map(np.array),
        st.tuples(NUMBERS | st.slices(len(ROWS)), st.integers(0, 4) | st.slices(5) | st.just(...)),
    ],
)
@given(data=st.data())
def test_indexing_is_numpys(rows, keys, data):
    key = data.draw(keys)
    assert_array_equal(rows[key], ROWS[key], strict=True)


@pytest.mark.parametrize("key", [17, -18, [0, 17], 1.5, [True, False], None, ([0], [0])])
def test_a_bad_index_is_refused(rows, key):
    with pytest.raises(IndexError):
        rows[key]


def test_there_may_be_more_shards_than_open_files(tmp_path):
    vectors = np.arange(600, dtype=np.float32).reshape(300, 2)
    write_folder(tmp_path, vectors, shard_size=1, gaps=[])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        rows = ge.read_vectors(tmp_path)[1]
        kept = [rows[place : place + 1] for place in range(300)]
        assert_array_equal(rows[::-1], np.concatenate(kept)[::-1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_array_equal(np.concatenate(kept), vectors)


def test_rows_stay_on_disk_until_they_are_used(tmp_path):
    vectors = np.ones((100, 20_000), np.float32)
    write_folder(tmp_path, vectors, shard_size=50, gaps=[])
    tracemalloc.start()
    assert ge.read_vectors(tmp_path)[1][[99, 0]].sum() == 40_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < vectors.nbytes / 10


def test_a_shard_that_is_replaced_under_a_reader_is_noticed(tmp_path):
    write_folder(tmp_path)
    rows = ge.read_vectors(tmp_path)[1]
    rows[:]
    write_folder(tmp_path, gaps=[])
    with pytest.raises(ValueError, match="changed since"):
        rows[0]


@pytest.mark.parametrize("source", ["a/shard-000003", "b/shard-000001"])
def test_a_shard_from_another_place_or_run_is_refused(tmp_path, source):
    write_folder(tmp_path / "a")
    write_folder(tmp_path / "b", model="other")
    for suffix in (".npy", ".ids.json"):
        shutil.copy(tmp_path / (source + suffix), tmp_path / f"a/shard-000001{suffix}")
    with pytest.raises(ValueError, match="renamed, or comes from another run"):
        ge.read_vectors(tmp_path / "a")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"format 2.*upgrade gpuenc"):
        ge.read_vectors(tmp_path)


def mutated(content, generator):
    start, length = generator.integers(len(content)), generator.integers(1, 9)
    head, tail = content[:start], content[start + length :]
    return [
        head,
        head + tail,
        head + generator.bytes(length) + tail,
        head + generator.bytes(length) + content[start:],
        head + bytes([content[start] ^ 1 << generator.integers(8)]) + content[start + 1 :],
        head + b"9" + content[start + 1 :],
        content + content,
    ][generator.integers(7)]


@pytest.mark.parametrize("name", ["manifest.json", "shard-000001.ids.json", "shard-000001.npy"])
def test_a_damaged_file_is_named_or_does_no_harm(tmp_path, rng, name):
    expected, content, errors = write_folder(tmp_path), (tmp_path / name).read_bytes(), []
    for _ in range(400):
        (tmp_path / name).write_bytes(mutated(content, rng))
        try:
            ids, rows = ge.read_vectors(tmp_path)
            assert (ids, rows[:].tolist()) == (expected, ROWS.tolist())
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 300
    assert all(name in error for error in errors)


def resume(photos, folder):
    with pytest.raises(SystemExit) as stop:
        main(["encode", str(MODEL), str(photos), "-o", str(folder), "--shard-size", "4"])
    return stop.value.code


@pytest.fixture
def format_1(tmp_path):
    """The pictures that the stored folder was made from, and a copy of it."""
    photos = tmp_path / "photos"
    photos.mkdir()
    for seed in range(6):  # not through Pillow, since their bytes must never change
        (photos / f"{seed}.pgm").write_bytes(b"P5 40 40 255\n" + stripes(30 * seed, seed).tobytes())
    (photos / "2.pgm").write_bytes(b"")
    return photos, shutil.copytree(FORMAT_1, tmp_path / "copy")


def test_format_1_opens_and_resumes_in_every_later_version(format_1):
    photos, folder = format_1
    names = ["0.pgm", "1.pgm", "3.pgm", "4.pgm", "5.pgm"]
    expected = ge.load(MODEL)[0].transform([photos / name for name in names])
    ids, rows = ge.read_vectors(FORMAT_1)
    assert ids == names
    assert_allclose(rows[:], expected, atol=1e-4)
    assert json.loads((FORMAT_1 / "skipped.json").read_text()) == {"2.pgm": "the file is empty"}
    (folder / "shard-000001.npy").unlink()
    shutil.copy(photos / "5.pgm", photos / "2.pgm")
    assert resume(photos, folder) == 0
    assert_allclose(ge.read_vectors(folder)[1][:], expected[[0, 1, 4, 2, 3, 4]], atol=1e-4)


@pytest.mark.parametrize(
    "name", ["manifest.json", "shard-000000.ids.json", "shard-000000.npy", "skipped.json"]
)
def test_resuming_over_a_damaged_file_names_it_or_mends_it(format_1, rng, capsys, name):
    (photos, folder), (ids, rows) = format_1, ge.read_vectors(FORMAT_1)
    for _ in range(15):
        (folder / name).write_bytes(mutated((FORMAT_1 / name).read_bytes(), rng))
        status, message = resume(photos, folder), capsys.readouterr().err.splitlines()[-1]
        if status == 3:
            assert (folder / "skipped.json").read_bytes() == (FORMAT_1 / "skipped.json").read_bytes()
            try:
                found = ge.read_vectors(folder)
                assert (found[0], found[1][:].tolist()) == (ids, rows[:].tolist())
                continue
            except ValueError as error:  # resuming does not read the rows
                message = str(error)
        assert name in message


def test_the_members_of_an_archive_change_with_it(tmp_path, monkeypatch):
    archive = write_classes(tmp_path, count=1) / "across/0.png"
    items = [Member(str(archive), "a", 0, 1)] * 2 + [str(tmp_path / "slanted/0.png")]
    before = stamps.stamp(items)
    os.utime(archive, (1, 1))
    assert stamps.changed(items, before) == []
    monkeypatch.setattr(stamps, "MAX_CHECKSUM_BYTES", 10)
    os.utime(archive, (2, 2))
    before = stamps.stamp(items)
    assert stamps.changed(items, before) == []
    os.utime(archive, (3, 3))
    assert stamps.changed(items, before) == [0, 1]
