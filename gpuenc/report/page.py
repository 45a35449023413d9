"""One HTML file that needs no network and no scripts, and whose size is bounded."""

import json
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpuenc.io.atomic import write_bytes
from gpuenc.io.items import system_reason
from gpuenc.io.text import listed, printable
from gpuenc.jobs.info import info
from gpuenc.jobs.mistakes import worst_of
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.results import Result
from gpuenc.jobs.splits import Protocol
from gpuenc.report.charts import in_reading_order, matrix, scatter, shortened
from gpuenc.report.thumbnails import thumbnail

MAX_CLASS_ROWS = 1000
MAX_NOTES = 50


class Run(NamedTuple):
    """What the page is about. `data` is DATA as the user gave it."""

    data: str
    command: str
    device: str
    protocol: Protocol
    results: list[Result]
    monitor: Monitor


def write_report(path: str, run: Run) -> None:
    try:
        write_bytes(path, render(run).encode())
    except Exception as error:
        reason = system_reason(error) or error
        raise ValueError(
            f"the results stand, but the report {path} could not be written: {reason}"
        ) from error


def render(run: Run) -> str:
    results, machine = run.results, info(run.device)
    pages = Environment(
        loader=PackageLoader("gpuenc.report", "templates"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"percent": "{:.1%}".format, "grouped": "{:,}".format, "brief": _brief}
    pages.filters |= {"listed": listed, "shortened": shortened}
    milliseconds = [1000 / result.test_images_per_second for result in results]
    return pages.get_template("page.html").render(
        run=run,
        results=results,
        metric=results[0].metric,
        multilabel=run.protocol.splits[0].test.multilabel,
        test_chart=scatter(results, milliseconds),
        fit_chart=scatter(results, [result.fit_seconds for result in results]),
        classes=_class_rows(results),
        matrices=list(map(matrix, results)),
        mistakes=list(map(_mistakes, results)),
        settings=_setting_rows(results),
        machine=machine["Device"]
        | {name: v for name, v in machine["Versions"].items() if v != "not installed"},
        max_class_rows=MAX_CLASS_ROWS,
        max_notes=MAX_NOTES,
    )


def _brief(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _class_rows(results: Sequence[Result]) -> list[tuple[str, float, list[float | None]]]:
    """Each class with its test images in a split and each recipe's figure, from the hardest class."""
    columns, scores = [result.by_class for result in results], results[0].scores
    names = sorted({name for column in columns for name in column}, key=in_reading_order)
    names.sort(key=lambda name: fmean(column[name] for column in columns if name in column))
    return [
        (name, fmean(score.class_sizes[name] for score in scores), [column.get(name) for column in columns])
        for name in names
    ]


def _mistakes(result: Result) -> list[tuple[Any, str | None]]:
    worst = worst_of(mistake for score in result.scores for mistake in score.mistakes)
    return [(mistake, thumbnail(mistake.item)) for mistake in worst]


def _setting_rows(results: Sequence[Result]) -> list[tuple[str, list[str]]]:
    """Each key as `--set` takes it, with its value in each recipe."""
    columns = [dict(_flat(result.recipe.settings)) for result in results]
    keys = list(dict.fromkeys(key for column in columns for key in column))
    tables = [key.partition(".")[0] if "." in key else "" for key in keys]
    ranks = {key: (bool(table), tables.index(table)) for key, table in zip(keys, tables, strict=True)}
    return [(key, [column.get(key, "") for column in columns]) for key in sorted(keys, key=ranks.__getitem__)]


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(part, dict) for part in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and list(value) != ["tuple"]:
        for key, part in value.items():
            yield from _flat(part, f"{path}.{key}" if path else key)
    else:
        value = value["tuple"] if isinstance(value, dict) else value
        yield path, "none" if value is None else value if isinstance(value, str) else json.dumps(value)
