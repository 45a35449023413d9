import os

import numpy as np
import pytest
import torch
from hypothesis import settings

from gpuenc.kernels.backends import PRIMITIVES

# Triton reads this when it is first imported. With it, the kernels run on CPU tensors in NumPy.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-triton", "cuda-torch"))]
)
def device(request, monkeypatch):
    """On CUDA a test runs twice: on the Triton bodies, and on the torch ones."""
    name, _, backend = request.param.partition("-")
    if backend:
        for primitive in PRIMITIVES:
            offered = [name for name in ("numba", backend, "torch") if name in primitive.backends]
            monkeypatch.setattr(primitive, "defaults", offered)
    return name


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def photograph():
    """A real colour photograph, as 427 × 640 × 3 uint8."""
    from sklearn.datasets import load_sample_image

    return load_sample_image("china.jpg")


@pytest.fixture(scope="session")
def grey(photograph):
    return (photograph @ np.array([0.299, 0.587, 0.114]) / 255).astype(np.float32)


@pytest.fixture(scope="session")
def vlfeat():
    from benchmarks import vlfeat

    if not vlfeat.available():
        missing = pytest.fail if os.environ.get("GPUENC_REQUIRE_VLFEAT") else pytest.skip
        missing("VLFeat is not installed (Debian: apt install libvlfeat1)")
    return vlfeat
