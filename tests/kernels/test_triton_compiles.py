"""The Triton kernels compile for real GPUs, within their shared memory. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from gpuenc.kernels.backends import PRIMITIVES
from tests.kernels.compile_ahead import SHARED_MEMORY


@pytest.fixture(scope="module")
def compilers():
    """One process for each kind of GPU, side by side, since the interpreter is on in this one."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    options = {"env": environment, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead"]
    processes = {
        capability: subprocess.Popen([*command, str(capability)], **options) for capability in SHARED_MEMORY
    }
    yield processes
    for process in processes.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(compilers, capability):
    output, _ = compilers[capability].communicate(timeout=900)  # the compiler can hang
    assert compilers[capability].returncode == 0
    compiled = list(map(json.loads, output.splitlines()))
    assert {kernel["primitive"] for kernel in compiled} == {
        p.name for p in PRIMITIVES if "triton" in p.backends
    }
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY[capability]] == []
