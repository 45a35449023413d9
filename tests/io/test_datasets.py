from pathlib import Path

import pytest

from gpuenc.io.datasets import read_dataset

IDS, LABELS = ["cat/a b.jpg", "dog/é.png"], ["cat", "dog"]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_list(root, text):
    touch(root, *IDS)
    (root / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dataset(root / "list.csv")


def test_subfolders_are_classes_and_litter_is_neither_item_nor_class(tmp_path):
    touch(tmp_path, "dog/2.JPG", "dog/deep/1.png", "cat/3.webp", "loose.bmp")
    touch(tmp_path, ".DS_Store", "cat/Thumbs.db", "cat/._3.webp", ".ipynb_checkpoints/x.jpg", "README.md")
    touch(tmp_path, "__MACOSX/dog/2.JPG", "notes/README")
    (tmp_path / "empty").mkdir()
    data = read_dataset(tmp_path)
    assert data.ids == ["cat/3.webp", "dog/2.JPG", "dog/deep/1.png", "loose.bmp"]
    assert data.labels == ["cat", "dog", "dog", ""]
    assert [Path(item) for item in data.items] == [tmp_path / name for name in data.ids]


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "store/1.jpg", "data/dog/2.jpg")
    (tmp_path / "data/cat").symlink_to(tmp_path / "store")
    (tmp_path / "data/dog/again").symlink_to(tmp_path / "data")
    assert read_dataset(tmp_path / "data").ids == ["cat/1.jpg", "dog/2.jpg"]


def test_one_picture_is_a_data_set(tmp_path):
    touch(tmp_path, "cat/1.jpg")
    data = read_dataset(tmp_path / "cat/1.jpg")
    assert (data.ids, data.items, data.labels) == (["1.jpg"], [str(tmp_path / "cat/1.jpg")], [""])


def test_other_paths_are_refused(tmp_path):
    touch(tmp_path, "list.xlsx")
    with pytest.raises(ValueError, match="no pictures"):
        read_dataset(tmp_path)
    with pytest.raises(ValueError, match="not a folder, a picture or"):
        read_dataset(tmp_path / "list.xlsx")
    with pytest.raises(FileNotFoundError):
        read_dataset(tmp_path / "missing")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ndog/é.png,dog\ncat/a b.jpg,cat",
        "\ufeffPath;LABEL\r\ncat\\a b.jpg;cat\r\n;\r\n\r\n.\\dog\\é.png;dog\r\n",
        "label\tpath\t\rcat\tcat/a b.jpg\t\rdog\tdog/é.png\t\r",
        'My pictures, 2024\n\n"File name", "Class", note\n"cat/a b.jpg", " cat ","a,\nb"\ndog/é.png, dog\n',
        "sep=;\npath;label\n{root}/cat/a b.jpg;cat\n{root}/dog/é.png;dog\n",
    ],
)
def test_spreadsheet_forms_read_as_the_clean_list(tmp_path, text):
    data = read_list(tmp_path, text.format(root=tmp_path))
    assert (data.ids, data.labels, data.has_split) == (IDS, LABELS, False)
    assert all(Path(item).exists() for item in data.items)


def test_labels_are_optional_and_a_split_column_is_noticed(tmp_path):
    data = read_list(tmp_path, "path,split\ncat/a b.jpg,train\ndog/é.png,test\n")
    assert (data.labels, data.has_split) == (["", ""], True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat/a b.jpg,cat\n", "no header row names a 'path' column"),
        ("path,label\ndog/é.png,dog\n".encode("cp1252"), "not UTF-8"),
        ("path,label\ndog/é.png,dog\n".encode("utf-16"), "not UTF-8"),
        ("path,label\n\ndog/é.png,dog,big\n", "line 3 has more cells"),
        ("path,label\n,dog\n", "line 2 has no path"),
        ("path,label\ndog/é.png,dog\n./dog/é.png,cat\n", "line 3 lists dog/é.png a second time"),
        ('path,label\ndog/é.png,"dog\ncat/a b.jpg,cat\n', "closing quote"),
        ("path,label,Label\ndog/é.png,dog,cat\n", "two columns are named 'label'"),
        ("path,label\nelsewhere/1.jpg,dog\n", "paths start from the list's folder"),
        ("path,label\n", "no pictures"),
    ],
)
def test_an_unclear_list_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_list(tmp_path, text)


def test_a_link_to_itself_is_an_item_to_report(tmp_path):
    (tmp_path / "loop.jpg").symlink_to("loop.jpg")
    assert read_dataset(tmp_path).ids == ["loop.jpg"]
