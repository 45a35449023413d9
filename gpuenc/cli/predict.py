"""`gpuenc predict`."""

from typing import Annotated

from typer import Argument, Option, echo

from gpuenc.cli.options import DATA_HELP, ArrayKey, DeviceName, Layout, Model, MultiLabel, check_model_first
from gpuenc.cli.terminal import monitored
from gpuenc.io.atomic import check_output, write_bytes
from gpuenc.io.text import counted, csv_text, printable


def predict(
    model: Model,
    data: Annotated[list[str], Argument(metavar="DATA...", help=DATA_HELP)],
    output: Annotated[str | None, Option("--output", "-o", metavar="F.csv", help="Default: stdout.")] = None,
    multi_label: MultiLabel = "no",
    key: ArrayKey = None,
    layout: Layout = None,
    device: DeviceName = "auto",
) -> None:
    """Classify images, as CSV with the columns id, label, score."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        check_model_first("predict MODEL DATA...", model, *data)
        if len(data) == 1:
            dataset = read_dataset(data[0], key=key, layout=layout, multi_label=multi_label)
        else:
            from gpuenc.jobs.apply import read_several

            dataset = read_several(data, key, layout, multi_label, monitor)
        if output is not None:
            check_output(output, [model, *data, *dataset.files()])

        from gpuenc.io.models import load
        from gpuenc.jobs.apply import Prediction, predict

        predictions = predict(load(model, device=device), dataset, monitor)
        rows = [(item, label, f"{score:.6g}") for item, label, score in predictions]
        table = csv_text([Prediction._fields, *rows]).encode()
        if output is None:
            echo(table, nl=False)
        else:
            write_bytes(output, table)
            echo(f"Wrote {printable(output)}: {counted(len(rows), 'prediction')}")
