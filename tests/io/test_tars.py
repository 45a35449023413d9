import io
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from gpuenc.errors import ItemError
from gpuenc.io.datasets import read_dataset
from gpuenc.io.images import as_picture
from gpuenc.io.items import Unreadable
from tests.fixtures.descriptors import write_tar
from tests.fixtures.pictures import stripes


def picture(seed, kind="PNG"):
    Image.fromarray(stripes(0, seed)).save(content := io.BytesIO(), kind)
    return content.getvalue()


def samples(*seeds):
    parts = [(("png", picture(seed)), ("json", b"{}"), ("cls", b"%d\n" % (seed % 2))) for seed in seeds]
    return [(f"{seed}.{end}", data) for seed, part in zip(seeds, parts, strict=True) for end, data in part]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_members_keep_the_tars_order_and_get_their_labels(tmp_path, format):
    long = "é" * 120
    extras = [(f"./{long}.cls", b"cat"), (f"./{long}.left.TIF", picture(5, "TIFF")), ("._3.png", b"x")]
    data = read_dataset(write_tar(tmp_path / "a.tar", samples(3, 10, 2) + extras, format=format))
    assert (data.ids, data.labels) == (
        ["3.png", "10.png", "2.png", f"{long}.left.TIF"],
        ["1", "0", "0", "cat"],
    )
    for item, seed in zip(data.items, (3, 10, 2, 5), strict=True):
        assert_array_equal(as_picture(item), stripes(0, seed))


@pytest.mark.parametrize("pattern", ["", "s-{08..10}.tar", "s-{08,09,10}.tar", "s-*.tar", "**/s-??.tar"])
def test_a_key_in_several_shards_gives_several_items(tmp_path, pattern):
    for shard in ("08", "09", "10"):
        write_tar(tmp_path / f"s-{shard}.tar", samples(0))
    data = read_dataset(tmp_path / pattern)
    assert data.ids == ["s-08.tar/0.png", "s-09.tar/0.png", "s-10.tar/0.png"]
    assert [item.file for item in data.items] == sorted(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_the_listing_agrees_with_tarfile(tmp_path, rng, format):
    names = [f"{'d' * length}/é{length}{'x' * (length % 50)}.png" for length in range(1, 150, 7)]
    members = [(name, rng.bytes(rng.choice([0, 1, 511, 512, 513]))) for name in ["a" * 96 + ".png", *names]]
    path = write_tar(tmp_path / "a.tar", members, format=format)
    with tarfile.open(path) as tar:
        expected = [(entry.name, entry.offset_data, entry.size) for entry in tar]
    assert [(item.name, item.offset, item.size) for item in read_dataset(path).items] == expected


def test_a_later_copy_in_one_tar_replaces_the_earlier(tmp_path):
    (item,) = read_dataset(
        write_tar(tmp_path / "a.tar", [("a.png", picture(0)), ("a.png", picture(1))])
    ).items
    assert_array_equal(as_picture(item), stripes(0, 1))


def test_without_cls_files_folders_are_classes(tmp_path):
    write_tar(tmp_path / "a.tar", [("photos/cat/1.png", b""), ("photos/cat/deep/2.png", b"")])
    write_tar(tmp_path / "b.tar", [("../photos/dog/1.png", b""), ("photos/3.png", b"")])
    assert read_dataset(tmp_path).labels == ["cat", "cat", "dog", ""]


def test_wherever_a_tar_is_cut_it_is_named_and_whole_members_are_kept(tmp_path):
    path = write_tar(tmp_path / "b.tar", samples(0, 1, 2))
    write_tar(tmp_path / "a.tar", samples(7))
    content, members = path.read_bytes(), read_dataset(path).items
    for size in range(0, len(content.rstrip(b"\0")) + 1024, 256):
        path.write_bytes(content[:size])
        data = read_dataset(tmp_path)
        assert (data.ids[-1], type(data.items[-1])) == ("b.tar", Unreadable)
        assert data.items[1:-1] == [member for member in members if member.offset <= size]
        for seed, member in enumerate(data.items[1:-1]):
            assert data.labels[1 + seed] in ("", str(seed % 2))
            if member.offset + member.size <= size:
                assert_array_equal(as_picture(member), stripes(0, seed))
            else:
                with pytest.raises(ItemError, match=f"b.tar/{seed}.png: the tar ends"):
                    as_picture(member)


def test_a_broken_header_does_not_end_the_tar_in_silence(tmp_path):
    path = write_tar(tmp_path / "a.tar", samples(0, 1), format=tarfile.GNU_FORMAT)
    start, content = read_dataset(path).items[1].offset - 512, bytearray(path.read_bytes())
    for rubbish in (np.random.default_rng(0).bytes(512), bytes(512)):
        content[start : start + 512] = rubbish
        path.write_bytes(content)
        assert "what follows its first 1 items is missing" in read_dataset(path).items[1].reason


def test_what_lies_past_an_end_mark_is_not_lost_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuenc.io.tars._MAX_PADDING", 2**15)
    path = write_tar(tmp_path / "a.tar", samples(0))
    content = path.read_bytes()
    for rest in (content, bytes(2**15)):  # `cat`, and a download that stopped in a file of the full size
        path.write_bytes(content + rest)
        data = read_dataset(path)
        assert data.ids == ["0.png", "a.tar"]
        assert "goes on past an end mark" in data.items[1].reason


def test_compressed_and_missing_shards_and_links_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tar\.gz: .* decompress it"):
        read_dataset(write_tar(tmp_path / "a.tar.gz", samples(0), "w:gz"))
    with tarfile.open(write_tar(tmp_path / "b.tar", samples(0)), "a") as tar:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, "0.png"
        tar.addfile(link)
    data = read_dataset(tmp_path / "{a.tar.gz,b.tar,c.tar}")
    assert data.ids == ["a.tar.gz", "b.tar/0.png", "b.tar/link.png", "c.tar"]
    for place, reason in {0: "compressed", 2: "is a link", 3: "no such file"}.items():
        with pytest.raises(ItemError, match=reason):
            as_picture(data.items[place])
