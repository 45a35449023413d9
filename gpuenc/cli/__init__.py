"""The command line. Each command imports its job itself, so that `--help` does not wait for torch."""

import atexit
import gc
from collections.abc import Sequence

from typer import Typer

from gpuenc.cli import about, encode, evaluate, fit, predict, search

app = Typer(
    help="Turn images into Fisher vectors and classifiers, on a GPU or a CPU. Start with `gpuenc demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(about.demo)
app.command()(about.info)
app.command()(about.recipes)
app.command()(evaluate.evaluate)
app.command()(fit.fit)
app.command()(encode.encode)
app.command()(predict.predict)
app.command()(search.search)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is ours; searching torch's modules for cycles would take a second
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    app(arguments, prog_name="gpuenc")
