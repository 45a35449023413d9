"""The command line. Each command imports its job itself, so that `--help` does not wait for torch."""

from __future__ import annotations

import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer, echo

from gpuenc.io.atomic import check_output, write_bytes
from gpuenc.io.text import csv_text, printable
from gpuenc.recipes.catalog import find_recipe, recipe_summary, recipe_text, shipped_recipes

if TYPE_CHECKING:
    from gpuenc.jobs.monitor import Monitor

FAILED, SOME_SKIPPED, INTERRUPTED = 1, 3, 130
DEFAULT_RECIPE = "fisher"

Data = Annotated[
    str, Argument(metavar="DATA", help="A folder (its subfolders are classes), a CSV list or one picture.")
]
Model = Annotated[str, Argument(metavar="MODEL", help="A file from `gpuenc fit` or `gpuenc.save`.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe's value, as in encoder.n_components=64."),
]
Seed = Annotated[int, Option(min=0, max=2**31, metavar="S", help="Seeds every random choice.")]
DeviceName = Annotated[str, Option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")]

app = Typer(
    help="Turn images into Fisher vectors and classifiers, on a GPU or a CPU. Start with `gpuenc demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main(arguments: Sequence[str] | None = None) -> None:
    app(arguments, prog_name="gpuenc")


@app.command()
def demo(device: DeviceName = "auto") -> None:
    """Train and test on crops of two photographs, offline."""
    with _monitored() as monitor:
        from gpuenc.jobs.demo import CROP_SIDE, OVERRIDES, demo_split
        from gpuenc.jobs.evaluate import score_split
        from gpuenc.jobs.info import device_name
        from gpuenc.recipes.recipe import load_recipe

        train, test = demo_split()
        score = score_split(load_recipe(DEFAULT_RECIPE, OVERRIDES, device), train, test, 0, monitor)
        classes = score.class_accuracy
        echo(f"Trained on {len(train)} crops of two photographs, and tested on {len(test)} from other areas.")
        _print_table([("  " + name, f"{accuracy:.1%}") for name, accuracy in classes.items()])
        echo(f"Accuracy: {score.mean_class_accuracy:.1%} (chance is {1 / len(classes):.1%})")
        echo(
            f"Speed: {score.test_images_per_second:,.0f} images/s "
            f"at {CROP_SIDE} x {CROP_SIDE} pixels, on {device_name(device)}"
        )
        echo("\nNext, try your own pictures, with one subfolder for each class:\n  gpuenc evaluate photos/")


@app.command()
def info(device: DeviceName = "auto") -> None:
    """Show versions, the device and the back ends in use."""
    with _monitored():
        from gpuenc.jobs.info import info

        for title, table in info(device).items():
            echo(title)
            _print_table([("  " + name, value) for name, value in table.items()])


@app.command()
def recipes(name: Annotated[str | None, Argument(metavar="[NAME]")] = None) -> None:
    """List the recipes, or print one to copy and edit."""
    with _monitored():
        if name is None:
            _print_table([(shipped, recipe_summary(shipped)) for shipped in shipped_recipes()])
        else:
            echo(recipe_text(name), nl=False)


@app.command()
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
    device: DeviceName = "auto",
) -> None:
    """Measure accuracy on random splits of labelled images."""
    with _monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        names, dataset = recipe or [DEFAULT_RECIPE], read_dataset(data)
        if json_path is not None:
            check_output(json_path, [data, *map(find_recipe, names), *dataset.items])

        from gpuenc.jobs.evaluate import evaluate
        from gpuenc.recipes.recipe import load_recipe

        chosen = [load_recipe(name, overrides or (), device) for name in names]
        results = evaluate(
            chosen, dataset, train_per_class=train_per_class, repeats=repeats, seed=seed, monitor=monitor
        )
        _print_table([_RESULT_HEADINGS, *map(_result_row, results)])
        if json_path is not None:
            report = {"results": results, "skipped": monitor.skipped}
            write_bytes(json_path, json.dumps(report, indent=2).encode() + b"\n")


@app.command()
def fit(
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    recipe: Annotated[str, Option(metavar="R", help="A name or a TOML file.")] = DEFAULT_RECIPE,
    seed: Seed = 0,
    overrides: Overrides = None,
    device: DeviceName = "auto",
) -> None:
    """Fit a model, with a classifier where DATA has labels."""
    with _monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        dataset = read_dataset(data)
        check_output(output, [data, find_recipe(recipe), *dataset.items])

        from gpuenc.io.models import save
        from gpuenc.jobs.fit import fit
        from gpuenc.recipes.recipe import load_recipe

        model = fit(load_recipe(recipe, overrides or (), device), dataset, seed, monitor)
        save(model, output)
        kind = (
            f"a classifier of {len(model.classes_)} classes"
            if hasattr(model, "classes_")
            else "no classifier"
        )
        echo(f"Wrote {printable(output)}: an encoder and {kind}")


@app.command()
def encode(
    model: Model,
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="OUT.npy", help="OUT.ids.json goes beside it.")],
    device: DeviceName = "auto",
) -> None:
    """Write one vector for each image."""
    with _monitored() as monitor:
        from gpuenc.io.datasets import read_dataset
        from gpuenc.io.vectors import vector_files

        dataset, (_, ids_path) = read_dataset(data), vector_files(output)
        for path in (output, ids_path):
            check_output(path, [model, data, *dataset.items])

        from gpuenc.io.models import load
        from gpuenc.jobs.apply import encode

        rows, width = encode(load(model, device=device), dataset, output, monitor)
        echo(printable(f"Wrote {output}: {rows:,} vectors of {width:,} values, with ids in {ids_path}"))


@app.command()
def predict(
    model: Model,
    data: Data,
    output: Annotated[str | None, Option("--output", "-o", metavar="F.csv", help="Default: stdout.")] = None,
    device: DeviceName = "auto",
) -> None:
    """Classify images, as CSV with the columns id, label, score."""
    with _monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        dataset = read_dataset(data)
        if output is not None:
            check_output(output, [model, data, *dataset.items])

        from gpuenc.io.models import load
        from gpuenc.jobs.apply import Prediction, predict

        predictions = predict(load(model, device=device), dataset, monitor)
        rows = [(item, label, f"{score:.6g}") for item, label, score in predictions]
        table = csv_text([Prediction._fields, *rows]).encode()
        if output is None:
            echo(table, nl=False)
        else:
            write_bytes(output, table)
            echo(f"Wrote {printable(output)}: {len(rows):,} predictions")


@contextmanager
def _monitored() -> Iterator[Monitor]:
    """Run a command with plain warnings, one-line errors, and an exit status that tells how it went."""
    from gpuenc.jobs.monitor import Monitor

    monitor = Monitor()
    # Python's default for SIGTERM would end the process without removing unfinished files.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: monitor.warn(message)
            yield monitor
    except KeyboardInterrupt:
        monitor.say("interrupted")
        raise Exit(INTERRUPTED) from None
    except Exception as error:
        if isinstance(error, BrokenPipeError) or os.environ.get("GPUENC_TRACEBACK"):
            raise  # typer ends quietly when a reader such as `head` has left
        monitor.say(f"error: {_explanation(error)}")
        raise Exit(FAILED) from None
    finally:
        signal.signal(signal.SIGTERM, handler)
    if monitor.skipped:
        monitor.say(f"finished, but skipped {len(monitor.skipped):,} of the items (named above)")
        raise Exit(SOME_SKIPPED)


def _explanation(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (set GPUENC_TRACEBACK=1 to see where)"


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


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        echo("  ".join(map(str.ljust, row, widths)).rstrip())
