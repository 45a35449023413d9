import os
import pickle
import sys
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from numpy.testing import assert_allclose, assert_array_equal

import gpuenc as ge
from gpuenc.errors import ItemError
from gpuenc.io.descriptor_files import read_header, read_rows
from gpuenc.io.items import DescriptorFile
from tests.fixtures.descriptors import WIDTH, WRITERS, descriptor_set, write_hdf5, write_hloc, write_tar

SET = descriptor_set("left", 0)


def rows_of(path, width=WIDTH, **options):
    return read_rows(DescriptorFile(str(path), **options), width)


def read_all(path, **options):
    items = ge.read_dataset(path, **options).items
    return ge.StoredFeatures().fit_transform(items)


def save_shapes(folder, shapes, suffix="npy"):
    sets = [np.arange(np.prod(shape), dtype="f").reshape(shape) for shape in shapes]
    for index, values in enumerate(sets):
        path = folder / f"{index:02}.{suffix}"
        np.save(path, values) if suffix == "npy" else scipy.io.savemat(path, {"d": values})
    return sets


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_its_values_from_a_file_and_from_a_tar(tmp_path, kind):
    WRITERS[kind](path := tmp_path / kind, SET)
    for source in (path, write_tar(tmp_path / "a.tar", [(kind, path.read_bytes())])):
        (item,) = pickle.loads(pickle.dumps(ge.read_dataset(source).items))
        assert item.file == str(source)
        assert_array_equal(read_rows(item, WIDTH).values, SET)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_or_empty_file_is_named(tmp_path, kind):
    WRITERS[kind](path := tmp_path / kind, SET)
    content = path.read_bytes()
    for size in (0, 5, 131, len(content) // 4 + 1):
        path.write_bytes(content[:size])
        with pytest.raises(ItemError, match=kind) as caught:
            rows_of(path)
        assert size or caught.value.reason == "the file is empty"


def test_the_old_torch_format_is_named(tmp_path):
    torch.save(torch.tensor(SET), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ItemError, match=r"old\.pt.*torch before 1\.6"):
        rows_of(tmp_path / "old.pt")


def test_vecs_rows_of_other_lengths_are_refused(tmp_path):
    np.array([2, 0, 0, 5, 0, 0], "<i4").tofile(tmp_path / "a.fvecs")
    with pytest.raises(ItemError, match="rows differ in length"):
        rows_of(tmp_path / "a.fvecs", 2)


def test_complex_numbers_are_refused(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"d": SET * 1j})
    with pytest.raises(ItemError, match="complex"):
        rows_of(tmp_path / "a.mat")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path: np.save(path, np.array([[Trap()]]))),
        ("a.npz", lambda path: np.savez(path, descriptors=np.array([[Trap()]]))),
        ("a.pt", lambda path: torch.save({"descriptors": torch.ones(3, WIDTH), "x": Trap()}, path)),
        ("a.pt", lambda path: path.write_bytes(pickle.dumps(Trap(), 2))),
    ],
)
def test_code_is_never_unpickled(tmp_path, monkeypatch, name, write):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    write(tmp_path / name)
    with pytest.raises(ItemError, match="never unpickled"):
        rows_of(name)
    assert not (tmp_path / "sprung").exists()


def claim(folder, suffix, shape):
    """A small file whose header promises a matrix of `shape`."""
    path, header = folder / f"a.{suffix}", {"descr": "<f4", "fortran_order": False, "shape": shape}
    if suffix == "npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
    elif suffix == "npz":
        with zipfile.ZipFile(path, "w") as archive, archive.open("d.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, header)
    elif suffix == "h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("d", shape, "f4")
    else:
        torch.save(torch.zeros(1, 1).expand(shape), path)
    return path


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "pt"])
def test_the_limits_are_checked_on_the_header(tmp_path, suffix):
    assert read_header(DescriptorFile(str(claim(tmp_path, suffix, (2_000_000, 128))))).shape[0] == 2_000_000
    for shape in [(10_000_001, 2), (2, 10_000_001), (9_000_000, 128)]:
        with pytest.raises(ItemError, match="past the limit of 10,000,000 descriptors"):
            rows_of(claim(tmp_path, suffix, shape), min(shape))


def test_several_arrays_need_a_key(tmp_path):
    np.savez(tmp_path / "a.npz", sift=SET, surf=SET + 1)
    with pytest.raises(ValueError, match="sift, surf; set --key"):
        ge.read_dataset(tmp_path)
    with pytest.raises(ValueError, match="--key orb is none of its arrays: sift, surf"):
        ge.read_dataset(tmp_path, key="orb")
    assert_array_equal(read_all(tmp_path, key="surf", layout="rows")[0], SET + 1)


@pytest.mark.filterwarnings("ignore::gpuenc.errors.SmallImageWarning")
@pytest.mark.parametrize("suffix", ["npy", "mat"])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("lengths", [(3, 20), (3, 8, 20, 0), (2, 3, 4, 8)])
def test_the_side_that_files_share_is_the_width(tmp_path, suffix, turned, lengths):
    sets = save_shapes(tmp_path, [(8, n) if turned else (n, 8) for n in lengths], suffix)
    for found, values in zip(read_all(tmp_path), sets, strict=True):
        assert_array_equal(found, values.T if turned else values)


@pytest.mark.parametrize(("shape", "suffix"), [((8, 8), "npy"), ((8, 20), "npy"), ((20, 8), "mat")])
def test_files_of_one_unclear_shape_need_a_layout(tmp_path, shape, suffix):
    values, *_ = save_shapes(tmp_path, [shape] * 4, suffix)
    with pytest.raises(ValueError, match="either way; set --layout"):
        read_all(tmp_path)
    assert_array_equal(read_all(tmp_path, layout="rows")[0], values)
    assert_array_equal(read_all(tmp_path, layout="columns")[0], values.T)


def test_tall_files_of_one_shape_are_rows_and_say_so(tmp_path):
    sets = save_shapes(tmp_path, [(20, 8)] * 4 + [(8, 8)])
    with pytest.warns(UserWarning, match="20 descriptors of 8 values; for the reverse, set --layout columns"):
        assert_array_equal(read_all(tmp_path)[4], sets[4])


def test_a_models_width_settles_the_layout_but_turns_no_file_against_its_peers(tmp_path):
    sets = save_shapes(tmp_path, [(8, 20), (9, 20), (10, 20)])
    assert_array_equal(rows_of(tmp_path / "00.npy", 8).values, sets[0].T)
    with pytest.raises(ItemError, match=r"shape \(8, 20\), not \(N, 8\)"):
        read_rows(ge.read_dataset(tmp_path).items[0], 8)
    save_shapes(tmp_path, [(8, 8)])
    with pytest.raises(ItemError, match="--layout"):
        rows_of(tmp_path / "00.npy", 8)


@pytest.mark.parametrize("shape", [(WIDTH,), (5, 4, WIDTH), ()])
def test_only_a_matrix_is_a_set(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.ones(shape))
    with pytest.raises(ItemError, match="one set as a matrix"):
        rows_of(tmp_path / "a.npy")


def test_hloc_groups_are_items_with_positions(tmp_path, rng):
    sets = {"db/a/1.jpg": SET, "db/2.jpg": SET[:WIDTH], "query/1.jpg": SET[:0]}
    keypoints = {name: rng.integers([640, 480], size=(len(x), 2)) for name, x in sets.items()}
    write_hloc(tmp_path / "feats.h5", sets, keypoints)
    data = ge.read_dataset(tmp_path / "feats.h5")
    assert (data.ids, data.labels) == (sorted(sets), ["db", "db", "query"])
    assert list(data.files()) == [str(tmp_path / "feats.h5")]
    for name, item in zip(data.ids, data.items, strict=True):
        rows = read_rows(item, WIDTH)
        assert_array_equal(rows.values, sets[name])
        assert_allclose(rows.positions, (keypoints[name] + 0.5) / [640, 480], atol=1e-6)
    assert ge.read_dataset(tmp_path).ids == [f"feats.h5/{name}" for name in data.ids]


def test_groups_may_name_their_array_otherwise(tmp_path):
    write_hdf5(tmp_path / "a.h5", **{"one/d": SET.T, "two/d": SET[:9].T})
    with pytest.raises(ValueError, match="one/d, two/d; set --key"):
        ge.read_dataset(tmp_path / "a.h5")
    assert read_all(tmp_path / "a.h5", key="d").lengths.tolist() == [len(SET), 9]


def test_positions_are_read_only_where_their_scale_is_known(tmp_path, rng):
    unit = rng.random((len(SET), 2))
    for arrays, expected in [
        ({"positions": unit}, unit),
        ({"positions": unit.T}, unit),
        ({"keypoints": unit * [30, 20] - 0.5, "image_size": [30, 20]}, unit),
        ({"keypoints": unit * [30, 20], "image_size": [20, 30]}, None),
        ({"keypoints": unit * 30}, None),
        ({"positions": unit * 30}, None),
        ({"positions": unit[1:]}, None),
    ]:
        np.savez(tmp_path / "a.npz", d=SET, **arrays)
        found = rows_of(tmp_path / "a.npz").positions
        assert found is None if expected is None else np.allclose(found, expected, atol=1e-6)


def test_a_missing_h5py_names_the_extra(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "a.h5", d=SET)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[hdf5\]'"):
        ge.read_dataset(tmp_path)
