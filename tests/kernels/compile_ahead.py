"""Compile the Triton kernels for a GPU that is not there: `python -m tests.kernels.compile_ahead 90`.

The bodies are called as usual, on CPU tensors, with every launch replaced by a compilation.
One line of JSON is printed for each kernel.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpuenc import kernels
from gpuenc.kernels.layout import Segments, SiftFrames, SiftScale

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def calls():
    """The standard load of each primitive, and the shapes that take its largest tiles."""
    x, segments = torch.rand(64, 128), Segments(torch.tensor([0, 30, 64]), torch.arange(64))
    frames = SiftFrames(np.array([[40, 40]]), (SiftScale(4, 4, 0, 1.0),))
    yield kernels.orientation_cells, (torch.rand(1600), frames, 0.005, True)
    yield kernels.orientation_cells, (torch.rand(1600), frames, 0.005, False, True)
    yield kernels.project, (x, x[0], torch.rand(80, 128), torch.rand(80))
    yield kernels.nearest, (x, torch.rand(1024, 128), 5)
    yield kernels.nearest, (torch.rand(2**16, 128), torch.rand(1024, 128), 1)
    many = torch.rand(1024, 384), Segments(torch.tensor([0, 30, 1024]))
    yield kernels.sum_residuals, (x, segments, x)
    yield kernels.sum_residuals, (*many, torch.rand(2, 384))
    yield kernels.sum_clusters, (x, segments, x, False)
    yield kernels.sum_clusters, (*many, torch.rand(32, 384), True)
    lone, pyramid = (
        (torch.tensor([0]), torch.tensor([1])),
        (torch.tensor([0, 1, 0, 1]), torch.tensor([2, 1, 1])),
    )
    yield kernels.unit_regions, (torch.rand(2, 1, 32, 1536), *lone, None, 1, True)
    yield kernels.unit_regions, (torch.rand(2, 1, 16, 16), *lone, None, 0.3, False)
    yield kernels.unit_regions, (torch.rand(2, 2, 512, 80), *pyramid, torch.rand(2, 3, 512), 0.5, False)
    yield (
        kernels.densest_subset,
        (torch.zeros(64, 20, dtype=torch.int64), torch.zeros(256, 256, dtype=torch.int32), 15, None),
    )
    words = torch.zeros(64, 5, dtype=torch.int64)
    yield kernels.solve_locally, (x, x, words, words == 0, 1e-4)
    yield kernels.additive_gram, (x, x, False)
    links = torch.zeros(65, dtype=torch.int64), words, torch.rand(64, 5)
    yield (
        kernels.lasso,
        (x, torch.rand(1024, 128), 0.1, torch.arange(1), words.int(), 0 * x[:, :5], x[0], *links),
    )
    for D, support in ((80, torch.zeros(64, 15, dtype=torch.int64)), (128, None), (512, None)):
        table = torch.rand(256, D)
        yield kernels.mixture_moments, (torch.rand(64, D), segments, torch.rand(256), table, table, support)


def compile_all(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("gpuenc.kernels.triton_bodies.tiling.SMALLEST_SHARED_MEMORY", SHARED_MEMORY[capability]),
    ):
        for primitive, arguments in calls():
            primitive.body("triton")(*arguments)
            while compiled:
                yield primitive.name, compiled.pop(0)


if __name__ == "__main__":
    for name, kernel in compile_all(int(sys.argv[1])):
        print(json.dumps({"primitive": name, "kernel": kernel.name, "shared": kernel.metadata.shared}))
