"""`gpuenc encode`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from gpuenc.cli.options import Data, Model
from gpuenc.cli.terminal import monitored
from gpuenc.io.atomic import check_output
from gpuenc.io.text import printable

DEFAULT_SHARD_SIZE = 1000


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"


def encode(
    model: Model,
    data: Data,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="OUT/, a folder of shards that the same command resumes; or OUT.npy, with OUT.ids.json.",
        ),
    ],
    shard_size: Annotated[
        int | None, Option(min=1, metavar="N", help=f"Items in a shard. Default: {DEFAULT_SHARD_SIZE}.")
    ] = None,
    dtype: Annotated[Dtype, Option(help="float16 halves the size.")] = Dtype.float32,
    device: Annotated[
        str,
        Option(metavar="D", help="auto, cpu, cuda or cuda:N. For shards also all, or a list: cuda:0,cuda:2."),
    ] = "auto",
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Write the shards on this Ray cluster's workers.")
    ] = None,
) -> None:
    """Write one vector for each image."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        needs_shards = shard_size is not None or ray is not None or device == "all" or "," in device
        if _is_folder(output, data, needs_shards):
            from gpuenc.jobs.ranks import current_rank
            from gpuenc.jobs.resume import open_folder

            # Workers on a cluster have working directories of their own.
            model_path, source, target = (
                Path(p).absolute() if ray else Path(p) for p in (model, data, output)
            )
            dataset, rank = read_dataset(source), current_rank()
            folder = open_folder(
                target, model_path, dataset, shard_size or DEFAULT_SHARD_SIZE, dtype.value, {}
            )

            from gpuenc.jobs.fill import fill
            from gpuenc.jobs.shards import Job

            echo(printable(fill(Job(model_path, folder), dataset, rank, device, ray, monitor)))
        else:
            from gpuenc.io.vectors import vector_files

            dataset, (_, ids_path) = read_dataset(data), vector_files(output)
            for path in (output, ids_path):
                check_output(path, [model, data, *dataset.items])

            from gpuenc.io.models import load
            from gpuenc.jobs.apply import encode

            rows, width = encode(load(model, device=device), dataset, output, monitor, dtype.value)
            echo(printable(f"Wrote {output}: {rows:,} vectors of {width:,} values, with ids in {ids_path}"))


def _is_folder(output: str, data: str, needs_shards: bool) -> bool:
    target = Path(output)
    if target.suffix and not output.endswith("/") and not target.is_dir():
        if target.suffix == ".npy" and needs_shards:
            raise ValueError(f"--shard-size, --ray and several devices need a folder as output, not {output}")
        if target.suffix == ".npy":
            return False
        if not needs_shards:
            raise ValueError(f"the output must end in .npy, or in / for a folder, and {output} does not")
    if target.resolve().is_relative_to(Path(data).resolve()):
        raise ValueError(f"cannot write shards to {output}: inside {data}, they would be taken for items")
    return True
