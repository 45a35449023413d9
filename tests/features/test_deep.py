import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.nn.utils import prune

import gpuenc as ge
from gpuenc.errors import SmallImageWarning
from tests.fixtures.networks import small_cnn
from tests.fixtures.pictures import stripes
from tests.references import SAME, distance

RESNET, DINO = "resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PICTURES = [stripes(angle, seed) for angle in (0, 90) for seed in range(4)]
LABELS = [0] * 4 + [1] * 4


def normalised(picture, shape=None, resample=Image.Resampling.BILINEAR):
    channels = np.moveaxis(picture / np.float32(255), 2, 0)
    if shape is not None:
        channels = np.stack([Image.fromarray(channel).resize(shape[::-1], resample) for channel in channels])
    return torch.tensor((channels.clip(0, 1) - MEAN[:, None, None]) / STD[:, None, None])[None].float()


def rows_of(maps):
    return maps[0].flatten(1).T.detach()


def encoder_of(backbone, layer="second"):
    return ge.ImageEncoder(ge.DeepFeatures(backbone, layer), encoder=ge.VLAD(2), random_state=0)


@pytest.fixture
def picture(photograph):
    return photograph[150:214, 200:296]


@pytest.fixture
def folder(tmp_path):
    """A small timm model as the hub holds it."""
    config = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (folder := tmp_path / "weights").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_model(timm.create_model("test_resnet"), folder / "model.safetensors")
    return folder


@pytest.mark.downloads
def test_resnet_gives_the_columns_of_timms_map(picture, device):
    reference = timm.create_model(RESNET, pretrained=True, features_only=True).eval()(normalised(picture))
    for backbone, layer, stage in ((RESNET, 3, 3), (f"timm/{RESNET}", "layer2", 2), (RESNET, None, 4)):
        sets = ge.DeepFeatures(backbone, layer, device=device).transform([picture])
        assert distance(sets[0], rows_of(reference[stage])) < SAME
        assert sets.scales.unique().tolist() == [2 ** (stage + 1)]
    assert_allclose(sets.positions, [(x / 6, y / 4) for y in (1, 3) for x in (1, 3, 5)])


@pytest.mark.downloads
def test_dino_gives_patch_tokens_at_the_nearest_multiple_of_14(picture, device):
    network = timm.create_model(DINO, pretrained=True, dynamic_img_size=True).eval()
    tokens = network.forward_features(normalised(picture, (70, 98), Image.Resampling.BICUBIC)).detach()
    sets = ge.DeepFeatures(DINO, "norm", device=device).transform([picture, picture[:1, :1]])
    assert sets.lengths.tolist() == [5 * 7, 1]
    assert distance(sets[0], tokens[0, 1:]) < SAME


@pytest.mark.parametrize("processor", ["AVX2", "AVX512"])
def test_class_and_register_tokens_are_left_out(picture, processor, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)  # it picks the product
    network = timm.create_model("test_vit", reg_tokens=4, dynamic_img_size=True).eval()
    sets = ge.DeepFeatures(network, "norm", mean=MEAN, std=STD).transform([picture])
    assert distance(sets[0], network.forward_features(normalised(picture))[0, 5:].detach()) < SAME


def test_torchvision_transformers_with_a_fixed_size_or_channels_last(picture):
    vit = torchvision.models.VisionTransformer(48, 8, num_layers=1, num_heads=2, hidden_dim=10, mlp_dim=8)
    assert ge.DeepFeatures(vit, "encoder").transform([picture])[0].shape == (36, 10)
    with pytest.raises(ValueError, match="only the size 48"):
        ge.DeepFeatures(vit, "encoder", sizes=[64]).transform([picture])
    swin = torchvision.models.SwinTransformer([4, 4], 6, [2], [1], [4, 4]).eval()
    expected = swin.features(normalised(picture)).flatten(0, 2).detach()
    assert distance(ge.DeepFeatures(swin, "features").transform([picture])[0], expected) < SAME


@pytest.mark.parametrize(
    ("keep_aspect", "shapes"), [(True, [(54, 76), (27, 38)]), (False, [(64, 64), (32, 32)])]
)
def test_each_size_adds_its_rows(picture, keep_aspect, shapes, device):
    network = small_cnn().eval()
    parts = [rows_of(network[:2](normalised(picture, shape))) for shape in shapes]
    features = ge.DeepFeatures(network, "second", sizes=[64, 32], keep_aspect=keep_aspect, device=device)
    sets = features.transform([picture])
    assert distance(sets[0], torch.cat(parts)) < SAME
    assert sets.scales.tolist() == [4] * len(parts[0]) + [8] * len(parts[1])


@pytest.mark.parametrize(("layer", "depth", "size"), [("second", 2, None), (None, 3, 20)])
def test_a_window_is_described_as_its_crop(picture, layer, depth, size, device):
    network, corners = small_cnn().eval()[:depth], [(64, 0, 0), (64, 0, 24)]
    corners += [(32, y, x) for y in (0, 24) for x in (0, 24, 48)]
    crops = [normalised(picture[y : y + side, x : x + side], size and (size, size)) for side, y, x in corners]
    expected = torch.stack([network(crop).reshape(network(crop).shape[1], -1).mean(dim=1) for crop in crops])
    features = ge.DeepFeatures(
        network, layer, windows=[64, 32], window_step=24, window_size=size, device=device
    )
    with pytest.warns(SmallImageWarning, match="item 0"):
        sets = features.transform([picture[:31], picture])
    assert distance(sets[1], expected.detach()) < SAME
    assert sets.scales.tolist() == [side for side, _, _ in corners]
    assert_allclose(sets.positions, [((x + side / 2) / 96, (y + side / 2) / 64) for side, y, x in corners])


@pytest.mark.parametrize(
    "options", [{}, {"sizes": [40, 24]}, {"sizes": [40], "windows": [8], "window_step": 16}]
)
def test_mixed_sizes_in_any_thread_give_what_each_gives_alone(photograph, options, device):
    shapes = [(40, 60), (1, 1), (17, 500), (40, 60), (8, 8), (60, 40), (41, 60), (40, 60)]
    pictures = [photograph[9 * place :, :][:height, :width] for place, (height, width) in enumerate(shapes)]
    features = ge.DeepFeatures(small_cnn(), "second", device=device, **options).fit()
    with ThreadPoolExecutor(4) as pool:
        alone = ge.Descriptors.concatenate(list(pool.map(lambda one: features.transform([one]), pictures)))
    together = features.transform(pictures)
    assert together.lengths.tolist() == alone.lengths.tolist()
    assert together.lengths.min() > 0
    for column in ("values", "positions", "scales"):
        assert_allclose(getattr(together, column), getattr(alone, column), atol=1e-5)
    assert features.transform([]).values.shape == (0, 6)


def test_a_network_for_grey_pictures(picture):
    network = nn.Conv2d(1, 2, 4, 4)
    expected = network(torch.tensor(picture @ [0.299, 0.587, 0.114] / 255 - 0.5).float()[None, None] / 2)
    assert (
        distance(ge.DeepFeatures(network, mean=[0.5], std=[2]).transform([picture])[0], rows_of(expected))
        < SAME
    )


def test_later_layers_never_run_and_the_module_is_left_as_it_was(picture, device):
    network, calls = small_cnn(), []
    network.head.register_forward_pre_hook(lambda *_: calls.append("head"))
    before = copy.deepcopy(network.state_dict())
    ge.DeepFeatures(network, "second", device=device, precision="bfloat16").transform([picture])
    assert not calls
    assert all(
        part.training and not part._forward_hooks and "forward" not in vars(part)
        for part in network.modules()
    )
    assert all(weight.requires_grad and weight.is_contiguous() for weight in network.parameters())
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_a_fit_keeps_the_weights_of_its_time(picture):
    network = small_cnn()
    fitted, unfitted = ge.DeepFeatures(network, "second").fit(), ge.DeepFeatures(network, "second")
    before = unfitted.transform([picture])[0]
    network.second[0].bias.data += 1
    assert distance(fitted.transform([picture])[0], before) < SAME
    assert distance(unfitted.transform([picture])[0], before + 1) < SAME


def test_the_callers_precision_settings_change_nothing(picture, device):
    features, inside = ge.DeepFeatures(network := small_cnn(), sizes=[50], device=device), []
    expected = features.transform([picture])[0]
    switch = torch.backends.mkldnn.matmul if device == "cpu" else torch.backends.cuda.matmul
    network.head.register_forward_pre_hook(lambda *_: inside.append(switch.fp32_precision))
    torch.set_float32_matmul_precision("medium")
    try:
        setting = switch.fp32_precision
        with torch.autocast(device):
            assert distance(features.transform([picture])[0], expected) < 1e-6
        assert (switch.fp32_precision, torch.get_float32_matmul_precision()) == (setting, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(inside) == {"ieee"}


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_is_near_and_is_saved(picture, precision, tmp_path, device):
    features = ge.DeepFeatures(network := small_cnn(), device=device)
    exact, half = (
        features.transform([picture])[0],
        features.set_params(precision=precision).transform([picture])[0],
    )
    assert half.dtype == torch.float32
    assert 1e-6 < distance(half, exact) < 0.03
    ge.save(features.fit(), tmp_path / "model")
    assert_array_equal(
        ge.load(tmp_path / "model", device=device, backbone=network).transform([picture])[0], half
    )


def test_searching_cloning_and_pickling_read_the_weights_once(folder, monkeypatch):
    ge.DeepFeatures(folder).fit()
    monkeypatch.setattr(timm, "create_model", None)
    model = make_pipeline(encoder_of(str(folder), 1), ge.LinearSVC())
    grid = {"imageencoder__features__layer": [0, 1]}
    best = GridSearchCV(model, grid, cv=2, error_score="raise").fit(PICTURES, LABELS).best_estimator_
    pickled = pickle.dumps(best)
    assert len(pickled) < (folder / "model.safetensors").stat().st_size / 10
    for other in (pickle.loads(pickled), clone(best).fit(PICTURES, LABELS)):
        assert_array_equal(other.decision_function(PICTURES), best.decision_function(PICTURES))


def test_a_folder_brings_its_preprocessing_and_may_move_but_not_change(folder, picture, tmp_path):
    sets = ge.DeepFeatures(folder, 1).transform([picture])
    assert_array_equal(
        sets[0], ge.DeepFeatures(folder, 1, mean=[0.5] * 3, std=[0.25] * 3).transform([picture])[0]
    )
    ge.save(model := encoder_of(folder, 1).fit(PICTURES), path := tmp_path / "model")
    assert_array_equal(ge.load(path).transform(PICTURES), model.transform(PICTURES))

    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"no config\.json and no model\.safetensors in .*hf download"):
        ge.load(path)
    assert_array_equal(ge.load(path, backbone=moved).transform(PICTURES), model.transform(PICTURES))
    moved.rename(folder)
    safetensors.torch.save_model(timm.create_model("test_resnet"), folder / "model.safetensors")
    with pytest.raises(ValueError, match="weights differ"):
        ge.load(path)


def test_load_takes_a_users_module_back(tmp_path):
    model = encoder_of(network := small_cnn()).fit(PICTURES)
    network.second[0].bias.data += 1  # training goes on after the fit
    ge.save(model, path := tmp_path / "model")
    loaded = ge.load(path, backbone=small_cnn())
    for other in (loaded, pickle.loads(pickle.dumps(loaded)), clone(loaded).fit(PICTURES)):
        assert_array_equal(other.transform(PICTURES), model.transform(PICTURES))
    for backbone, message in ((None, "backbone=module"), (network, "differ"), (small_cnn(1), "differ")):
        with pytest.raises(ValueError, match=f"cannot load .*{message}"):
            ge.load(path, backbone=backbone)


def test_pickled_weights_are_never_read(folder, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"no model\.safetensors"):
        ge.DeepFeatures(folder).fit()
    (folder / "model.safetensors").write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match="timm cannot build"):
        ge.DeepFeatures(folder).fit()


def test_a_hub_repository_is_read_by_its_config(folder, picture, monkeypatch):
    for client in (huggingface_hub, timm.models._hub):
        monkeypatch.setattr(client, "hf_hub_download", lambda repository, file, **_: folder / file)
    expected = ge.DeepFeatures(folder).transform([picture])[0]
    assert_array_equal(ge.DeepFeatures("hf-hub:mocked/present").transform([picture])[0], expected)


def test_missing_weights_say_how_to_get_them(monkeypatch):
    def unreachable(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    for name, message in (
        ("mocked/missing", "hf download mocked/missing --local-dir FOLDER"),
        ("resnet18.a0", f"it has .*{RESNET}"),
        ("resnot", "list_pretrained"),
    ):
        with pytest.raises(ValueError, match=message):
            ge.DeepFeatures(name).fit()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": "third"}, "no layer 'third'. Its layers are first, first.0, .*second"),
        ({"backbone": RESNET, "layer": 5}, r"stages are 0 \(act1\), .*4 \(layer4\)"),
        ({"backbone": RESNET, "layer": "layer3.1.conv"}, r"layer3\.1\.conv2"),
        ({"backbone": nn.Flatten(0)}, r"a map, tokens or a vector for each picture, not shape"),
        ({"backbone": nn.Linear(7, 2)}, "fails on a picture of 3 × 224 × 224; set `sizes`"),
        ({"backbone": nn.Threshold(9, np.nan)}, "NaN"),
        ({"backbone": 3}, "backbone must be"),
        ({"sizes": 256}, "sizes must be a list"),
        ({"sizes": [10**6]}, "at most 4096"),
        ({"sizes": [64], "windows": [65]}, "does not fit"),
        ({"mean": [0, 0, 0]}, "mean and std"),
        ({"precision": "half"}, "precision must be one of"),
    ],
)
def test_errors_name_their_cause(picture, settings, message):
    with pytest.raises(ValueError, match=message):
        ge.DeepFeatures(**{"backbone": small_cnn(), **settings}).transform([picture])


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.pool = nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(3)
        self.hidden = nn.Linear(36, 5)

    def forward(self, pictures):
        return self.hidden(self.pool(self.convolution(pictures)).view(len(pictures), -1))


def test_a_network_may_flatten_its_maps_by_view(picture):
    network = Flattening()
    rows = ge.DeepFeatures(network, "hidden").transform([picture]).values
    assert distance(rows, network(normalised(picture)).detach()) < SAME


def test_a_pruned_network_gives_its_own_maps(picture):
    network = small_cnn().eval()
    prune.l1_unstructured(network.second[0], "weight", 0.5)
    rows = ge.DeepFeatures(network, "second").transform([picture]).values
    assert distance(rows, rows_of(network[:2](normalised(picture)))) < SAME


@pytest.mark.parametrize(
    "options",
    [
        {"padding": (2, 1), "stride": (1, 2), "dilation": 2},
        {"bias": False},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"groups": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("pruned", [False, True])
def test_large_convolutions_give_their_own_maps(picture, options, pruned, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    network = nn.Sequential(nn.Conv2d(3, 128, 8, stride=8), nn.Conv2d(128, 256, 3, **options))
    if pruned:
        prune.l1_unstructured(network[1], "weight", 0.5)
    features = ge.DeepFeatures(network, device="cpu").fit()
    for part in (picture, picture[:48, :56]):
        assert distance(features.transform([part])[0], rows_of(network(normalised(part)))) < SAME
    rough = features.set_params(precision="bfloat16").transform([part])[0]
    assert SAME < distance(rough, rows_of(network(normalised(part)))) < 0.05


def test_a_convolution_may_change_its_geometry_as_it_runs(picture, monkeypatch):
    class Shared(nn.Sequential):
        def forward(self, pixels):
            maps, total = self[0](pixels), 0
            for gap in (2, 1):
                self[1].dilation = self[1].padding = gap, gap
                total = total + self[1](maps)
            return total

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    network = Shared(nn.Conv2d(3, 128, 8, stride=8), nn.Conv2d(128, 128, 3, padding=1))
    found = ge.DeepFeatures(network, device="cpu").transform([picture])[0]
    assert distance(found, rows_of(network(normalised(picture)))) < SAME


def test_a_grey_network_is_told_what_it_needs(picture):
    with pytest.raises(ValueError, match="one `mean` and one `std` if it takes grey"):
        ge.DeepFeatures(nn.Conv2d(1, 4, 3)).transform([picture])


def test_a_pickle_keeps_the_weights_of_the_fit_when_the_module_is_trained_on():
    network = small_cnn()
    encoder = encoder_of(network).fit(PICTURES)
    vectors = encoder.transform(PICTURES)
    network.second[0].weight.data += 1
    assert_array_equal(pickle.loads(pickle.dumps(encoder)).transform(PICTURES), vectors)
