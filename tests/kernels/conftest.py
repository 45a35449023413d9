import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import gpuenc as ge
from gpuenc.kernels.backends import Primitive


class Body:
    """Calls primitives on one back end and device, with NumPy arrays in and out."""

    def __init__(self, backend, device):
        self.backend, self.device, self.ran = backend, device, []
        self.interpreted = backend == "triton" and device == "cpu"

    def tensor(self, array):
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def __call__(self, primitive, *arguments):
        arguments = [self.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments]
        self.ran.clear()
        with ge.use_backend(self.backend):
            result = primitive(*arguments)
        offered = primitive.float64_in if arguments[0].dtype == torch.float64 else primitive.backends
        expected = self.backend if self.backend in offered else "torch"
        assert self.ran == [f"gpuenc.kernels.{expected}_bodies.{primitive.module}"]
        return result.cpu().numpy() if torch.is_tensor(result) else [part.cpu().numpy() for part in result]


@pytest.fixture(
    params=[
        "torch-cpu",
        "numba-cpu",
        "triton-cpu",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
    ]
)
def body(request, monkeypatch):
    body = Body(*request.param.split("-"))
    if body.backend == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    if body.interpreted and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton runs on the GPU here, not in its interpreter")
    find_body = Primitive.body

    def record(primitive, backend):
        function = find_body(primitive, backend)
        body.ran.append(function.__module__)
        return function

    monkeypatch.setattr(Primitive, "body", record)
    # This fills torch.empty with NaN, so that reading or returning unwritten memory shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield body
    torch.use_deterministic_algorithms(False)
