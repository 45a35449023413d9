"""`gpuenc fit`."""

from dataclasses import replace
from typing import Annotated

from typer import Option, echo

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
from gpuenc.cli.terminal import monitored
from gpuenc.io.atomic import check_output
from gpuenc.io.text import printable
from gpuenc.recipes.catalog import find_recipe


def fit(
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    recipe: Annotated[str, Option(metavar="R", help="A name or a TOML file.")] = DEFAULT_RECIPE,
    seed: Seed = 0,
    choose_c: ChooseC = False,
    overrides: Overrides = None,
    ignore_split: IgnoreSplit = False,
    multi_label: MultiLabel = None,
    key: ArrayKey = None,
    layout: Layout = None,
    device: DeviceName = "auto",
) -> None:
    """Fit a model, with a classifier where DATA has labels."""
    with monitored() as monitor:
        from gpuenc.io.datasets import read_dataset

        dataset = read_dataset(data, key=key, layout=layout, multi_label=multi_label)
        if ignore_split:
            dataset = replace(dataset, splits=None)
        check_output(output, [data, find_recipe(recipe), *dataset.files()])

        from gpuenc.io.models import save
        from gpuenc.jobs.fit import fit
        from gpuenc.recipes.recipe import load_recipe

        model = fit(load_recipe(recipe, overrides or (), device, choose_c), dataset, seed, monitor)
        save(model, output)
        kind = (
            f"a {'multi-label ' * model[-1].multilabel_}classifier of {len(model.classes_)} classes"
            if hasattr(model, "classes_")
            else "no classifier"
        )
        echo(f"Wrote {printable(output)}: an encoder and {kind}")
