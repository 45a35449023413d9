"""`gpuenc encode`."""

from typing import Annotated

from typer import Option, echo

from gpuenc.cli.options import Data, DeviceName, Model
from gpuenc.cli.terminal import monitored
from gpuenc.io.atomic import check_output
from gpuenc.io.text import printable


def encode(
    model: Model,
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="OUT.npy", help="OUT.ids.json goes beside it.")],
    device: DeviceName = "auto",
) -> None:
    """Write one vector for each image."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset
        from gpuenc.io.vectors import vector_files

        dataset, (_, ids_path) = read_dataset(data), vector_files(output)
        for path in (output, ids_path):
            check_output(path, [model, data, *dataset.items])

        from gpuenc.io.models import load
        from gpuenc.jobs.apply import encode

        rows, width = encode(load(model, device=device), dataset, output, monitor)
        echo(printable(f"Wrote {output}: {rows:,} vectors of {width:,} values, with ids in {ids_path}"))
