import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.chunks import within_free_memory
from gpuenc.errors import ItemError, SmallImageWarning
from tests import references
from tests.fixtures.descriptors import write_tar
from tests.fixtures.pictures import write_classes
from tests.references import SAME, distance, unit

PYRAMID = [(1, 1), (2, 2), (3, 1)]


@pytest.fixture
def images(photograph):
    """Crops of mixed sizes; the upper ones have flat sky."""
    return [photograph[y : y + 60 + y // 20, 200 + y // 2 : 280 + y // 2] for y in range(0, 350, 35)]


@pytest.fixture
def unfitted(device):
    return ge.ImageEncoder(pca=8, encoder=ge.FisherVector(5, pyramid=PYRAMID), random_state=0, device=device)


@pytest.mark.parametrize("append_xy", [False, True])
def test_vectors_follow_the_definition_from_pixels_on(unfitted, images, append_xy):
    encoder = unfitted.set_params(features=ge.DenseSIFT(append_xy=append_xy)).fit(images)
    image = images[5] @ np.array([0.299, 0.587, 0.114]) / 255
    scales = [references.dense_sift(image, 4, b, int(1.5 * (8 - b)), b / 6, 0.005, True) for b in (4, 6, 8)]
    x, positions = map(np.concatenate, zip(*scales, strict=True))
    x = np.hstack(
        [(x - encoder.pca_.mean_) @ encoder.pca_.components_.T, (positions - 0.5)[:, : 2 * append_xy]]
    )
    x = x.astype(np.float32)  # the narrow component of flat areas is fitted to the rounded rows
    fitted = encoder.encoder_.mixture_
    mixture = fitted.weights_, fitted.means_, fitted.covariances_
    parts = [
        references.fisher_vector(x[inside], *mixture)
        for inside in references.regions(positions.astype("f"), PYRAMID)
    ]
    assert distance(encoder.transform(images)[5], unit(np.concatenate(parts))) < SAME


def test_devices_and_back_ends_agree_on_flat_areas_too(unfitted, images):
    images.append(np.full((50, 50), 128, np.uint8))
    vectors = unfitted.fit(images).transform(images)
    with ge.use_backend("torch"):
        expected = unfitted.set_params(device="cpu").transform(images)
    assert max(map(distance, vectors, expected)) < SAME


def test_batch_size_changes_neither_model_nor_vectors(unfitted, images, monkeypatch):
    expected = unfitted.set_params(n_samples=1500).fit(images).transform(images)
    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda device: 1)
    indices, batches = zip(*clone(unfitted).fit(images).transform_batches(images), strict=True)
    assert [batch.tolist() for batch in indices] == [[index] for index in range(10)]
    assert distance(np.vstack(batches), expected) < SAME


@pytest.mark.parametrize(("n_samples", "read"), [(40, 10), (4, 4), (10**6, 10)])
def test_fit_takes_a_bounded_even_sample_of_real_rows(unfitted, images, monkeypatch, n_samples, read):
    samples = []
    monkeypatch.setattr(ge.FisherVector, "fit", lambda encoder, sets: samples.append(sets) or encoder)
    unfitted.set_params(n_samples=n_samples, pca=None).fit(images)
    available = ge.DenseSIFT().transform(images).lengths.clamp(max=n_samples // read)
    assert sorted(filter(None, samples[0].lengths.tolist())) == sorted(available.tolist())[:read]


def test_large_pictures_are_scaled_down(unfitted, images, photograph, device):
    encoder = unfitted.set_params(max_side=100).fit(images)
    small = Image.fromarray((photograph[..., 0] / 255).astype("f")).resize(
        (100, 67), Image.Resampling.BICUBIC
    )
    vectors = encoder.transform(
        [np.asarray(small).clip(0, 1), photograph[..., 0], torch.tensor(photograph[..., 0], device=device)]
    )
    assert max(distance(vector, vectors[0]) for vector in vectors) < SAME


def test_tensors_give_tensors(unfitted, images, device):
    vectors = unfitted.fit(images).transform([torch.tensor(image, device=device) for image in images])
    assert vectors.device.type == device
    assert distance(vectors, unfitted.transform(images)) < SAME


def test_small_pictures_are_named_and_get_zeros(unfitted, images, tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "dot.png")
    items = [images[0], tmp_path / "dot.png", np.zeros((1, 1)), images[1]]
    with pytest.warns(SmallImageWarning, match=r"dot\.png, item 2$"):
        vectors = unfitted.fit(images + items).transform(items)
    assert not vectors[1:3].any()
    assert distance(vectors[[0, 3]], unfitted.transform(images[:2])) < SAME
    with pytest.warns(SmallImageWarning):
        assert not unfitted.transform(items[1:3]).any()
    with pytest.raises(ValueError, match="none of the 2 images"):
        unfitted.fit(items[1:3])


def test_a_bad_file_is_raised_or_handed_over(unfitted, images, tmp_path):
    (tmp_path / "empty.jpg").touch()
    items, failures, steps = [images[0], tmp_path / "empty.jpg", images[1]], [], []
    with pytest.raises(ItemError, match=r"empty\.jpg"):
        unfitted.fit(images).transform(items)
    vectors = unfitted.transform(
        items, on_error=lambda *pair: failures.append(pair), progress=lambda *pair: steps.append(pair)
    )
    assert [index for index, _ in failures] == [1]
    assert steps[-1] == (3, 3)
    assert distance(vectors, unfitted.transform(images[:2])) < SAME


def test_fit_transform_takes_an_iterator_and_lazy_or_damaged_pil_images(unfitted, photograph, tmp_path):
    Image.fromarray(photograph).save(whole := tmp_path / "whole.png")
    (cut := tmp_path / "cut.png").write_bytes(whole.read_bytes()[:9000])
    failures = []
    with Image.open(whole) as good, Image.open(cut) as bad:
        unfitted.set_params(max_side=np.uint8(100))
        vectors = unfitted.fit_transform(
            iter([good, good, good, bad]), on_error=lambda _, error: failures.append(str(error))
        )
    assert distance(vectors, unfitted.transform([whole] * 3)) < SAME
    assert [failure[:34] for failure in failures] == ["item 3: the picture cannot be read"]


def test_a_fitted_model_does_not_follow_its_parameters(unfitted, images):
    expected = unfitted.set_params(features=ge.DenseSIFT()).fit_transform(images)
    np.testing.assert_array_equal(unfitted.set_params(features__step=9).transform(images), expected)


def test_many_pictures_shared_among_cores_keep_their_order(unfitted, images, monkeypatch):
    expected = unfitted.set_params(max_side=90).fit_transform(images)
    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda device: 800_000 * torch.get_num_threads())
    repeats = torch.get_num_threads()
    assert distance(unfitted.transform(images * repeats), np.tile(expected, (repeats, 1))) < SAME


def test_files_decoded_in_processes_give_the_same_vectors(unfitted, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, failures = [f"{index}.png" for index in range(len(images))], []
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(name)
    expected = unfitted.fit(images).transform(images)
    monkeypatch.setattr("gpuenc.features.reader._needs_processes", lambda *_: True)
    vectors = unfitted.transform(
        ["missing.png", *names], on_error=lambda _, error: failures.append(error.item)
    )
    assert failures == ["missing.png"]
    assert distance(vectors, expected) < SAME


def test_tar_members_are_decoded_in_processes_too(unfitted, images, tmp_path, monkeypatch):
    Image.fromarray(images[5]).save(path := tmp_path / "a.png")
    items = ge.read_dataset(write_tar(tmp_path / "a.tar", [("a.png", path.read_bytes())])).items
    expected = unfitted.fit(images).transform(images[5:6])
    monkeypatch.setattr("gpuenc.features.reader._needs_processes", lambda *_: True)
    assert distance(unfitted.transform(items), expected) < SAME


def test_a_seed_gives_the_same_bytes_and_parameters_stay_unfitted(unfitted, images, tmp_path):
    for name in ("first", "second"):
        ge.save(unfitted.fit(images), tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    with pytest.raises(NotFittedError):
        unfitted.encoder.transform([np.ones((1, 8))])
    with pytest.raises(NotFittedError):
        clone(unfitted).transform(images)


@pytest.mark.parametrize("features", [ge.DenseSIFT(), ge.KorniaSIFT()], ids=["DenseSIFT", "KorniaSIFT"])
def test_grid_search_tells_stripes_apart(unfitted, rng, features):
    stripes = np.tile(np.sin(np.arange(48)), (48, 1)) / 4 + 0.5
    images = [(stripes.T if item % 2 else stripes) + rng.uniform(-0.2, 0.2, (48, 48)) for item in range(8)]
    model = make_pipeline(unfitted.set_params(features=features), ge.LinearSVC())
    search = GridSearchCV(model, {"imageencoder__encoder__n_components": [2, 3]}, cv=2, error_score="raise")
    assert search.fit(images, ["across", "down"] * 4).best_score_ == 1


@pytest.mark.parametrize(
    "settings", [{"pca": 0.9}, {"max_side": 0}, {"features": "sift"}, {"encoder": ge.PCA()}]
)
def test_bad_settings_are_named_before_any_file_is_read(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ge.ImageEncoder(**settings).fit(["missing.jpg"])


def test_fit_fits_its_copy_of_the_features(unfitted, images, monkeypatch):
    monkeypatch.setattr(ge.DenseSIFT, "fit", lambda self, X=None: setattr(self, "seen_", True))
    unfitted.set_params(features=ge.DenseSIFT()).fit(images)
    assert (unfitted.features_.seen_, hasattr(unfitted.features, "seen_")) == (True, False)


@pytest.mark.parametrize(("count", "rows", "read"), [(300, 9, 10), (3000, 9, 30), (3000, 1, 50)])
def test_fit_reads_more_of_a_larger_collection_or_of_smaller_sets(monkeypatch, count, rows, read):
    samples = []
    monkeypatch.setattr("gpuenc.pipeline.SAMPLED_IMAGES", 10)
    monkeypatch.setattr(ge.FisherVector, "fit", lambda encoder, sets: samples.append(sets.values[:, 0]))
    sets = [np.full((rows, 2), index) for index in range(count)]
    ge.ImageEncoder(ge.StoredFeatures(), n_samples=50, random_state=0).fit(sets)
    assert (len(samples[0]), len(samples[0].unique())) == (50, read)
    assert samples[0].max() - samples[0].min() > count / 2


def test_stored_sets_stream_in_batches_sized_by_their_rows(rng, device, monkeypatch):
    matrices = [rng.normal(size=(rows, 6)).astype("f") for rows in (5, 0, 5, 900, 5, 5)]
    sets = ge.Descriptors.from_list(matrices, [rng.random((len(x), 2)) for x in matrices])
    encoder = ge.ImageEncoder(
        ge.StoredFeatures(append_xy=True), pca=3, encoder=ge.VLAD(2, pyramid=PYRAMID), device=device
    ).fit(sets)
    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda device: 10_000)
    with pytest.warns(SmallImageWarning, match="item 1$"):
        indices, batches = zip(*encoder.transform_batches(sets), strict=True)
    assert [batch.tolist() for batch in indices] == [[0, 1, 2], [3], [4, 5]]
    assert (
        distance(np.vstack(batches), encoder.encoder_.transform(encoder.pca_.transform(sets).with_xy()))
        < SAME
    )


@pytest.fixture
def memory(monkeypatch):
    """A GPU with room for `pixels`, and the numbers of pictures in the batches that were too much for it."""
    state, describe = SimpleNamespace(pixels=np.inf, refused=[]), ge.DenseSIFT.describe

    def limited(self, pixels, sizes):
        if len(pixels) > state.pixels:
            state.refused.append(len(sizes))
            raise torch.OutOfMemoryError("CUDA out of memory")
        return describe(self, pixels, sizes)

    monkeypatch.setattr(ge.DenseSIFT, "describe", limited)
    return state


def test_running_out_of_memory_halves_the_batch_for_good(unfitted, grey, memory, monkeypatch):
    images = [grey[y : y + 40, 300:340] for y in range(0, 320, 10)]
    expected = unfitted.set_params(max_side=None).fit_transform(images)
    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda _: 8.5 * ge.DenseSIFT().footprint(40, 40))
    memory.pixels = 3 * 40 * 40
    unfitted.fit(images)
    assert memory.refused == [8, 4]
    assert distance(unfitted.transform(images), expected) < SAME


def test_a_lone_item_that_does_not_fit_is_named(unfitted, images, grey, memory):
    expected, failures = unfitted.fit_transform(images), []
    memory.pixels, items = 10_000, [*images[:4], grey[:200, :200], *images[4:]]
    with pytest.raises(ItemError, match="item 4: it does not fit"):
        unfitted.transform(items)
    assert (
        distance(unfitted.transform(items, on_error=lambda index, _: failures.append(index)), expected) < SAME
    )
    memory.pixels = 0  # the GPU is at fault, so nothing may be skipped
    with pytest.raises(ItemError, match="item 0: it does not fit"):
        unfitted.transform(items, on_error=lambda index, _: failures.append(index))
    assert failures == [4]


@pytest.mark.parametrize(("free", "expected"), [(2**36, 2**30), (2**31, 2**29), (0, 2**28)])
def test_batches_shrink_to_the_free_memory(monkeypatch, free, expected):
    for name, value in {
        "mem_get_info": (free, 2**37),
        "memory_reserved": 2**32,
        "memory_allocated": 2**31,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert within_free_memory(2**30, torch.device("cuda")) == expected


@pytest.mark.parametrize("to_tensor", [False, True])
def test_an_image_folder_gives_the_vectors_of_its_files(unfitted, tmp_path, to_tensor):
    from torchvision import datasets, transforms

    write_classes(tmp_path, 2)
    (tmp_path / "slanted/1.png").write_bytes(b"")
    folder = datasets.ImageFolder(tmp_path, transforms.ToTensor() if to_tensor else None)
    paths, failures = [path for path, _ in folder.samples if not path.endswith("slanted/1.png")], []
    vectors = unfitted.fit_transform(folder, on_error=lambda index, _: failures.append(index))
    assert failures == [3]
    assert distance(vectors, unfitted.transform(paths)) < SAME
    first = ge.DenseSIFT().transform(torch.utils.data.Subset(folder, [0, 1]))
    assert distance(first.values, ge.DenseSIFT().transform(paths[:2]).values) < SAME


def test_a_map_style_data_set_is_read_on_demand_in_the_callers_thread(unfitted, images, monkeypatch):
    fetched = []

    class Pairs:
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            fetched.append(threading.get_ident())
            return images[index % 10], "label"

    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda device: 1)
    unfitted.set_params(n_samples=50).fit(Pairs())
    _, vectors = next(unfitted.transform_batches(Pairs()))
    assert distance(vectors, unfitted.transform(images[:1])) < SAME
    assert len(fetched) < 400 * torch.get_num_threads()
    assert set(fetched) == {threading.get_ident()}
