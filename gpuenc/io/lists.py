"""CSV lists of files and labels, as people and spreadsheets save them."""

import csv
import os
import posixpath
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

SUFFIXES = (".csv", ".tsv", ".txt")

# Column names, best first.
_PATH_COLUMNS = ("path", "filepath", "imagepath", "file", "filename", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "category")


def read_list(source: Path) -> tuple[dict[str, str], bool]:
    """The label of each id in a CSV file, and whether the file has a split column."""
    try:
        with source.open(encoding="utf-8-sig") as lines:
            columns, rows = _table(lines)
            labels = _labels_by_id(columns, rows, str(source.parent.resolve()))
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error
    folder = source.parent
    if labels and not any(os.path.exists(f"{folder}/{name}") for name in labels):  # noqa: PTH110 (speed)
        raise ValueError(
            f"{source}: none of the listed files exists, such as {folder / next(iter(labels))}; "
            "paths start from the list's folder"
        )
    return labels, "split" in columns


def _table(lines: Iterator[str]) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The column names and the numbered rows below them. The header line settles the separator."""
    for number, line in enumerate(lines, 1):
        for separator in ",;\t":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            columns = ["".join(filter(str.isalnum, cell.lower())) for cell in header]
            if any(name in columns for name in _PATH_COLUMNS):
                rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                return columns, ((number + rows.line_num, row) for row in rows)
    raise ValueError("no header row names a 'path' column; start the list with the line path,label")


def _labels_by_id(columns: list[str], rows: Iterator[tuple[int, list[str]]], root: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    path_column, label_column = _column(columns, _PATH_COLUMNS), _column(columns, _LABEL_COLUMNS)
    for line, row in rows:
        text = "".join(row)
        if not text.strip():
            continue
        if "\0" in text:
            raise ValueError(f"line {line} holds a zero byte; the file is damaged")
        if len(row) > len(columns) and "".join(row[len(columns) :]).strip():
            raise ValueError(f"line {line} has more cells than the header; quote text that holds a separator")
        path = row[path_column].strip() if path_column < len(row) else ""
        label = row[label_column].strip() if label_column < len(row) else ""
        if "\n" in path or "\n" in label:
            raise ValueError(f"a path or label runs on to line {line}; is a closing quote missing?")
        if not path:
            raise ValueError(f"line {line} has no path")
        name = _id_of(path, root)
        if name in labels:
            raise ValueError(f"line {line} lists {name} a second time")
        labels[name] = sys.intern(label)
    return labels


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
