import gc
import pickle
import struct
import subprocess
import sys
import weakref
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image

from gpuenc.errors import ItemError
from gpuenc.io.images import as_picture, read_each, read_image

COLOUR = load_sample_image("china.jpg")[100:160, 100:190].copy()
GREY = COLOUR[..., 1].copy()
OPTIONS = [{}, {"grey": True}, {"max_side": 40}, {"grey": True, "max_side": 40}]


def saved(picture, path, **options):
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def unit(picture):
    return picture / np.iinfo(picture.dtype).max if picture.dtype.kind == "u" else picture


@pytest.mark.parametrize("suffix", ["png", "BMP", "tif", "ppm", "webp", "jp2"])
def test_lossless_files_give_their_pixels(tmp_path, suffix):
    picture = read_image(saved(COLOUR, tmp_path / f"a.{suffix}", lossless=True))
    assert_array_equal(picture, COLOUR, strict=True)
    assert picture.flags.writeable


@pytest.mark.parametrize(("mode", "options"), [("RGB", {"progressive": True}), ("CMYK", {})])
def test_jpeg_kinds_read_as_they_look(tmp_path, mode, options):
    image = Image.fromarray(COLOUR).convert(mode)
    path = saved(image, tmp_path / "a.JPG", quality=98, subsampling=0, **options)
    assert np.abs(read_image(path).astype(int) - COLOUR).mean() < 3


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_keep_their_depth_and_match_eight(tmp_path, suffix):
    path = saved(GREY * np.uint16(257), tmp_path / f"a.{suffix}")
    assert_array_equal(read_image(path), GREY * np.uint16(257), strict=True)
    assert_array_equal(as_picture(path, max_side=40), as_picture(GREY, max_side=40))


def test_a_twelve_bit_pgm_fills_the_scale(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 4095\n" + struct.pack(">2H", 0, 4095))
    assert read_image(tmp_path / "a.pgm").tolist() == [[0, 65535]]


def test_float_tiffs_must_lie_in_the_unit_range(tmp_path):
    picture = (GREY / 255).astype(np.float32)
    assert_array_equal(read_image(saved(picture, tmp_path / "a.tif")), picture, strict=True)
    with pytest.raises(ItemError, match=r"must lie in \[0, 1\]"):
        read_image(saved(picture * 255, tmp_path / "b.tif"))


# How a camera stores an upright picture under each tag.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).T,
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("tag", STORED)
def test_every_orientation_comes_out_upright(tmp_path, tag, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    options = {"quality": 100} if suffix == "jpg" else {}
    path = saved(STORED[tag](GREY), tmp_path / f"a.{suffix}", exif=exif, **options)
    assert_allclose(read_image(path).astype(int), GREY, atol=2)
    assert_allclose(as_picture(path, max_side=15), as_picture(GREY, max_side=15), atol=0.03)


def test_transparency_lies_over_white(tmp_path):
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 255, 51]]], np.uint8)
    assert read_image(saved(rgba, tmp_path / "a.png")).tolist() == [
        [[10, 20, 30], [255] * 3, [204, 204, 255]]
    ]
    assert read_image(saved(rgba[..., [0, 3]], tmp_path / "b.png")).tolist() == [[10, 255, 204]]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([200, 0, 0, 0, 0, 200])
    assert read_image(saved(palette, tmp_path / "c.png", transparency=1)).tolist() == [
        [[200, 0, 0], [255] * 3]
    ]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("picture", [GREY, COLOUR, np.dstack([COLOUR, GREY[::-1]])], ids=["L", "RGB", "RGBA"])
def test_every_form_of_a_picture_gives_the_same_pixels(tmp_path, picture, options):
    forms = [picture / 255, picture * np.uint16(257), np.asfortranarray(picture), Image.fromarray(picture)]
    forms += [(picture * np.uint16(257)).astype(">u2"), saved(picture, tmp_path / "a.png")]
    if picture.ndim == 2:
        forms += [picture[None], picture[..., None]]
    elif picture.shape[2] == 3:
        forms += [picture.transpose(2, 0, 1)]
    for form in forms:
        assert_allclose(unit(as_picture(form, **options)), unit(as_picture(picture, **options)), atol=1e-7)


def test_grey_is_unrounded_luma_and_leaves_grey_alone():
    assert_allclose(as_picture(COLOUR, grey=True), COLOUR @ [0.299, 0.587, 0.114] / 255, atol=1e-6)
    assert_array_equal(as_picture(np.dstack([GREY] * 3), grey=True), (GREY / 255).astype(np.float32))
    assert as_picture(GREY, grey=True, max_side=90) is GREY
    assert_array_equal(as_picture(GREY > 99), GREY > 99)


def test_scaling_goes_only_down_and_is_antialiased(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (90, 150))
    assert_allclose(as_picture(stripes, max_side=100)[:, 2:-2], np.full((30, 96), 0.5), atol=0.02)
    assert as_picture(stripes, max_side=1000).shape == (90, 300)
    assert as_picture(stripes[:1], max_side=10).shape == (1, 10)
    small = read_image(saved(COLOUR, tmp_path / "a.png"), max_side=30, grey=True)
    assert (small.shape, small.dtype) == ((20, 30), np.uint8)


def test_a_large_jpeg_decoded_at_reduced_size_looks_the_same(tmp_path):
    path = saved(load_sample_image("china.jpg")[:424], tmp_path / "a.jpg")
    assert np.abs(as_picture(path, max_side=75) - as_picture(read_image(path), max_side=75)).mean() < 0.01


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (GREY.astype(float), "divide values in 0..255 by 255"),
        (GREY / 255 - 0.5, r"must lie in \[0, 1\]"),
        (np.full((4, 4), np.nan), "NaN"),
        (GREY.astype(np.int64), "scale of int64"),
        (GREY[:0], "no pixels"),
        (GREY[0], r"not \(90,\)"),
        (np.zeros((8, 8, 2)), r"not \(8, 8, 2\)"),
        (np.zeros((2, 8, 8, 3)), r"not \(2, 8, 8, 3\)"),
    ],
)
def test_unclear_arrays_are_refused(array, message):
    with pytest.raises(ValueError, match=message):
        as_picture(array)


def test_unreadable_files_are_named_with_a_reason(tmp_path):
    whole = saved(COLOUR, tmp_path / "whole.jpg").read_bytes()
    for name, content in {"cut.jpg": whole[:-500], "empty.jpg": b"", "text.jpg": b"<html>"}.items():
        (tmp_path / name).write_bytes(content)
    reasons = {"cut.jpg": "truncated", "empty.jpg": "empty", "text.jpg": "not a picture", "no.jpg": "no such"}
    for name, reason in reasons.items():
        with pytest.raises(ItemError) as caught:
            read_image(tmp_path / name)
        error = pickle.loads(pickle.dumps(caught.value))
        assert reason in error.reason
        assert str(error) == f"{tmp_path / name}: {error.reason}"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_440, 10_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    content = bytearray(saved(GREY, tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ItemError, match="limit of 89,000,000 pixels"):
        read_image(tmp_path / "a.png")


def test_reading_pictures_does_not_import_torch():
    code = "import sys, gpuenc.io.images; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("shape", [(700, 801), (701, 800, 3), (2, 300_000)])
def test_a_picture_that_is_copied_in_strips_arrives_whole(tmp_path, rng, shape):
    pixels = rng.integers(256, size=shape, dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "large.bmp")
    assert_array_equal(read_image(tmp_path / "large.bmp"), pixels)


def test_a_bad_file_keeps_no_picture_waiting_for_the_cycle_collector(tmp_path):
    paths = [saved(COLOUR, tmp_path / "good.png"), tmp_path / "missing.png"]
    gc.disable()
    try:
        (_, picture), (_, error) = read_each(lambda path, _: read_image(path), list(enumerate(paths)))
        picture = weakref.ref(picture)
        assert picture() is None
    finally:
        gc.enable()
    assert "missing.png" in str(error)
