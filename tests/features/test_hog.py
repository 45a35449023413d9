import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import hog

import gpuenc as ge
from gpuenc.errors import SmallImageWarning
from gpuenc.recipes.recipe import load_recipe
from tests.features.hog import dense_hog
from tests.fixtures.pictures import stripes
from tests.references import SAME, distance


def test_scales_match_the_definition(grey, device):
    image = grey[60:130, 230:311]
    sets = ge.DenseHOG(5, (8, 12), device=device).transform([image])
    values, positions = map(
        np.concatenate, zip(dense_hog(image, 5, 8, 3, 0.005), dense_hog(image, 5, 12, 0, 0.005), strict=True)
    )
    assert 0.05 < (~values.any(axis=1)).mean() < 0.95  # the contrast threshold is at work
    assert distance(sets.values, values) < SAME
    assert distance(sets.positions, positions) < 1e-6
    assert sets.scales.unique_consecutive().tolist() == [16, 24]


def test_blocks_resemble_scikit_images(grey):
    image = grey[200:328, 100:260]
    theirs = hog(image, 9, (8, 8), (2, 2), "L2-Hys").reshape(15, 19, 36)
    # Its first block is centred on 7.5, and it gives each pixel wholly to one cell and one orientation.
    ours = ge.DenseHOG(contrast_threshold=0).transform([image[2:, 2:]]).values.numpy().reshape(15, 19, 36)
    likeness = (ours * theirs).sum(axis=2).mean()
    assert likeness > 0.95
    for order in (np.arange(36).reshape(2, 2, 9).swapaxes(0, 1), np.arange(36).reshape(4, 9)[:, ::-1]):
        assert (ours[..., order.ravel()] * theirs).sum(axis=2).mean() < likeness - 0.03


@pytest.mark.parametrize("t", range(9))
@pytest.mark.parametrize("turn", [0, 180])
def test_a_ramp_fills_its_own_orientation(t, turn):
    angle, (y, x) = np.radians((t + 0.5) * 20 + turn), np.mgrid[-8:8, -8:8]
    ramp = 0.5 + (x * np.cos(angle) + y * np.sin(angle)) / 30
    block = ge.DenseHOG().transform([ramp]).values.view(4, 9)
    np.testing.assert_allclose(block[:, t], 0.5, atol=0.005)


@given(st.integers(13, 50), st.integers(13, 50), st.integers(1, 20))
def test_blocks_lie_at_sifts_centres_and_ignore_the_sign_of_the_contrast(height, width, step):
    image = np.random.default_rng(step).random((height, width))
    sets = ge.DenseHOG(step).transform([image, 0.75 - image / 2])
    assert torch.equal(sets[:1].positions, ge.DenseSIFT(step, (4,)).transform([image]).positions)
    assert distance(sets[1], sets[0]) < SAME
    np.testing.assert_allclose(sets.values.norm(dim=1), 1, atol=1e-5)


@pytest.mark.parametrize(("kind", "width"), [(ge.DenseHOG, 36), (ge.FusedFeatures, 164)])
def test_awkward_pictures_give_zeros_or_no_rows(kind, width, grey, device):
    features, usual = kind(device=device), grey[200:260, 100:150]
    with pytest.warns(SmallImageWarning, match="item 1, item 2$"):
        sets = features.transform([np.full((40, 40), 0.5), grey[:8, :8], grey[:1, :1], grey[300:317], usual])
    assert sets.lengths.tolist() == [16, 0, 0, 79, 30]
    assert not sets[0].any()
    assert distance(sets[4], features.transform([usual])[0]) < SAME
    assert features.transform([]).values.shape == (0, width)


def test_gradients_reach_the_pixels(grey):
    image = torch.tensor(grey[200:220, 100:120], requires_grad=True)
    sets = ge.DenseHOG().transform([image])
    sets.values[0, 0].backward()
    assert distance(sets.values, dense_hog(grey[200:220, 100:120], 8, 8)[0]) < SAME
    assert image.grad.isfinite().all()
    assert image.grad.any()


@pytest.mark.parametrize(
    "settings",
    [{"step": 0}, {"cell_sizes": 8}, {"cell_sizes": [8, 6]}, {"contrast_threshold": -1}, {"append_xy": "no"}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ge.DenseHOG(**settings).fit()


class TestFusion:
    @pytest.mark.parametrize(
        ("parts", "width"),
        [
            (None, 164),
            ([ge.DenseHOG(5, (8, 12, 16)), ge.DenseSIFT(5, color=True)], 36 + 384),
            ((ge.KorniaSIFT(8, (5,)), ge.DenseSIFT(8, (5,))), 256),
        ],
    )
    def test_rows_join_the_parts_descriptors(self, photograph, device, parts, width):
        pictures = [photograph[200:260, 100:170], photograph[300:333, 50:99]]
        fused = ge.FusedFeatures(parts, append_xy=True, device=device).transform(pictures)
        parts = parts or [ge.DenseSIFT(step=8, bin_sizes=(4,), root=False), ge.DenseHOG(step=8)]
        alone = [part.transform(pictures) for part in parts]
        assert fused.values.shape[1] == width + 2
        assert distance(fused.values[:, :-2], torch.cat([sets.values for sets in alone], dim=1)) < SAME
        for sets in alone:
            assert torch.equal(fused.offsets, sets.offsets)
            assert distance(fused.values[:, -2:], sets.positions - 0.5) < 1e-6

    @pytest.mark.parametrize(
        ("parts", "message"),
        [
            ([ge.DenseSIFT(4, (4,)), ge.DenseHOG(8)], r"parts\[0\] has step 4.*parts\[1\] has step 8"),
            ([ge.DenseSIFT(8), ge.DenseHOG(8)], r"patches of \[16, 24, 32\].*patches of \[16\]"),
            ([ge.KorniaSIFT(8, (4,)), ge.DenseHOG(8)], r"centres at \[6.5\].*centres at \[6.0\]"),
            ([ge.DenseHOG(), ge.DenseHOG(append_xy=True)], r"parts\[1\] has append_xy"),
            ([ge.DenseHOG(step=0)], "step must be"),
            ([ge.DenseHOG(), "sift"], r"parts\[1\] must be"),
            (ge.DenseHOG(), "must be a list"),
            ([], "must be a list"),
        ],
    )
    def test_impossible_parts_are_refused_before_any_picture_is_read(self, parts, message):
        with pytest.raises(ValueError, match=message):
            ge.ImageEncoder(ge.FusedFeatures(parts)).fit(["missing.png"])

    def test_a_recipe_lists_the_parts_and_its_model_is_saved(self, tmp_path):
        (tmp_path / "fused.toml").write_text(
            """
            encoder = { class = "VLAD", n_clusters = 2 }
            [features]
            class = "FusedFeatures"
            [[features.parts]]
            class = "DenseSIFT"
            step = 6
            bin_sizes = [4]
            [[features.parts]]
            class = "DenseHOG"
            step = 6
            """
        )
        pictures = [stripes(angle, 0) for angle in (0, 45, 90)]
        model = load_recipe(str(tmp_path / "fused.toml")).encoder.fit(pictures)
        ge.save(model, tmp_path / "model.safetensors")
        vectors = ge.load(tmp_path / "model.safetensors").transform(pictures)
        assert vectors.shape == (3, 2 * 164)
        np.testing.assert_array_equal(vectors, model.transform(pictures))
