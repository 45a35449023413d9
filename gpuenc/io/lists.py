"""CSV lists of files and labels, as people and spreadsheets save them."""

import csv
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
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
    """A list's images, in its order. `splits` is None without a split column."""

    ids: list[str]
    labels: list[Label]
    splits: list[str] | None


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
    columns = list(map(_plain, header))
    path_at, split_at = _column(columns, _PATH_COLUMNS), _column(columns, ("split",))
    labels_at, marks = _label_columns(columns, form), None
    if not labels_at and form in (None, "columns"):
        names = {at: name.strip() for at, name in enumerate(header) if at not in (path_at, split_at)}
        marks = Marks({at: name for at, name in names.items() if name}, asked=form is not None)
    cells: dict[str, tuple[str, ...]] = {}
    splits: dict[str, str] = {}
    for line, row in _filled(rows, len(header)):
        path, split, *labels = [
            row[at].strip() if at < len(row) else "" for at in (path_at, split_at, *labels_at)
        ]
        if "\n" in "".join([path, split, *labels]):
            raise ValueError(f"a path or label runs on to line {line}; is a closing quote missing?")
        if not path:
            raise ValueError(f"line {line} has no path")
        name = _id_of(path, root)
        if split_at < len(header) and splits.setdefault(name, sys.intern(split)).lower() != split.lower():
            raise ValueError(
                f"line {line} lists {name} for the split {split!r}, and before for {splits[name]!r}"
            )
        if name in cells and form != "rows":
            hint = "; if each row gives one of its labels, add --multi-label rows" * bool(labels_at)
            raise ValueError(f"line {line} lists {name} a second time{hint}")
        cells[name] = (*cells.get(name, ()), *map(sys.intern, labels))
        if marks:
            marks.add(row)
    found = (marks and marks.labels()) or from_cells(list(cells.values()), form)
    return Listing(list(cells), found, list(splits.values()) if split_at < len(header) else None)


def _label_columns(columns: list[str], form: str | None) -> list[int]:
    """The place of the label column, or else those of label1, label2 and so on."""
    if form == "columns":
        return []
    if (place := _column(columns, _LABEL_COLUMNS)) < len(columns):
        return [place]
    return [at for at, name in enumerate(columns) if form != "no" and _NUMBERED_LABEL.fullmatch(name)]


def _filled(rows: _Rows, width: int) -> _Rows:
    for line, row in rows:
        text = "".join(row)
        if not text.strip():
            continue
        if "\0" in text:
            raise ValueError(f"line {line} holds a zero byte; the file is damaged")
        if len(row) > width and "".join(row[width:]).strip():
            raise ValueError(f"line {line} has more cells than the header; quote text that holds a separator")
        yield line, row


def _column(columns: list[str], names: tuple[str, ...]) -> int:
    """The place of the first of `names` that is a column, or else a place that no row reaches."""
    for name in names:
        if columns.count(name) > 1:
            raise ValueError(f"two columns are named {name!r}")
        if name in columns:
            return columns.index(name)
    return sys.maxsize


def _id_of(path: str, root: str) -> str:
    """The path from `root`. `relpath` is slow, so it is asked once for a folder, and only if need be."""
    path = posixpath.normpath(path.replace("\\", "/"))
    if not path.startswith(("/", "../")) and path[1:2] != ":":
        return path
    folder, slash, name = path.rpartition("/")
    return _relative(folder + slash, root) + name


@lru_cache(maxsize=2**14)
def _relative(folder: str, root: str) -> str:
    relative = Path(os.path.relpath(Path(root, folder), root)).as_posix()
    return "" if relative == "." else f"{relative}/"
