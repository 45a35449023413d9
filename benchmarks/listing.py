"""Time and memory of listing a large collection in each form that DATA takes.

    python -m benchmarks.listing SCRATCH [--items 1000000]

The collections are made under SCRATCH and removed again. Listing opens no picture, so the files are empty.
Each form is listed in a new process, from a warm file cache.
"""

import argparse
import io
import resource
import tarfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import gpuenc as ge

CLASSES, FILES_PER_FOLDER, SAMPLES_PER_SHARD = 1000, 250, 10_000


def names(count: int) -> Iterator[str]:
    for item in range(count):
        folder = item // FILES_PER_FOLDER
        yield f"class{folder % CLASSES:04}/part{folder // CLASSES}/image_{item:08}.jpg"


def write_folder(root: Path, count: int) -> Path:
    for item, name in enumerate(names(count)):
        if item % FILES_PER_FOLDER == 0:
            (root / name).parent.mkdir(parents=True)
        (root / name).touch()
    return root


def write_list(path: Path, prefix: str, count: int) -> Path:
    with path.open("w") as file:
        file.write("path,label\n")
        file.writelines(f"{prefix}/{name},{name.partition('/')[0]}\n" for name in names(count))
    return path


def write_shards(root: Path, count: int) -> Path:
    """Links to one shard, which has a pax header for each member, as WebDataset's writer gives it."""
    root.mkdir()
    with tarfile.open(first := root / "0.tar", "w") as tar:
        for item in range(min(count, SAMPLES_PER_SHARD)):
            for suffix, content in (("cls", b"%d" % (item % CLASSES)), ("jpg", b"")):
                entry = tarfile.TarInfo(f"{item:08}.{suffix}")
                entry.size, entry.mtime = len(content), time.time()
                tar.addfile(entry, io.BytesIO(content))
    for shard in range(1, count // SAMPLES_PER_SHARD):
        (root / f"{shard}.tar").hardlink_to(first)
    return root


def measure(path: Path) -> tuple[int, float, float, float]:
    """Items, seconds on the clock and on the processor, and the megabytes that the peak memory rose by."""
    read_dataset = ge.read_dataset
    before, started, busy = _peak_megabytes(), time.perf_counter(), time.process_time()
    count = len(read_dataset(path))
    return count, time.perf_counter() - started, time.process_time() - busy, _peak_megabytes() - before


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.scratch) as temporary:
        root, count = Path(temporary).resolve(), arguments.items
        forms = {
            "Nested folders": write_folder(root / "photos", count),
            "List of relative paths": write_list(root / "relative.csv", "photos", count),
            "List of absolute paths": write_list(root / "absolute.csv", f"{root}/photos", count),
            "Tar shards with labels": write_shards(root / "shards", count),
        }
        print("| DATA | Items | Time | Processor time | Added memory |\n|---|---|---|---|---|")
        for form, path in forms.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                items, seconds, busy, megabytes = fresh.submit(measure, path).result()
            print(
                f"| {form} | {items:,} | {seconds:.1f} s | {busy:.1f} s | {megabytes:,.0f} MB |", flush=True
            )


if __name__ == "__main__":
    main()
