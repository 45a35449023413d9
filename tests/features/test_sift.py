import numpy as np
import pytest
import torch
from PIL import Image

import gpuenc as ge
from gpuenc.errors import SmallImageWarning
from gpuenc.functional import dense_sift
from tests import references
from tests.references import SAME, distance


@pytest.fixture(params=[ge.DenseSIFT, ge.KorniaSIFT])
def make(request, device):
    return lambda **settings: request.param(device=device, **settings)


def centres(sets, shape):
    return sets.positions.cpu().numpy() * shape[::-1] - 0.5


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize(("step", "bin_size"), [(4, 4), (8, 4), (3, 5), (4, 8)])
def test_function_has_vlfeats_frames_and_descriptors(vlfeat, grey, device, step, bin_size):
    image = grey[100:301, 50:307]
    frames, expected, _ = vlfeat.dense_sift(image, step, bin_size)
    sets = dense_sift([torch.tensor(image, device=device)], step, bin_size)
    np.testing.assert_allclose(centres(sets, image.shape), frames, atol=1e-3)
    textured = expected.any(axis=1)
    assert cosines(sets.values.cpu().numpy()[textured], expected[textured]).min() >= 0.9999
    assert distance(sets.values, expected) < SAME


def test_scales_match_vlfeat(vlfeat, grey, device):
    image = grey[:200, 100:357]
    frames, expected = vlfeat.phow(image, 4, (4, 6, 8))
    sets = ge.DenseSIFT(device=device).transform([image])
    np.testing.assert_allclose(centres(sets, image.shape), frames, atol=1e-3)
    assert 0.05 < (~expected.any(axis=1)).mean() < 0.95  # the contrast threshold is at work
    assert distance(sets.values, expected) < SAME
    assert sets.scales.unique_consecutive().tolist() == [16, 24, 32]


def test_colour_joins_opponent_channels_under_lumas_contrast(photograph, device):
    red, green, blue = np.moveaxis(photograph[60:120, 230:300] / 255, 2, 0)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    channels = luma, (red - green) / 2**0.5 + luma / 100, (red + green - 2 * blue) / 6**0.5 + luma / 100
    expected = np.hstack([references.dense_sift(c, 4, 6, 0, 1, 0.005 * (c is luma))[0] for c in channels])
    expected *= expected[:, :128].any(axis=1, keepdims=True)
    features = ge.DenseSIFT(
        np.uint8(4),
        np.array([6]),
        contrast_threshold=np.float64(0.005),
        root=False,
        color=True,
        device=device,
    )
    assert distance(features.transform([photograph[60:120, 230:300]]).values, expected) < 5 * SAME


def test_kornia_describes_the_same_places_in_the_same_layout(grey, device):
    image = grey[200:300, 100:233]
    ours, theirs = (
        kind(4, (4, 5, 8), device=device).transform([image]) for kind in (ge.DenseSIFT, ge.KorniaSIFT)
    )
    assert np.abs(centres(ours, image.shape) - centres(theirs, image.shape)).max() < 0.501
    both = (ours.values.any(dim=1) & theirs.values.any(dim=1)).numpy()
    assert both.mean() > 0.9
    assert cosines(ours.values.numpy()[both], theirs.values.numpy()[both]).mean() > 0.93


def test_every_form_of_a_picture_gives_the_same_descriptors(make, photograph, device, tmp_path):
    picture = photograph[200:250, 100:170]
    Image.fromarray(picture).save(tmp_path / "picture.png")
    planar = np.moveaxis(picture, 2, 0)
    forms = [
        picture / 255,
        planar,
        planar.astype(np.uint16) * 257,
        Image.fromarray(picture),
        tmp_path / "picture.png",
    ]
    tensors = [torch.tensor(form, device=device) for form in (picture, planar, planar / 255)]
    for color in (False, True):
        expected = make(color=color).transform([picture]).values
        for rows in [
            *make(color=color).transform(forms + tensors),
            *make(color=color).transform(tensors[1][None]),
        ]:
            assert distance(rows, expected) < SAME * (5 if color else 1)


def test_grey_pictures_in_any_layout(make, photograph):
    picture = photograph[200:250, 100:170, 0]
    forms = [
        picture,
        picture[None],
        picture[..., None],
        np.dstack([picture] * 3),
        torch.tensor(picture[None]),
    ]
    for color in (False, True):
        first, *others = make(color=color).transform(forms)
        assert all(distance(rows, first) < SAME for rows in others)


def test_awkward_pictures_leave_the_rest_untouched(make, grey):
    awkward = [np.full((40, 40), 0.5), grey[:8, :8], grey[:1, :1], grey[300:317, :500]]
    with pytest.warns(SmallImageWarning, match="item 1, item 2, item 3$"):
        sets = make().transform([*awkward, grey[200:260, 100:150]])
    assert sets.values.isfinite().all()
    assert len(sets[0]) > 0
    assert not sets[0].any()
    assert distance(sets[4], make().transform([grey[200:260, 100:150]])[0]) < SAME


def test_xy_is_appended(make, grey):
    sets = make(append_xy=True).transform([grey[:40, :50]])
    assert sets.values.shape[1] == 130
    assert torch.equal(sets.values[:, 128:], sets.positions - 0.5)


def test_results_are_on_the_device_of_tensors_and_otherwise_on_the_cpu(make, grey, device):
    assert make().transform([grey[:40, :50]]).device.type == "cpu"
    assert make().transform([torch.tensor(grey[:40, :50], device=device)]).device.type == device
    assert len(make().transform([])) == 0


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda image: image * 255, r"item 1.*\[0, 1\]"),
        (lambda image: image * np.nan, "item 1.*NaN"),
        (lambda image: (image * 255).astype(np.int64), "item 1.*int64"),
        (lambda image: image[0], r"item 1.*\(50,\)"),
    ],
)
def test_bad_pixels_name_their_item(grey, wrap, spoil, message):
    with pytest.raises(ValueError, match=message):
        dense_sift([wrap(grey[:40, :50]), wrap(spoil(grey[:40, :50]))])


def test_a_lone_picture_is_not_taken_for_a_batch(grey, photograph):
    for lone in (grey, photograph, "picture.jpg", Image.fromarray(photograph)):
        with pytest.raises((TypeError, ValueError), match=r"pass it as \["):
            ge.DenseSIFT().transform(lone)


@pytest.mark.parametrize(
    "settings",
    [
        {"step": 0},
        {"step": 2.5},
        {"bin_sizes": 4},
        {"bin_sizes": []},
        {"root": "no"},
        {"contrast_threshold": -1},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ge.DenseSIFT(**settings).fit()


def test_float64_tensors_give_float64_and_gradients(rng):
    image = torch.tensor(rng.random((5, 6, 1)), requires_grad=True)
    assert (
        distance(
            dense_sift([image], 1, 1).values, references.dense_sift(image.numpy(force=True)[..., 0], 1, 1)[0]
        )
        < 1e-6
    )
    assert torch.autograd.gradcheck(lambda image: dense_sift([image], 1, 1).values, image, fast_mode=True)


def test_three_planes_are_not_silently_three_images(rng):
    with pytest.warns(UserWarning, match="three grey images"):
        assert len(dense_sift(rng.random((3, 20, 20)))) == 3
