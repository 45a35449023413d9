"""Time the public interface on awkward sizes, each call beside its peers, and rank the gaps."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.case import OURS
from benchmarks.report import describe_setting, milliseconds, table_of, three_digits
from benchmarks.source import Load, Source
from benchmarks.sweep import commands, encodings, estimators, pictures
from benchmarks.sweep.corpus import Corpus
from benchmarks.sweep.timing import Timing, measure
from gpuenc.io.atomic import check_output, write_bytes

PARTS = encodings, estimators, pictures, commands
PROBES = {probe.name: probe for part in PARTS for probe in part.probes()}
HEADINGS = ("Call", "gpuenc", "Best peer", "Its time", "Ratio", "Difference", "Growth")
LEGEND = (
    "Ratio is the best peer's time over gpuenc's, and the lowest comes first. Difference is the relative L2 "
    "distance between their results. Growth is gpuenc's time over that for a tenth of the input."
)


def main(arguments: Sequence[str], load: Load | None = None) -> int:
    """Run the command, and return 1 if gpuenc failed in any probe."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="the calls to time; default: all")
    parser.add_argument("--data", type=Path, metavar="DIR", help="pictures to use; default: generated crops")
    parser.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--json", type=Path, metavar="F", help="write all measurements here")
    options = parser.parse_args(arguments)

    from gpuenc.arrays import resolve_device

    try:
        wanted, device = re.compile("|".join(options.patterns)), str(resolve_device(options.device))
        if options.json:
            check_output(options.json)
    except (re.error, ValueError) as error:
        parser.error(str(error))
    if not (probes := [probe for name, probe in PROBES.items() if wanted.search(name)]):
        parser.error("no call matches; the calls are:\n" + "\n".join(PROBES))

    timings: dict[str, Timing] = {}
    with tempfile.TemporaryDirectory(prefix="gpuenc-sweep-") as folder:
        source = Source(options.data, Path(folder), device, load or Load(files=64))
        for timing in measure(probes, Corpus(source)):
            timings[timing.name] = timing
            print(*_cells(timing, timings), sep=" | ", file=sys.stderr)

    data = ["--data", options.data.resolve().name] if options.data else []
    command = " ".join([parser.prog, *map(repr, options.patterns), *data, "--device", device])
    setting = describe_setting(device, "pictures" if data else "generated JPEG crops", command)
    rows = [_cells(timing, timings) for timing in sorted(timings.values(), key=_ratio)]
    print(table_of(HEADINGS, rows), setting, LEGEND, sep="\n\n")
    if options.json:
        report = {"setting": setting, "results": list(map(asdict, timings.values()))}
        write_bytes(options.json, json.dumps(report, indent=2).encode() + b"\n")
    return int(any(isinstance(timing.seconds[OURS], str) for timing in timings.values()))


def _ratio(timing: Timing) -> float:
    ours, theirs = timing.seconds[OURS], timing.seconds.get(timing.best_peer or "", float("inf"))
    return 0 if isinstance(ours, str) else float(theirs) / ours


def _cells(timing: Timing, timings: dict[str, Timing]) -> list[str]:
    ours, peer = timing.seconds[OURS], timing.best_peer
    if isinstance(ours, str):
        return [timing.name, ours, *[""] * (len(HEADINGS) - 2)]
    absent = [f"{name}: {reason}" for name, reason in timing.seconds.items() if isinstance(reason, str)]
    tenth = timings.get(PROBES[timing.name].tenth or "")
    return [
        timing.name,
        milliseconds(ours),
        "; ".join(filter(None, [peer, *absent])),
        milliseconds(float(timing.seconds[peer])) if peer else "",
        f"{three_digits(_ratio(timing))}×" if peer else "",
        "" if timing.difference is None else f"{timing.difference:.0e}",
        f"{ours / small:.1f}×" if tenth and isinstance(small := tenth.seconds[OURS], float) else "",
    ]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
