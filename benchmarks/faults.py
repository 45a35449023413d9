"""Kill the real `gpuenc encode` at random times, and compare what it ends with to an undisturbed run.

python -m benchmarks.faults --data DIR
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gpuenc as ge
from benchmarks.growth import fit_model, link, pictures_of

SHARD_SIZE, SHARDS_FOR_EACH_KILL = 10, 5
TOLERANCE = 2e-4


def _start(model: Path, data: Path, out: Path, device: str) -> subprocess.Popen[bytes]:
    """Return once the command is past its imports, where a kill would show nothing."""
    arguments = [model, data, "-o", out, "--shard-size", str(SHARD_SIZE), "--device", device]
    stale = set(out.glob("*.partial"))
    process = subprocess.Popen([sys.executable, "-m", "gpuenc", "encode", *arguments], stdout=sys.stderr)
    while process.poll() is None and not set(out.glob("*.partial")) - stale:
        time.sleep(0.005)
    return process


def _shards(out: Path) -> set[tuple[str, int, int]]:
    return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in out.glob("*.npy")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of pictures")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    shards = SHARDS_FOR_EACH_KILL * (options.kills + 1)
    pictures = pictures_of(options.data, shards * SHARD_SIZE)

    with tempfile.TemporaryDirectory() as scratch:
        model, data = fit_model(pictures, Path(scratch, "model"), options.device), Path(scratch, "data")
        calm, out = Path(scratch, "calm"), Path(scratch, "out")
        _start(model, link(pictures, data), calm, options.device).wait()
        times = sorted(time for _, _, time in _shards(calm))
        longest_life = SHARDS_FOR_EACH_KILL * (times[-1] - times[0]) / 1e9 / shards

        seen, kills = set(), 0
        for life in np.random.default_rng(0).uniform(0, longest_life, options.kills):
            process = _start(model, data, out, options.device)
            time.sleep(life)
            process.kill()
            kills += process.wait() < 0
            seen |= _shards(out)
        status = _start(model, data, out, options.device).wait()

        (ids, rows), (calm_ids, calm_rows) = ge.read_vectors(out), ge.read_vectors(calm)
        error = np.max(np.linalg.norm(rows[:] - calm_rows[:], axis=1) / np.linalg.norm(calm_rows[:], axis=1))
        redone, drafts = len(seen - _shards(out)), len(list(out.glob("*.partial")))

    print("| Kills | Shards from killed runs | Redone | Drafts left | Same ids | Largest relative error |")
    print("|---|---|---|---|---|---|")
    print(f"| {kills} | {len(seen)} of {shards} | {redone} | {drafts} | {ids == calm_ids} | {error:.0e} |")
    sys.exit(bool(status or redone or drafts or ids != calm_ids or error > TOLERANCE))


if __name__ == "__main__":
    main()
