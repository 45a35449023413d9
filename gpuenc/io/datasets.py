"""Collections of pictures: a folder, a CSV list or a single file."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuenc.io.images import SUFFIXES

_LIST_SUFFIXES = (".csv", ".tsv", ".txt")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")

# Column names, best first.
_PATH_COLUMNS = ("path", "filepath", "imagepath", "file", "filename", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "category")


@dataclass(frozen=True)
class Dataset:
    """Items in the order of their ids.

    Attributes:
        ids: POSIX paths, relative to the folder or to the list's folder.
        items: what to encode: paths, or pictures in memory.
        labels: class names, with "" for an item that has none.
        has_split: whether the list has a split column.
    """

    ids: list[str]
    items: list[Any]
    labels: list[str]
    has_split: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, places: Iterable[int]) -> Dataset:
        places = list(places)
        ids, items, labels = ([part[i] for i in places] for part in (self.ids, self.items, self.labels))
        return replace(self, ids=ids, items=items, labels=labels)


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """List the pictures that `path` stands for, without opening them."""
    source = Path(path)
    source.stat()  # a missing path is an error of its own, whatever its suffix
    root, has_split = source.parent, False
    if source.is_dir():
        root = source
        labels = {name: name.partition("/")[0] if "/" in name else "" for name in _walk(source)}
    elif source.suffix.lower() in _LIST_SUFFIXES:
        labels, has_split = _read_list(source)
    elif source.suffix.lower() in SUFFIXES:
        labels = {source.name: ""}
    else:
        raise ValueError(f"{source} is not a folder, a picture or a .csv list")
    if not labels:
        raise ValueError(f"there are no pictures in {source}")
    ids = sorted(labels)
    return Dataset(ids, [str(root / name) for name in ids], [labels[name] for name in ids], has_split)


def _walk(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The ids of the pictures under `folder`. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in ancestors:
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():  # the second fails on a loop
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield prefix + entry.name


def _read_list(source: Path) -> tuple[dict[str, str], bool]:
    """The label of each id in a CSV file, and whether the file has a split column."""
    try:
        columns, rows = _table(source.read_text(encoding="utf-8-sig"))
        labels = _labels_by_id(columns, rows, source.parent.resolve())
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error
    if labels and not any((source.parent / name).exists() for name in labels):
        raise ValueError(
            f"{source}: none of the listed files exists, such as {source.parent / next(iter(labels))}; "
            "paths start from the list's folder"
        )
    return labels, "split" in columns


def _table(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The column names and the numbered rows below them. The header line settles the separator."""
    lines = text.split("\n")
    for start, line in enumerate(lines):
        for separator in ",;\t":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            columns = ["".join(filter(str.isalnum, cell.lower())) for cell in header]
            if any(name in columns for name in _PATH_COLUMNS):
                body = io.StringIO("\n".join(lines[start + 1 :]))
                rows = csv.reader(body, delimiter=separator, skipinitialspace=True)
                return columns, [(start + 1 + rows.line_num, [cell.strip() for cell in row]) for row in rows]
    raise ValueError("no header row names a 'path' column; start the list with the line path,label")


def _labels_by_id(columns: list[str], rows: list[tuple[int, list[str]]], root: Path) -> dict[str, str]:
    labels: dict[str, str] = {}
    path_column, label_column = _column(columns, _PATH_COLUMNS), _column(columns, _LABEL_COLUMNS)
    for line, row in rows:
        if not any(row):
            continue
        if any(row[len(columns) :]):
            raise ValueError(f"line {line} has more cells than the header; quote text that holds a separator")
        cells = dict(zip(columns, row, strict=False))
        path, label = cells.get(path_column, ""), cells.get(label_column, "")
        if "\n" in path + label:
            raise ValueError(f"a path or label runs on to line {line}; is a closing quote missing?")
        if not path:
            raise ValueError(f"line {line} has no path")
        name = Path(os.path.relpath(root / path.replace("\\", "/"), root)).as_posix()
        if name in labels:
            raise ValueError(f"line {line} lists {name} a second time")
        labels[name] = label
    return labels


def _column(columns: list[str], names: tuple[str, ...]) -> str:
    """The first of `names` that is a column, or else the usual one."""
    name = next((name for name in names if name in columns), names[0])
    if columns.count(name) > 1:
        raise ValueError(f"two columns are named {name!r}")
    return name
