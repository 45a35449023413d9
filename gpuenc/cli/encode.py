"""`gpuenc encode`."""

from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from gpuenc.cli.options import ArrayKey, Data, Layout, Model, MultiLabel, check_model_first
from gpuenc.cli.terminal import monitored
from gpuenc.io.atomic import check_output
from gpuenc.io.text import counted, printable

if TYPE_CHECKING:
    from gpuenc.io.datasets import Dataset
    from gpuenc.jobs.monitor import Monitor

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
    multi_label: MultiLabel = "no",
    key: ArrayKey = None,
    layout: Layout = None,
) -> None:
    """Write one vector for each image."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        check_model_first("encode MODEL DATA -o OUT", model, data)
        if ray is not None:  # its workers have working directories of their own
            model, data, output = (str(Path(path).absolute()) for path in (model, data, output))
        needs_shards = shard_size is not None or ray is not None or device == "all" or "," in device
        is_folder = _is_folder(output, needs_shards)
        dataset = read_dataset(data, key=key, layout=layout, multi_label=multi_label)
        if not is_folder:
            echo(printable(_write_file(model, data, dataset, output, dtype.value, device, monitor)))
            return

        from gpuenc.jobs.ranks import current_rank
        from gpuenc.jobs.resume import open_folder

        reading = {name: value for name, value in (("key", key), ("layout", layout)) if value is not None}
        rank, size = current_rank(), shard_size or DEFAULT_SHARD_SIZE
        folder, dataset = open_folder(Path(output), Path(model), dataset, size, dtype.value, reading)

        from gpuenc.jobs.fill import fill
        from gpuenc.jobs.shards import Job

        echo(printable(fill(Job(Path(model), folder), dataset, rank, device, ray, monitor)))


def _write_file(
    model: str, data: str, dataset: "Dataset", output: str, dtype: str, device: str, monitor: "Monitor"
) -> str:
    from gpuenc.io.vectors import vector_files

    _, ids_path = vector_files(output)
    for path in (output, ids_path):
        check_output(path, chain([model, data], dataset.files()))

    from gpuenc.io.models import load
    from gpuenc.jobs.apply import encode

    rows, width = encode(load(model, device=device), dataset, output, monitor, dtype)
    return f"Wrote {output}: {counted(rows, 'vector')} of {width:,} values, with ids in {ids_path}"


def _is_folder(output: str, needs_shards: bool) -> bool:
    target = Path(output)
    if target.suffix and not output.endswith("/") and not target.is_dir():
        if target.suffix == ".npy" and needs_shards:
            raise ValueError(f"--shard-size, --ray and several devices need a folder as output, not {output}")
        if target.suffix == ".npy":
            return False
        if not needs_shards:
            raise ValueError(f"the output must end in .npy, or in / for a folder, and {output} does not")
    return True
