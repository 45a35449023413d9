"""How commands report: errors, exit statuses and tables."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from typer import Exit, echo

from gpuenc.io.text import printable

if TYPE_CHECKING:
    from gpuenc.jobs.monitor import Monitor

FAILED, SOME_SKIPPED, INTERRUPTED = 1, 3, 130


@contextmanager
def monitored() -> Iterator[Monitor]:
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


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        echo("  ".join(map(str.ljust, row, widths)).rstrip())
