import os
import tarfile

import numpy as np
import pytest
from PIL import Image

import gpuenc as ge
from tests.fixtures.pictures import stripes, write_classes


def test_bad_items_are_named_and_the_labels_stay_in_step(tmp_path):
    clean = ge.read_dataset(write_classes(tmp_path))
    Image.fromarray(stripes(0, 0)).save(tmp_path / "stray.png")
    Image.fromarray(stripes(0, 0, side=12)).save(tmp_path / "across/icon.png")
    (tmp_path / "slanted/page.jpg").write_text("<html>")
    (tmp_path / "upright/cut.png").write_bytes((tmp_path / "stray.png").read_bytes()[:300])
    with pytest.warns(UserWarning, match="icon.png .*12 pixels.*page.jpg.*stray.png .*no label.*cut.png"):
        assert ge.read_dataset(tmp_path).usable() == clean


def test_the_smallest_usable_picture_has_a_descriptor_and_a_flat_folder_needs_no_labels(tmp_path):
    Image.fromarray(stripes(0, 0, side=20)).save(tmp_path / "small.png")
    assert len(ge.DenseSIFT().transform(ge.read_dataset(tmp_path).usable().items)[0]) == 1


def test_empty_and_damaged_descriptor_files_are_left_out(tmp_path):
    np.save(tmp_path / "full.npy", np.ones((9, 4)))
    np.save(tmp_path / "none.npy", np.ones((0, 4)))
    (tmp_path / "text.npy").write_text("no array")
    with pytest.warns(UserWarning, match="none.npy .*text.npy"):
        assert ge.read_dataset(tmp_path).usable().ids == ["full.npy"]


def test_a_classifier_warns_of_the_empty_label():
    with pytest.warns(UserWarning, match="empty label"):
        ge.LinearSVC().fit(np.eye(3), ["", "cat", "dog"])


def test_a_cut_tar_is_named_for_its_damage(tmp_path):
    with tarfile.open(path := tmp_path / "photos.tar", "w") as tar:
        tar.add(write_classes(tmp_path / "photos"), "photos")
    with tarfile.open(path) as tar:
        last = tar.getmembers()[-1]
    os.truncate(path, last.offset + 100)
    with pytest.warns(UserWarning, match=r"photos.tar \(the tar is cut short"):
        assert len(ge.read_dataset(path).usable()) == 17
