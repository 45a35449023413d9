import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

import gpuenc as ge
from gpuenc import kernels
from gpuenc.kernels import backends
from tests.references import SAME, distance, draw, random_mixture

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_preference(monkeypatch):
    monkeypatch.delenv("GPUENC_BACKEND", raising=False)
    backends._runs_on.cache_clear()
    yield
    backends._runs_on.cache_clear()


def run_python(code):
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def test_a_block_outranks_the_variable_which_outranks_the_default(monkeypatch):
    assert kernels.nearest.backend_on(CPU) == "numba"
    assert kernels.smooth.backend_on(CPU) == "torch"  # it has no other body
    monkeypatch.setenv("GPUENC_BACKEND", "torch")
    assert set(backends.describe(CPU).values()) == {"torch"}
    with ge.use_backend("numba"):
        assert kernels.nearest.backend_on(CPU) == "numba"
    assert kernels.nearest.backend_on(CPU) == "torch"


def test_an_unknown_back_end_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"'numba'.*not 'jax'"), ge.use_backend("jax"):
        pass
    monkeypatch.setenv("GPUENC_BACKEND", "jax")
    with pytest.raises(ValueError, match="GPUENC_BACKEND"):
        backends.describe(CPU)


def test_a_back_end_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with (
        pytest.raises(RuntimeError, match="triton back end cannot run on this machine"),
        ge.use_backend("triton"),
    ):
        pass
    monkeypatch.setenv("GPUENC_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="cannot run on device 'cpu'"):
        kernels.nearest(torch.ones(1, 1), torch.ones(1, 1), 1)


def test_a_search_runs_on_the_host_although_triton_is_asked_for(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("GPUENC_BACKEND", "triton")
    assert ge.open_collection(np.eye(3)).search([[0, 1, 0]], 1).ids == [[1]]


def test_models_load_and_empty_input_works_although_triton_is_asked_for(monkeypatch, rng, tmp_path):
    model = ge.ImageEncoder(pca=4, encoder=ge.FisherVector(2), random_state=0, device="cpu")
    ge.save(model.fit(rng.random((2, 40, 40))), tmp_path / "model.safetensors")
    # As on a machine with a GPU, where Triton runs there and not on the host.
    monkeypatch.setattr(backends, "_runs_on", cache(lambda name, on: name != "triton" or on.type == "cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with ge.use_backend("triton"):
        assert ge.load(tmp_path / "model.safetensors", device="cpu").dimension == model.dimension
        assert len(ge.DenseSIFT(device="cpu").transform([])) == 0
        assert kernels.nearest(torch.ones(0, 1), torch.ones(1, 1), 1).shape == (0, 1)


def test_without_the_compilers_torch_does_the_work(monkeypatch, device):
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    assert set(backends.describe(torch.device(device)).values()) == {"torch"}


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_gives_the_same_vectors(rng, grey, threads):
    mixture = random_mixture(rng, 64, 128)

    def encode():
        return ge.functional.fisher_vector(ge.functional.dense_sift([grey, grey[:90]]), *mixture)

    expected, usual = encode(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert distance(encode(), expected) < SAME
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_inside_forked_data_loader_workers(rng):
    mixture = random_mixture(rng, 64, 32)
    sets = [draw(rng, mixture, 9000) for _ in range(2)]
    expected = ge.functional.fisher_vector(sets, *mixture)  # the parent's threads exist before the fork

    def encode(batch):
        return ge.functional.fisher_vector(batch, *mixture)

    loader = torch.utils.data.DataLoader(
        sets, collate_fn=encode, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert distance(np.vstack(list(loader)), expected) < SAME


def test_without_a_writable_cache(monkeypatch):
    from numba.core import caching

    from gpuenc.kernels.numba_bodies.runtime import kernel

    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert kernel(lambda value: value + 1)(1) == 2


def test_importing_and_working_load_nothing_optional_and_change_no_setting():
    code = """
import sys, gpuenc
assert "torch" not in sys.modules
import numpy, torch
def settings():
    return (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.is_grad_enabled(),
            torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist())
before = settings()
images = numpy.random.default_rng(0).random((40, 40, 40))
gpuenc.ImageEncoder(pca=4, encoder=gpuenc.FisherVector(2), random_state=0, device="cpu").fit_transform(images)
from concurrent.futures import ThreadPoolExecutor
assert ThreadPoolExecutor().submit(torch.get_num_threads).result() == before[0]
print(settings() == before, sorted({"faiss", "kornia", "skimage"} & set(sys.modules)))
"""
    assert run_python(code) == "True []"


def test_fitted_arrays_in_column_order(device, rng):
    x = rng.normal(size=(300, 5)).astype(np.float32)
    kmeans, mixture = ge.KMeans(7, device=device).fit(x), ge.GaussianMixture(3, device=device).fit(x)
    labels, score = kmeans.predict(x), mixture.score(x)
    kmeans.cluster_centers_, mixture.means_ = map(
        np.asfortranarray, (kmeans.cluster_centers_, mixture.means_)
    )
    np.testing.assert_array_equal(kmeans.predict(x), labels)
    assert mixture.score(x) == score


def test_float32_work_where_torch_defaults_to_float64(device, rng):
    mixture = random_mixture(rng, 7, 5)
    x = torch.as_tensor(draw(rng, mixture, 50), device=device)[None]

    def encode():
        return torch.cat([ge.functional.fisher_vector(x, *mixture), ge.functional.vlad(x, mixture[1])], dim=1)

    expected = encode()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(encode(), expected)
    finally:
        torch.set_default_dtype(torch.float32)
