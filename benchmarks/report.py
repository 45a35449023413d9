"""Results as Markdown, and their place in a page of the docs."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import gpuenc
from benchmarks.case import CORES, Case
from benchmarks.timing import Result

HEADINGS = ("Case", "Contender", "Median", "Rate", "Spread", "Ratio", "Peak memory", "Error")
LEGEND = (
    "Every contender has its own process, all cores, and an allocator that keeps freed memory. "
    "Spread is the range of the rounds over their median. Ratio is the time over gpuenc's. Host memory is "
    "the whole process, libraries included; device memory is torch's, input included. Error is the "
    "relative L2 distance from a float64 reference."
)
LIBRARIES = ("torch", "triton", "numba", "numpy")
PEERS = ("scikit-learn", "scikit-image", "kornia", "faiss-cpu", "faiss-gpu", "flash-kmeans")


def markdown(results: Sequence[Result], cases: Sequence[Case], setting: str) -> str:
    notes = "\n".join(f"- `{case.name}`: {case.note}" for case in cases)
    return f"{table_of(HEADINGS, list(map(_cells, results)))}\n\n{setting}\n\n{LEGEND}\n\n{notes}"


def table_of(headings: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *body, strict=True)]
    rows = [headings, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def describe_setting(device: str, pictures: str, command: str) -> str:
    """A line that names the hardware, the versions, the input and the command."""
    import torch

    hardware = f"{CORES} cores of {_processor()}"
    if device != "cpu":
        hardware = f"{torch.cuda.get_device_name(device)} with {hardware}"
    versions = [f"gpuenc {gpuenc.__version__}", f"Python {platform.python_version()}"]
    for package in LIBRARIES + PEERS:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"Measured on {hardware} ({', '.join(versions)}), with {pictures}, by `{command}`."


def with_table(page: str, device: str, table: str) -> str:
    """`page` with `table` in place of whatever stands between the device's two markers."""
    return between_markers(page, "benchmarks:cpu" if device == "cpu" else "benchmarks:gpu", table)


def between_markers(page: str, name: str, table: str) -> str:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the page needs the marker {opening}, and {closing} after it")
    return f"{before}{opening}\n\n{table}\n\n{closing}{after}"


def _cells(result: Result) -> tuple[str, ...]:
    if result.median is None:
        return (result.case, result.contender, result.status, *[""] * (len(HEADINGS) - 3))
    return (
        result.case,
        result.contender,
        milliseconds(result.median),
        f"{three_digits(1 / result.median)} {result.unit}s/s",
        "" if result.spread is None else f"{result.spread:.0%}",
        "" if result.ratio is None else f"{three_digits(result.ratio)}×",
        f"{result.peak_bytes / 1e6:,.0f} MB, {result.memory}" if result.peak_bytes else "",
        "" if result.error is None else f"{result.error:.0e}",
    )


def milliseconds(seconds: float) -> str:
    return f"{three_digits(seconds * 1e3)} ms"


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
