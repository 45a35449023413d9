"""Stored scores as Markdown tables."""

from statistics import fmean, median, stdev

from benchmarks.report import milliseconds, table_of, three_digits
from benchmarks.reproduce.measure import Bench, Cell
from benchmarks.reproduce.plan import Method, Table
from benchmarks.reproduce.store import Record

MISSING = "not measured"


def markdown(table: Table, bench: Bench, splits: int) -> str:
    headings = ["Method", *(protocol.title for protocol in table.protocols), "Published"]
    headings += [heading for heading, _ in _times(table, table.methods[0], [])]
    rows = []
    for method in table.methods:
        cells = [Cell(table, method, protocol) for protocol in table.protocols]
        scores = [
            [score for split in range(splits) if (score := bench.stored(cell, split))] for cell in cells
        ]
        accuracies = [_accuracy(column, splits) for column in scores]
        times = [text for _, text in _times(table, method, scores[0])]
        rows.append([method.title, *accuracies, method.published, *times])
    return table_of(headings, rows)


def _accuracy(scores: list[Record], splits: int) -> str:
    percents = [100 * float(score["accuracy"]) for score in scores]
    if not percents:
        return MISSING
    text = f"{fmean(percents):.1f}" + (f" ± {stdev(percents):.1f}" if len(percents) > 1 else "")
    return text if len(percents) == splits else f"{text} ({len(percents)} of {splits} splits)"


def _times(table: Table, method: Method, scores: list[Record]) -> list[tuple[str, str]]:
    """The heading and the text of each column of times."""
    columns = [("Encoding an image", "encode_seconds", milliseconds)] if method.encoding else []
    if table.classifier_times:
        columns.append(("Training", "train_seconds", lambda seconds: f"{three_digits(seconds)} s"))
        columns.append(("Testing an image", "test_seconds", milliseconds))
    return [
        (heading, spell(median(score[name] for score in scores)) if scores else MISSING)
        for heading, name, spell in columns
    ]
