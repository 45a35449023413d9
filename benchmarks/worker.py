"""A process that holds one contender, so that no library's threads or settings slow another's."""

import os
import pickle
import resource
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Contender

# Each would hold some library below its best: to an older kernel, or to fewer than all cores.
_HANDICAPS = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
)
_SETTINGS = {
    # glibc would hand freed temporaries back to the system, and the page faults cost some peers half
    # their time. Arrays past 32 MB are still fresh memory, as they are by default.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**27),
    # torch.compile's pool of compilers starts more slowly than these few kernels compile.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_LONG_CALL_SECONDS = 0.5  # beside which waking the cores takes no time


class ContenderError(Exception):
    """The contender gave no result. The message is its status in the table."""


class Worker:
    """The near end of a contender's process. `ask` returns at once, so that many can warm up together."""

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _HANDICAPS}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), **_SETTINGS}
        self.process: Any = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def ask(self, method: str, *arguments: Any) -> None:
        """Start a method of `_Runner`."""
        with suppress(BrokenPipeError):  # `answer` reports a process that has died
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()

    def answer(self) -> Any:
        try:
            problem, result = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise ContenderError(f"failed: exit status {self.process.wait()}") from None
        if problem:
            raise ContenderError(problem)
        return result

    def close(self) -> None:
        try:
            self.process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class _Runner:
    """The far end."""

    def warm(self, contender: Contender, input_file: Path, device: str, once: bool) -> np.ndarray | None:
        """Set the contender up, compile whatever it compiles, and return its sample."""
        self.job, self.device = contender(pickle.loads(input_file.read_bytes()), device), device
        sample = self.job.sample() if self.job.sample else None
        if sample is not None:
            sample = sample.numpy(force=True) if hasattr(sample, "numpy") else sample
            sample = np.array(sample, np.float64)
        self.last_call_seconds = np.inf
        if not once:
            self._repeat(0)
        if cuda := self._cuda():
            cuda.empty_cache()  # the workers of all cases share the card
            cuda.reset_peak_memory_stats(device)
        return sample

    def time(self, seconds: float) -> float:
        """The time of one unit, over calls that last at least `seconds`."""
        if self.last_call_seconds < _LONG_CALL_SECONDS:
            self._repeat(seconds)  # untimed: cores and clocks have slept through the others' turns
        return self._repeat(seconds)

    def release(self) -> None:
        """Free the job's input, before another contender needs the memory."""
        del self.job

    def peak_memory(self) -> tuple[int, str] | None:
        """The most bytes held, and where."""
        if cuda := self._cuda():
            cuda.empty_cache()
            return cuda.max_memory_allocated(self.device), "device"
        if sys.platform != "linux":
            return None
        finished_children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return 1024 * max(sum(_peak_kibibytes(Path("/proc/self"))), finished_children), "host"

    def _repeat(self, seconds: float) -> float:
        units, calls, elapsed, start = 0, 0, 0.0, time.perf_counter()
        while not calls or elapsed < seconds:
            units += self.job.count(self.job.run())
            if cuda := self._cuda():
                cuda.synchronize(self.device)
            calls, elapsed = calls + 1, time.perf_counter() - start
        self.last_call_seconds = elapsed / calls
        return elapsed / units

    def _cuda(self) -> Any:
        """`torch.cuda`, if this very process works on a GPU."""
        return sys.modules["torch"].cuda if self.device != "cpu" and "torch" in sys.modules else None


def _peak_kibibytes(process: Path) -> Iterator[int]:
    """The peaks of a process and of its living descendants. `getrusage` would count in its parent's."""
    with suppress(OSError):  # a thread or child may end meanwhile
        status = (process / "status").read_text().splitlines()
        yield from (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        for children in process.glob("task/*/children"):
            for child in children.read_text().split():
                yield from _peak_kibibytes(Path("/proc", child))


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the replies
    warnings.simplefilter("ignore")  # mostly that a fixed number of steps did not converge
    runner = _Runner()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        problem = result = None
        try:
            result = getattr(runner, method)(*arguments)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
                problem = f"not installed ({error.name})"
            else:
                traceback.print_exc()
                problem = f"failed: {type(error).__name__}"
        pickle.dump((problem, result), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
