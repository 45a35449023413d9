"""Time gpuenc and its peers in turns on the same input, and print a Markdown table."""

import argparse
import json
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.cases import em, fisher, gram, kdn, lloyd, pipeline, sift, sparse, words
from benchmarks.report import describe_setting, markdown, with_table
from benchmarks.source import GPU_LOAD, Load, Source
from benchmarks.timing import measure
from gpuenc.io.atomic import check_output, write_bytes

CASES = {
    case.name: case
    for case in (
        sift.SIFT,
        fisher.FISHER,
        kdn.KDN,
        em.EM,
        lloyd.LLOYD,
        words.BOW,
        words.VLAD,
        *words.TOKEN_VLAD,
        words.LLC,
        sparse.LASSO,
        sparse.HSC,
        gram.GRAM,
        pipeline.PIPELINE,
        pipeline.COMMAND,
    )
}
ROOMY_GPU_BYTES = 32e9  # enough for the workers of all cases at once


def main(arguments: Sequence[str], load: Load | None = None) -> int:
    """Run the command, and return 1 if any contender failed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    cases = [CASES[name] for name in dict.fromkeys(options.names or CASES)]

    import torch

    from gpuenc.arrays import resolve_device

    with tempfile.TemporaryDirectory(prefix="gpuenc-benchmarks-") as folder:
        try:  # whatever can be refused is refused before the long work
            device = str(resolve_device(options.device))
            for path in filter(None, (options.json, options.write)):
                check_output(path)
            if options.write:
                with_table(options.write.read_text("utf-8"), device, "")
            source = Source(
                options.data, Path(folder), device, load or (Load() if device == "cpu" else GPU_LOAD)
            )
            pictures = f"{len(source.all_paths):,} {'pictures' if options.data else 'generated JPEG crops'}"
        except (OSError, ValueError) as error:
            parser.error(str(error))
        together = device != "cpu" and torch.cuda.get_device_properties(device).total_memory > ROOMY_GPU_BYTES
        results = measure(cases, source, options.rounds, together)

    setting = describe_setting(device, pictures, _command(options, device))
    table = markdown(results, cases, setting)
    print(table)
    if options.json:
        report = {"setting": setting, "load": asdict(source.load), "results": list(map(asdict, results))}
        write_bytes(options.json, json.dumps(report, indent=2).encode() + b"\n")
    if options.write:
        write_bytes(options.write, with_table(options.write.read_text("utf-8"), device, table).encode())
    return int(any(result.status.startswith("failed") for result in results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--data", type=Path, metavar="DIR", help="pictures to use; default: generated crops")
    parser.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="turns for each; default: 5")
    parser.add_argument("--json", type=Path, metavar="F", help="write all measurements here")
    parser.add_argument(
        "--write",
        type=Path,
        metavar="FILE.md",
        help="put the table between <!-- benchmarks:cpu --> and <!-- /benchmarks:cpu -->, or their gpu twins",
    )
    return parser


def _command(options: argparse.Namespace, device: str) -> str:
    """The command that repeats this run, without the paths of this machine."""
    data = ["--data", options.data.resolve().name] if options.data else []
    arguments = [*options.names, *data, "--device", device, "--rounds", str(options.rounds)]
    return f"python -m benchmarks {shlex.join(arguments)}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
