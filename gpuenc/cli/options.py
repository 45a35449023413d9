"""The arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

DEFAULT_RECIPE = "fisher"

DATA_HELP = (
    "Pictures or descriptor files: a folder (its subfolders are classes), a CSV list, tar shards, "
    "a quoted pattern or one file."
)

Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
ArrayKey = Annotated[
    str | None,
    Option("--key", metavar="NAME", help="The array to read, where a descriptor file has several."),
]
Layout = Annotated[
    str | None,
    Option("--layout", metavar="L", help="rows for N × D descriptor files, or columns for D × N."),
]
Model = Annotated[str, Argument(metavar="MODEL", help="A file from `gpuenc fit` or `gpuenc.save`.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe's value, as in encoder.n_components=64."),
]
Seed = Annotated[int, Option(min=0, max=2**31, metavar="S", help="Seeds every random choice.")]
DeviceName = Annotated[str, Option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")]
MultiLabel = Annotated[
    str | None,
    Option(
        "--multi-label",
        metavar="HOW",
        help="How a list gives an image several labels: semicolon, comma, space, rows, columns, or no.",
    ),
]
IgnoreSplit = Annotated[
    bool, Option("--ignore-split", help="Use all of DATA, whatever its split column or folders say.")
]
ChooseC = Annotated[
    bool, Option("--choose-c", help="Choose the SVM's C by cross-validation on the training images.")
]


def check_model_first(usage: str, model: str, *others: str) -> None:
    """Each argument's own error would hide that they are only in the wrong order."""
    models = [path for path in (model, *others) if path.endswith(".safetensors")]
    if models and model not in models:
        raise ValueError(f"the model, {models[0]}, must come first: gpuenc {usage}")
