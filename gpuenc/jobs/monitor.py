"""What a running job tells the user on stderr: progress, warnings and skipped items."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gpuenc.errors import ItemError
from gpuenc.io.text import printable


class Monitor:
    """Reports on one command. `skipped` holds the reason for each id that was left out."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.warnings: dict[str, None] = {}  # as a set in order
        self._console = Console(stderr=True)

    def say(self, message: str) -> None:
        self._console.out(printable(message), highlight=False)

    def warn(self, message: object) -> None:
        """Show a warning, unless an earlier split or recipe already has."""
        if (text := str(message)) not in self.warnings:
            self.warnings[text] = None
            self.say(f"warning: {text}")

    def skip(self, item: str, reason: str) -> None:
        if item not in self.skipped:
            self.skipped[item] = reason
            self.say(f"skipped {item}: {reason}")

    def skipper(self, ids: Sequence[str]) -> Callable[[int, Exception], None]:
        """An encoder's `on_error`: it reports the item by its id."""

        def on_error(place: int, error: Exception) -> None:
            self.skip(ids[place], error.reason if isinstance(error, ItemError) else str(error))

        return on_error

    @contextmanager
    def stage(self, title: str) -> Iterator[Callable[[int, int], None]]:
        """Show a progress bar, and give the `progress(done, total)` function that moves it."""
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with Progress(*columns, TimeElapsedColumn(), console=self._console, refresh_per_second=4) as bar:
            task = bar.add_task(printable(title), total=None)
            # Work goes on after the last image is read, so the bar is full only when the stage ends.
            yield lambda done, total: bar.update(task, completed=done, total=total + 1)
            bar.update(task, completed=1, total=1)
