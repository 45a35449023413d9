"""CSV lists of files and labels, as people and spreadsheets save them."""

import csv
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from gpuenc.io.label_forms import Label, Marks, from_cells

SUFFIXES = (".csv", ".tsv", ".txt")

# Column names, best first.
_PATH_COLUMNS = ("path", "filepath", "imagepath", "file", "filename", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "category", "classes", "categories", "tags")
_NUMBERED_LABEL = re.compile(r"(label|tag)\d+")

_Rows = Iterator[tuple[int, list[str]]]  # with their line numbers


class Listing(NamedTuple):
    """A list's images, in the order of their ids. `splits` is None without a split column."""

    ids: list[str]
    labels: list[Label]
    splits: list[str] | None


@dataclass(eq=False, slots=True)
class _Entry:
    split: str
    cells: tuple[str, ...]  # of the label columns


def read_list(source: Path, multi_label: str | None = None) -> Listing:
    """Read a CSV file. `multi_label` is one of `label_forms.FORMS`, or None to go by what it holds."""
    try:
        with source.open(encoding="utf-8-sig") as lines:
            listing = _listing(*_table(lines), str(source.parent.resolve()), multi_label)
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error
    folder, ids = source.parent, listing.ids
    if ids and not any(os.path.exists(f"{folder}/{name}") for name in ids):  # noqa: PTH110 (speed)
        raise ValueError(
            f"{source}: none of the listed files exists, such as {folder / ids[0]}; "
            "paths start from the list's folder"
        )
    return listing


def _table(lines: Iterator[str]) -> tuple[list[str], _Rows]:
    """The header and the rows below it. The header line settles the separator."""
    for number, line in enumerate(lines, 1):
        for separator in ",;\t":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if not set(_PATH_COLUMNS).isdisjoint(map(_plain, header)):
                rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                return header, ((number + rows.line_num, row) for row in rows)
    raise ValueError("no header row names a 'path' column; start the list with the line path,label")


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _listing(header: list[str], rows: _Rows, root: str, form: str | None) -> Listing:
    columns, width = list(map(_plain, header)), len(header)
    path_at, split_at = _column(columns, _PATH_COLUMNS), _column(columns, ("split",))
    labels_at, marks = _label_columns(columns, form), None
    if not labels_at and form in (None, "columns"):
        names = {at: name.strip() for at, name in enumerate(header) if at not in (path_at, split_at)}
        marks = Marks({at: name for at, name in names.items() if name}, asked=form is not None)
    entries, padding = dict[str, _Entry](), [""] * width  # a column that is absent has the place `width`
    # Rows with the same split and labels share the work, and the memory. Two places make `pick` give a tuple.
    pick, entry_of = itemgetter(split_at, *labels_at or [width]), cache(_entry)
    for line, row in rows:
        if not (text := "".join(row)).strip():
            continue
        if "\0" in text:
            raise ValueError(f"line {line} holds a zero byte; the file is damaged")
        if len(row) > width and "".join(row[width:]).strip():
            raise ValueError(f"line {line} has more cells than the header; quote text that holds a separator")
        row += padding
        path, entry = row[path_at].strip(), entry_of(pick(row))
        if "\n" in path or entry is None:
            raise ValueError(f"a path or label runs on to line {line}; is a closing quote missing?")
        if not path:
            raise ValueError(f"line {line} has no path")
        if (name := _id_of(path, root)) in entries:
            entry = _joined(entries[name], entry, f"line {line} lists {name}", form)
        entries[name] = entry
        if marks and marks.possible:
            marks.add(row)
    ids = sorted(entries)
    ordered = list(map(entries.__getitem__, ids))
    if marked := marks and marks.labels():
        labels = list(map(dict(zip(entries, marked, strict=True)).__getitem__, ids))
    else:
        cells = {entry: entry.cells for entry in set(ordered)}
        found = from_cells(list(cells.values()), [header[at].strip() for at in labels_at], form)
        labels = list(map(dict(zip(cells, found, strict=True)).__getitem__, ordered))
    return Listing(ids, labels, [entry.split for entry in ordered] if split_at < width else None)


def _entry(picked: tuple[str, ...]) -> _Entry | None:
    """None if a cell runs over a line's end."""
    split, *cells = (cell.strip() for cell in picked)
    return None if "\n" in "".join([split, *cells]) else _Entry(split, tuple(cells))


def _joined(first: _Entry, second: _Entry, where: str, form: str | None) -> _Entry:
    """What two rows say of one image, provided that it may have two."""
    if first.split.lower() != second.split.lower():
        raise ValueError(f"{where} for the split {second.split!r}, and before for {first.split!r}")
    if form != "rows":
        hint = "; if each row gives one of its labels, add --multi-label rows" * any(second.cells)
        raise ValueError(f"{where} a second time{hint}")
    return _Entry(first.split, first.cells + second.cells)


def _label_columns(columns: list[str], form: str | None) -> list[int]:
    """The place of the label column, or else those of label1, label2 and so on."""
    if form == "columns":
        return []
    if (place := _column(columns, _LABEL_COLUMNS)) < len(columns):
        return [place]
    return [at for at, name in enumerate(columns) if form != "no" and _NUMBERED_LABEL.fullmatch(name)]


def _column(columns: list[str], names: tuple[str, ...]) -> int:
    """The place of the first of `names` that is a column, or else the place after the last."""
    for name in names:
        if columns.count(name) > 1:
            raise ValueError(f"two columns are named {name!r}")
        if name in columns:
            return columns.index(name)
    return len(columns)


def _id_of(path: str, root: str) -> str:
    """The path from `root`. `normpath` and `relpath` are slow, so they are asked only if need be."""
    if "\\" in path or "/." in path or "//" in path or path[0] == "." or path[-1] == "/":
        path = posixpath.normpath(path.replace("\\", "/"))
    if not path.startswith(("/", "../")) and path[1:2] != ":":
        return path
    folder, slash, name = path.rpartition("/")
    return _relative(folder + slash, root) + name


@lru_cache(maxsize=2**14)
def _relative(folder: str, root: str) -> str:
    relative = Path(os.path.relpath(Path(root, folder), root)).as_posix()
    return "" if relative == "." else f"{relative}/"
