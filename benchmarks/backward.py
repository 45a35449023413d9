"""The memory and time that a forward and backward Fisher pass adds to a fresh process, on Linux."""

import argparse
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def measure(N: int, D: int, K: int, device: str) -> tuple[list[float], list[float]]:
    """The peak MB above the start, and the seconds, of the first pass and of the second."""
    import torch

    from gpuenc.functional import fisher_vector

    torch.manual_seed(0)
    means, variances = torch.randn(K, D) * 3 / D**0.5, torch.rand(K, D) / 10 + 0.5
    x = means[torch.randint(K, (1, N))] + torch.randn(1, N, D) * 0.75
    inputs = [part.to(device).requires_grad_() for part in (x, torch.full((K,), 1 / K), means, variances)]
    peaks, seconds = [], []
    for _ in range(2):
        if device == "cpu":
            Path("/proc/self/clear_refs").write_text("5")  # this process's peak starts again
            before = _status("VmRSS")
        else:
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
        start = time.perf_counter()
        gradients = torch.autograd.grad(fisher_vector(*inputs).sum(), inputs)
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
        seconds.append(time.perf_counter() - start)
        peak = _status("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated(device)
        peaks.append((peak - before) / 1e6)
    return peaks, seconds


def _status(name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields[name].split()[0])


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backward", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[4096, 16384], metavar="N")
    parser.add_argument("--width", type=int, default=256, metavar="D")
    parser.add_argument("--components", type=int, default=1024, metavar="K")
    parser.add_argument("--device", default="cpu", help="on a GPU, the memory is that of torch's tensors")
    options = parser.parse_args(arguments)
    print("| N | D | K | First pass, which loads the kernels | Second pass | N × K × D in float32 |")
    print("|---|---|---|---|---|---|")
    for N in options.rows:
        sizes = N, options.width, options.components
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peaks, seconds = pool.submit(measure, *sizes, options.device).result()
        passes = [f"{peak:.0f} MB, {took:.2f} s" for peak, took in zip(peaks, seconds, strict=True)]
        naive = f"{4 * N * options.width * options.components / 1e6:,.0f} MB"
        print("|", " | ".join([*(f"{size:,}" for size in sizes), *passes, naive]), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
