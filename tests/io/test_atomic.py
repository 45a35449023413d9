import os
from pathlib import Path

import pytest

from gpuenc.io.atomic import check_output, replacing, write_bytes


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_pair(folder, content, then=lambda: None):
    with replacing(folder / "a", folder / "b") as files:
        for file in files:
            file.write(content)
        then()


def interrupt():
    raise KeyboardInterrupt


def test_an_interrupted_write_keeps_the_old_files_and_leaves_nothing_else(tmp_path):
    write_pair(tmp_path, b"old")
    with pytest.raises(KeyboardInterrupt):
        write_pair(tmp_path, b"new", then=interrupt)
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}


def test_an_interrupt_between_the_renames_does_not_part_a_pair(tmp_path, monkeypatch):
    write_pair(tmp_path, b"old")
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda draft, target: rename(draft, target) and interrupt())
    with pytest.raises(KeyboardInterrupt):
        write_pair(tmp_path, b"new")
    assert contents(tmp_path) == {"a": b"new", "b": b"new"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "real").read_bytes() == b"new"


def test_impossible_outputs_are_refused(tmp_path):
    (tmp_path / "input").touch()
    (tmp_path / "link").symlink_to(tmp_path / "input")
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"": "folder", "pipe": "device", "no/out": "No such", "link": "inputs"}.items():
        with pytest.raises(ValueError, match=f"cannot write .*{cause}"):
            check_output(tmp_path / name, [tmp_path / "missing", tmp_path / "input"])


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "model").touch(0o600)
    write_bytes(tmp_path / "model", b"new")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600
