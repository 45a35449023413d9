import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import normalize

import gpuenc as ge
from gpuenc.concatenation import _aligned
from gpuenc.errors import ItemError, SmallImageWarning
from tests.fixtures.pictures import ANGLES, stripes

PICTURES = [stripes(angle, seed) for angle in ANGLES.values() for seed in range(3)]


def joined(weights=(3, 1), **options):
    parts = [
        ge.ImageEncoder(ge.DenseSIFT(bin_sizes=[4]), pca=8, encoder=ge.VLAD(3)),
        ge.ImageEncoder(ge.DenseSIFT(bin_sizes=[8]), encoder=ge.BagOfWords(5)),
    ]
    return ge.ConcatenatedEncoder(parts, weights, **{"random_state": 0, **options})


@pytest.fixture(scope="module")
def fitted():
    return joined().fit(PICTURES)


def test_parts_are_scaled_to_their_weights_and_the_whole_to_unit_length(device):
    encoder = joined(device=device)
    vectors = encoder.fit_transform(iter(PICTURES))
    first, second = (normalize(part.transform(PICTURES)) for part in encoder.parts_)
    assert encoder.dimension == 3 * 8 + 5
    assert_allclose(vectors, np.hstack([3 * first, second]) / np.sqrt(10), atol=1e-6)
    assert not hasattr(encoder.parts[0], "encoder_")
    assert encoder.transform([]).shape == (0, 29)
    tensors = encoder.transform([torch.tensor(picture, device=device) for picture in PICTURES])
    assert tensors.device.type == device
    assert_allclose(tensors.cpu(), vectors, atol=1e-5)


def test_a_part_without_descriptors_leaves_the_length_to_the_others(fitted):
    with pytest.warns(SmallImageWarning):
        partly, empty = fitted.transform([stripes(0, 0, side=20), stripes(0, 0, side=4)])
    assert np.linalg.norm(partly[:24]) == pytest.approx(1)
    assert not partly[24:].any()
    assert not empty.any()


def test_a_seed_repeats_the_saved_bytes_and_differs_between_parts(fitted, tmp_path):
    ge.save(fitted, tmp_path / "a")
    ge.save(clone(fitted).fit(PICTURES), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert_allclose(ge.load(tmp_path / "a").transform(PICTURES), fitted.transform(PICTURES), atol=1e-6)
    assert len({part.random_state for part in fitted.parts_}) == 2


def test_an_unreadable_picture_is_reported_once(tmp_path):
    items, failed, steps = [*PICTURES[:4], tmp_path / "missing.png", *PICTURES[4:]], [], []
    encoder = joined().fit(items, on_error=lambda i, _: failed.append(i), progress=lambda *s: steps.append(s))
    assert len(encoder.transform(items, on_error=lambda i, _: failed.append(i))) == 9
    assert failed == [4, 4]
    assert steps == sorted(steps)
    assert steps[-1][0] <= steps[-1][1]
    with pytest.raises(ItemError, match=r"missing\.png"):
        encoder.transform(items)


def test_rows_stay_aligned_when_one_part_alone_fails(fitted, tmp_path, monkeypatch):
    paths = [tmp_path / f"{place}.png" for place in range(len(PICTURES))]
    for path, picture in zip(paths, PICTURES, strict=True):
        Image.fromarray(picture).save(path)
    expected, failed, encode = fitted.transform(paths), [], ge.ImageEncoder._encode

    def lose_a_file(part, items, *rest):
        lost = 2 if part.pca else 8
        return encode(part, [*items[:lost], tmp_path / "gone.png", *items[lost + 1 :]], *rest)

    monkeypatch.setattr(ge.ImageEncoder, "_encode", lose_a_file)
    batches = list(fitted.transform_batches(paths, on_error=lambda index, _: failed.append(index)))
    indices, vectors = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(failed) == [2, 8]
    assert indices.tolist() == [0, 1, 3, 4, 5, 6, 7]
    assert_allclose(vectors, expected[indices], atol=1e-5)


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 30), max_size=8), st.integers(1, 9)), min_size=1, max_size=3)
)
def test_any_batches_are_aligned_without_reading_ahead(parts):
    starts = {}

    def stream(number, missing, size):
        kept = [index for index in range(31) if index not in missing]
        for start in range(0, len(kept), size):
            starts[number] = kept[start]
            yield kept[start : start + size], torch.tensor(kept[start : start + size])

    seen = []
    for indices, blocks in _aligned([stream(number, *part) for number, part in enumerate(parts)]):
        assert [block.tolist() for block in blocks] == [indices] * len(parts)
        assert max(starts.values()) <= indices[0]
        seen += indices
    assert seen == sorted(set(range(31)).difference(*(missing for missing, _ in parts)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": []}, "parts must be a list"),
        ({"parts": [ge.VLAD()]}, "part 0 must be an ImageEncoder"),
        ({"weights": [1]}, "each of the 2 parts"),
        ({"weights": [1, 0]}, r"weights\[1\] must be"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        joined().set_params(**options).fit(PICTURES)


def test_it_must_be_fitted():
    with pytest.raises(NotFittedError):
        joined().transform(PICTURES)
