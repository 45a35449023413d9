import random
import warnings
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
    assert (data.ids, data.labels, data.splits) == (IDS, LABELS, None)
    assert all(Path(item).exists() for item in data.items)


def test_labels_are_optional_and_a_split_column_is_noticed(tmp_path):
    data = read_list(tmp_path, "path,split\ncat/a b.jpg,train\ndog/é.png,test\n")
    assert (data.labels, data.splits) == (["", ""], ["train", "test"])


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


def test_listed_paths_may_leave_the_lists_folder(tmp_path):
    touch(tmp_path, "lists/near.jpg", "far/1.jpg", "far/2.jpg")
    (tmp_path / "lists/a.csv").write_text(
        f"path\n../far//1.jpg\n{tmp_path}/far/2.jpg\n../lists/x/../near.jpg"
    )
    data = read_dataset(tmp_path / "lists/a.csv")
    assert data.ids == ["../far/1.jpg", "../far/2.jpg", "near.jpg"]
    assert all(Path(item).exists() for item in data.items)


def test_a_mutated_list_is_refused_or_keeps_its_untouched_rows(tmp_path):
    rows = {f"{label}/{number}.jpg": label for label in ("cat", "dog") for number in range(4)}
    touch(tmp_path, *rows)
    clean = [b"path,label\n", *(f"{path},{label}\n".encode() for path, label in rows.items())]
    rng, read = random.Random(0), 0
    for _ in range(600):
        lines, hit = list(clean), rng.randrange(len(clean))
        place, removed = rng.randrange(len(lines[hit]) - 1), rng.randrange(2)
        inserted = rng.choice([b"", rng.randbytes(1), *(bytes([byte]) for byte in b',;\t"\n\r\0/\\. ')])
        lines[hit] = lines[hit][:place] + inserted + lines[hit][place + removed :]
        try:
            data = read_list(tmp_path, b"".join(lines))
        except ValueError as error:
            assert "list.csv" in str(error)  # noqa: PT017 (either outcome is allowed)
            continue
        read += 1
        found = dict(zip(data.ids, data.labels, strict=True))
        for line, (path, label) in enumerate(rows.items(), 1):
            assert line == hit or found[path] == label or (hit == 0 and not any(data.labels))
    assert 100 < read < 600


def test_a_pattern_stands_for_files_and_folders_below_its_start(tmp_path):
    touch(tmp_path, "cat/1.jpg", "cat/.2.jpg", "cow/deep/3.png", "dog/4.jpg", "[old]/5.jpg", "__MACOSX/6.jpg")
    assert read_dataset(tmp_path / "*/*.jpg").ids == ["[old]/5.jpg", "cat/1.jpg", "dog/4.jpg"]
    assert (
        read_dataset(tmp_path / "c*").labels == read_dataset(tmp_path / "{cat,cow}").labels == ["cat", "cow"]
    )
    assert read_dataset(tmp_path / "[old]").ids == ["5.jpg"]
    with pytest.raises(ValueError, match="no pictures"):
        read_dataset(tmp_path / "*.tar")


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.npy", "{*,*/*}.npy"])
def test_a_pattern_leaves_out_the_vectors_that_encode_wrote(tmp_path, pattern):
    touch(tmp_path, "1.npy", "a/2.npy", "v.npy", "v.ids.json", "out/shard-000000.npy", "out/manifest.json")
    assert read_dataset(tmp_path / pattern).ids == ["1.npy", "a/2.npy"]


@pytest.mark.parametrize("pattern", ["**", "**/*.jpg", "**/**/*.jpg", "**/dog/**/?.jpg"])
def test_two_stars_do_not_follow_links_in_circles(tmp_path, pattern):
    touch(tmp_path, "a/dog/1.jpg", "dog/deep/2.jpg", ".hidden/dog/3.jpg")
    (tmp_path / "a/again").symlink_to(tmp_path / "a")
    assert read_dataset(tmp_path / pattern).ids == ["a/dog/1.jpg", "dog/deep/2.jpg"]


def test_braces_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuenc.io.folders.MAX_BRACE_NAMES", 10)
    with pytest.raises(ValueError, match="more than 10 names"):
        read_dataset(tmp_path / "{0..99999999999}.tar")


def test_a_mixed_folder_gives_one_kind_and_names_the_other(tmp_path):
    touch(tmp_path, "1.jpg", "vectors.npy", "vectors.ids.json", "v/shard-000000.npy", "v/manifest.json")
    with warnings.catch_warnings(action="error"):
        assert read_dataset(tmp_path).ids == ["1.jpg"]
    touch(tmp_path, "1.npy", "1.mat")
    with pytest.warns(
        UserWarning, match=r"the pictures are used.* such as 1\.mat; to use those, set --layout"
    ):
        assert read_dataset(tmp_path).items == [str(tmp_path / "1.jpg")]
    with pytest.warns(UserWarning, match="the descriptor files are used"):
        assert read_dataset(tmp_path, layout="rows").ids == ["1.mat", "1.npy"]
    touch(tmp_path, "2.npy", "3.npy")
    with pytest.warns(UserWarning, match=r"the descriptor files are used.* such as 1\.jpg"):
        assert read_dataset(tmp_path).holds_descriptors


def test_brackets_in_a_folder_before_a_pattern_are_no_pattern(tmp_path):
    (tmp_path / "photos [old]/cat").mkdir(parents=True)
    (tmp_path / "photos [old]/cat/1.jpg").touch()
    assert read_dataset(tmp_path / "photos [old]/*/*.jpg").ids == ["cat/1.jpg"]


@pytest.mark.parametrize(("name", "advice"), [("photos.ZIP", "unpack it"), ("list.xlsx", "CSV UTF-8")])
def test_an_archive_or_a_workbook_gets_the_next_step(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=advice):
        read_dataset(tmp_path / name)
