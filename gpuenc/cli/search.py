"""`gpuenc search`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, echo

from gpuenc.cli.options import ArrayKey, DeviceName, Layout, Model, check_model_first
from gpuenc.cli.terminal import monitored
from gpuenc.io.text import csv_text

USAGE = "search MODEL VECTORS QUERY..."


def search(
    model: Model,
    vectors: Annotated[str, Argument(metavar="VECTORS", help="What `gpuenc encode` wrote with MODEL.")],
    queries: Annotated[list[str], Argument(metavar="QUERY...", help="Each in any form that DATA can have.")],
    top: Annotated[int, Option(min=1, metavar="K", help="Matches for each query.")] = 10,
    index: Annotated[
        str | None,
        Option(
            metavar="F", help="For large collections: search a compressed index, built in F on first use."
        ),
    ] = None,
    shortlist: Annotated[
        int | None,
        Option(metavar="N", help="With --index: vectors to score exactly. Default: 20 K, at least 200."),
    ] = None,
    key: ArrayKey = None,
    layout: Layout = None,
    device: DeviceName = "auto",
) -> None:
    """Find similar images, as CSV with the columns query, rank, id, score."""
    if shortlist is not None and (index is None or shortlist < top):
        raise BadParameter("it needs --index, and must be at least --top", param_hint="--shortlist")
    with monitored() as monitor:
        check_model_first(USAGE, model, vectors, *queries)
        if Path(vectors).is_file() and Path(vectors).suffix != ".npy":
            raise ValueError(f"{vectors} is not a .npy file or a folder from `gpuenc encode`: gpuenc {USAGE}")

        from gpuenc.io.models import load
        from gpuenc.jobs.apply import read_several
        from gpuenc.jobs.search import Match, check_source, search
        from gpuenc.retrieval.collection import open_collection

        collection, fitted = open_collection(vectors), load(model, device=device)
        check_source(vectors, model, monitor)
        asked = read_several(queries, key, layout, "no", monitor)
        matches = search(
            fitted, collection, asked, top=top, index=index, shortlist=shortlist, monitor=monitor
        )
        rows = [(query, rank, item, f"{score:.6f}") for query, rank, item, score in matches]
        echo(csv_text([Match._fields, *rows]).encode(), nl=False)
