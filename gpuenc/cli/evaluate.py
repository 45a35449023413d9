"""`gpuenc evaluate`."""

import json
from typing import Annotated, Any

from typer import Option

from gpuenc.cli.options import DEFAULT_RECIPE, ArrayKey, Data, DeviceName, Layout, Overrides, Seed
from gpuenc.cli.terminal import monitored, print_table
from gpuenc.io.atomic import check_output, write_bytes
from gpuenc.recipes.catalog import find_recipe


def evaluate(
    data: Data,
    recipe: Annotated[
        list[str] | None,
        Option(metavar="R", help=f"A name or a TOML file; repeat it to compare. Default: {DEFAULT_RECIPE}."),
    ] = None,
    train_per_class: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="The rest are tested. Default: half the smallest class, at most 100."
        ),
    ] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="The number of random splits.")] = 1,
    seed: Seed = 0,
    json_path: Annotated[str | None, Option("--json", metavar="F", help="Write all results here.")] = None,
    overrides: Overrides = None,
    key: ArrayKey = None,
    layout: Layout = None,
    device: DeviceName = "auto",
) -> None:
    """Measure accuracy on random splits of labelled images."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        names, dataset = recipe or [DEFAULT_RECIPE], read_dataset(data, key=key, layout=layout)
        if json_path is not None:
            check_output(json_path, [data, *map(find_recipe, names), *dataset.files()])

        from gpuenc.jobs.evaluate import evaluate
        from gpuenc.recipes.recipe import load_recipe

        chosen = [load_recipe(name, overrides or (), device) for name in names]
        results = evaluate(
            chosen, dataset, train_per_class=train_per_class, repeats=repeats, seed=seed, monitor=monitor
        )
        print_table([_RESULT_HEADINGS, *map(_result_row, results)])
        if json_path is not None:
            report = {"results": results, "skipped": monitor.skipped}
            write_bytes(json_path, json.dumps(report, indent=2).encode() + b"\n")


_RESULT_HEADINGS = ("recipe", "mean class accuracy", "splits", "train per class", "fit", "test speed")


def _result_row(result: dict[str, Any]) -> tuple[object, ...]:
    spread = "" if result["deviation"] is None else f" ± {100 * result['deviation']:.1f}"
    return (
        result["recipe"],
        f"{result['mean_class_accuracy']:.1%}{spread}",
        len(result["splits"]),
        result["train_per_class"],
        f"{result['fit_seconds']:.1f} s",
        f"{result['test_images_per_second']:,.0f} images/s",
    )
