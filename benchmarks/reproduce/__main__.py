"""Rerun the papers' comparisons on the CPU. A run that was stopped goes on where it ended."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from pathlib import Path

from benchmarks.report import between_markers
from benchmarks.reproduce.measure import Bench, Cell
from benchmarks.reproduce.page import markdown
from benchmarks.reproduce.plan import Table
from benchmarks.reproduce.store import Store
from benchmarks.reproduce.tables import TABLES
from gpuenc.io.atomic import write_bytes


def main(arguments: Sequence[str], tables: Sequence[Table] = TABLES) -> None:
    parser = _parser(tables)
    options = parser.parse_args(arguments)
    if options.splits < 1:
        parser.error(f"--splits must be at least 1, not {options.splits}")
    try:
        run(options, tables)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


def run(options: argparse.Namespace, tables: Sequence[Table]) -> None:
    cells = chosen_cells(tables, options.patterns)
    tables = [table for table in tables if any(cell.table is table for cell in cells)]
    if options.write:  # a page without markers is refused before the work
        _page_with(options.write, {table.name: "" for table in tables})
    bench = Bench(options.data, Store(options.store))
    absent = ", ".join(sorted({cell.protocol.data for cell in cells if not bench.has_data(cell)}))
    if not (cells := list(filter(bench.has_data, cells))):
        raise ValueError(f"{options.data} holds none of {absent}")
    if absent:
        print(f"{options.data} lacks {absent}, which will not be measured", file=sys.stderr)

    # Cells with the same vectors take each split in turn, so that they share its PCA too.
    for _, group in groupby([] if options.stored_only else cells, bench.vectors_key):
        for split, cell in product(range(options.splits), group):
            if bench.stored(cell, split) is None:
                accuracy = bench.measure(cell, split)["accuracy"]
                print(f"{cell}, split {split + 1}: {accuracy:.1%}", file=sys.stderr, flush=True)

    texts = {table.name: markdown(table, bench, options.splits) for table in tables}
    print("\n\n".join(f"{name}\n\n{text}" for name, text in texts.items()))
    if options.write:
        write_bytes(options.write, _page_with(options.write, texts).encode())


def chosen_cells(tables: Sequence[Table], patterns: Sequence[str]) -> list[Cell]:
    cells = [cell for table in tables for cell in _cells_of(table)]
    try:
        searches = [re.compile(pattern, re.IGNORECASE).search for pattern in patterns]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is no regular expression: {error}") from error
    for pattern, search in zip(patterns, searches, strict=True):
        if not any(search(str(cell)) for cell in cells):
            raise ValueError(f"{pattern!r} matches no cell; their names are like {str(cells[0])!r}")
    return [cell for cell in cells if not patterns or any(search(str(cell)) for search in searches)]


def _cells_of(table: Table) -> Iterator[Cell]:
    """One data set after another, since its descriptors serve many rows."""
    for _, protocols in groupby(table.protocols, lambda protocol: protocol.data):
        yield from (Cell(table, *pair) for pair in product(table.methods, protocols))


def _page_with(path: Path, texts: dict[str, str]) -> str:
    page = path.read_text(encoding="utf-8")
    for name, text in texts.items():
        page = between_markers(page, f"reproduce:{name}", text)
    return page


def _parser(tables: Sequence[Table]) -> argparse.ArgumentParser:
    data = sorted({protocol.data for table in tables for protocol in table.protocols})
    names = ", ".join(table.name for table in tables)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="REGEX", help=f"found in 'TABLE: ROW: COLUMN'; the tables are {names}")
    add("--data", type=Path, required=True, metavar="DIR", help=f"holds any of {', '.join(data)}")
    add("--splits", type=int, default=5, metavar="N", help="default: %(default)s")
    add("--store", type=Path, default="build/reproduce", metavar="DIR", help="default: %(default)s")
    add("--stored-only", action="store_true", help="measure nothing, and show what is stored")
    add("--write", type=Path, metavar="PAGE", help="also put the tables between this page's markers")
    return parser


if __name__ == "__main__":
    main(sys.argv[1:])
