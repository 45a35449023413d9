"""The command line. Each command imports its job itself, so that `--help` does not wait for torch."""

import atexit
import gc
from collections.abc import Sequence

from typer import Typer

from gpuenc.cli import about, encode, evaluate, fit, predict, search

_IMPORTED_OBJECTS = 600_000  # about what torch, scikit-learn and Numba bring
_NEW_OBJECTS = 100_000  # between searches for cycles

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
    if arguments is None:  # the process is ours
        _collect_seldom()
    app(arguments, prog_name="gpuenc")


def _collect_seldom() -> None:
    """Searching torch's modules for cycles would take a second, so the first search waits for the imports."""
    gc.set_threshold(_IMPORTED_OBJECTS + _NEW_OBJECTS)
    gc.callbacks.append(lambda *_: gc.set_threshold(_NEW_OBJECTS))
    atexit.register(gc.freeze)
