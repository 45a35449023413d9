"""`gpuenc evaluate`."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from gpuenc.cli.options import (
    DEFAULT_RECIPE,
    ArrayKey,
    ChooseC,
    Data,
    DeviceName,
    IgnoreSplit,
    Layout,
    MultiLabel,
    Overrides,
    Seed,
)
from gpuenc.cli.terminal import monitored, print_table
from gpuenc.io.atomic import check_output, write_bytes
from gpuenc.recipes.catalog import find_recipe

if TYPE_CHECKING:
    from gpuenc.jobs.results import Result


def evaluate(
    context: Context,
    data: Data,
    recipe: Annotated[
        list[str] | None,
        Option(metavar="R", help=f"A name or a TOML file; repeat it to compare. Default: {DEFAULT_RECIPE}."),
    ] = None,
    test: Annotated[
        str | None, Option("--test", metavar="DATA", help="Test on these images, and train on DATA.")
    ] = None,
    train_per_class: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Default: all of a fixed split's; or else half the smallest class, at most 100.",
        ),
    ] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="The number of splits, or of seeds.")] = 1,
    seed: Seed = 0,
    choose_c: ChooseC = False,
    json_path: Annotated[str | None, Option("--json", metavar="F", help="Write all results here.")] = None,
    report: Annotated[
        str | None, Option(metavar="F.html", help="Write a page with charts and the worst mistakes.")
    ] = None,
    overrides: Overrides = None,
    ignore_split: IgnoreSplit = False,
    multi_label: MultiLabel = None,
    key: ArrayKey = None,
    layout: Layout = None,
    device: DeviceName = "auto",
) -> None:
    """Measure accuracy on a fixed split of labelled images, or on random ones."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        names, sources = recipe or [DEFAULT_RECIPE], [data] if test is None else [data, test]
        datasets = [read_dataset(path, key=key, layout=layout, multi_label=multi_label) for path in sources]
        if ignore_split:
            datasets = [replace(dataset, splits=None) for dataset in datasets]
        outputs = [path for path in (json_path, report) if path is not None]
        for path in outputs:
            files = (file for dataset in datasets for file in dataset.files())
            check_output(path, [*sources, *map(find_recipe, names), *files])
        if len({Path(path).resolve() for path in outputs}) < len(outputs):
            raise ValueError(f"--json and --report cannot both write {report}")
        if report is not None:
            from gpuenc.report.page import Run, write_report

        from gpuenc.jobs.evaluate import evaluate
        from gpuenc.jobs.splits import plan
        from gpuenc.recipes.recipe import load_recipe

        chosen = [load_recipe(name, overrides or (), device, choose_c) for name in names]
        train, tested = datasets[0], None if test is None else datasets[1]
        protocol = plan(train, tested, train_per_class, range(seed, seed + repeats), monitor)
        results = evaluate(chosen, protocol, monitor)
        print_table([_headings(results[0]), *map(_result_row, results)])
        if json_path is not None:
            content = {"results": [result.as_json() for result in results], "skipped": monitor.skipped}
            write_bytes(json_path, json.dumps(content, indent=2).encode() + b"\n")
        if report is not None:  # last, so that it cannot cost the results
            write_report(report, Run(data, _command(context), device, protocol, results, monitor))
            monitor.say(f"Wrote {report}")


def _headings(result: "Result") -> tuple[str, ...]:
    size = "train images" if result.train_per_class is None else "train per class"
    return "recipe", result.metric.name, "splits", size, "fit", "test speed"


def _result_row(result: "Result") -> tuple[object, ...]:
    return (
        result.recipe.name,
        result.figure,
        len(result.scores),
        result.train_per_class or f"{result.scores[0].train_images:,}",
        f"{result.fit_seconds:.1f} s",
        f"{result.test_images_per_second:,.0f} images/s",
    )


def _command(context: Context) -> str:
    """The command that is running, for a POSIX shell, with the defaults that decide its result."""
    given = context.params | {"recipe": context.params["recipe"] or [DEFAULT_RECIPE]}
    options: list[str] = []
    for option in context.command.params:
        value = given[option.name or ""]
        if option.name == "data" or value is None or value is False or value == option.default == "auto":
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            options += [option.opts[0]] if each is True else [option.opts[0], str(each)]
    data = str(given["data"])
    return shlex.join(["gpuenc", "evaluate", f"./{data}" if data.startswith("-") else data, *options])
