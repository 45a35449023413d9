"""CSV lists of files and labels, as people and spreadsheets save them."""

import csv
import os
import posixpath
import re
from collections.abc import Iterator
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
    pick, width = itemgetter(path_at, split_at, *labels_at), len(header)
    tidy = cache(_tidy)  # rows with the same split and labels share the work, and the memory
    for line, row in _filled(rows, width):
        picked = pick(row)
        path, (split, labels) = picked[0].strip(), tidy(picked[1:])
        if "\n" in path or labels is None:
            raise ValueError(f"a path or label runs on to line {line}; is a closing quote missing?")
        if not path:
            raise ValueError(f"line {line} has no path")
        name = _id_of(path, root)
        if split_at < width and splits.setdefault(name, split).lower() != split.lower():
            raise ValueError(
                f"line {line} lists {name} for the split {split!r}, and before for {splits[name]!r}"
            )
        if name in cells:
            if form != "rows":
                hint = "; if each row gives one of its labels, add --multi-label rows" * bool(labels_at)
                raise ValueError(f"line {line} lists {name} a second time{hint}")
            labels += cells[name]
        cells[name] = labels
        if marks:
            marks.add(row)
    ids, marked = sorted(cells), marks and marks.labels()
    if marked:
        found = list(map(dict(zip(cells, marked, strict=True)).__getitem__, ids))
    else:
        found = from_cells([cells[name] for name in ids], form)
    return Listing(ids, found, [splits[name] for name in ids] if split_at < width else None)


def _tidy(cells: tuple[str, ...]) -> tuple[str, tuple[str, ...] | None]:
    """A row's split and its label cells. These are None if any runs over a line's end."""
    split, *labels = (cell.strip() for cell in cells)
    return split, None if "\n" in "".join([split, *labels]) else tuple(labels)


def _label_columns(columns: list[str], form: str | None) -> list[int]:
    """The place of the label column, or else those of label1, label2 and so on."""
    if form == "columns":
        return []
    if (place := _column(columns, _LABEL_COLUMNS)) < len(columns):
        return [place]
    return [at for at, name in enumerate(columns) if form != "no" and _NUMBERED_LABEL.fullmatch(name)]


def _filled(rows: _Rows, width: int) -> _Rows:
    """The rows that hold anything, each with at least one cell more than the header."""
    for line, row in rows:
        text = "".join(row)
        if not text.strip():
            continue
        if "\0" in text:
            raise ValueError(f"line {line} holds a zero byte; the file is damaged")
        if len(row) > width and "".join(row[width:]).strip():
            raise ValueError(f"line {line} has more cells than the header; quote text that holds a separator")
        yield line, row + [""] * (width + 1 - len(row))


def _column(columns: list[str], names: tuple[str, ...]) -> int:
    """The place of the first of `names` that is a column, or else the place after the last."""
    for name in names:
        if columns.count(name) > 1:
            raise ValueError(f"two columns are named {name!r}")
        if name in columns:
            return columns.index(name)
    return len(columns)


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
