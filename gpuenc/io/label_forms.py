"""The ways in which a list gives an image its label, or several."""

import ast
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import TypeAlias

from gpuenc.io.text import listed

Label: TypeAlias = str | tuple[str, ...]

FORMS = ("comma", "space", "rows", "columns", "no")

_SEPARATORS = {None: r"[;|]", "comma": r"[;|,]", "space": r"[;|\s]"}
_MARKS = dict.fromkeys(("1", "1.0", "true", "yes", "x"), True)
_MARKS |= dict.fromkeys(("0", "0.0", "-1", "-1.0", "false", "no", ""), False)
_BRACKETED = re.compile(r"""\[[-\d\s,]*\]|[\[({]\s*['"].*['"][\s,]*[\])}]""")


def names_in(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (label,) if label else ()


def from_cells(cells: Sequence[tuple[str, ...]], form: str | None) -> list[Label]:
    """Each image's label, from the text of its label cells."""
    distinct = {cell for row in set(cells) for cell in row}
    if form == "no":
        return _as_labels(cells, {cell: [cell] for cell in distinct}, several=False)
    names = {cell: _split(cell, _SEPARATORS.get(form, _SEPARATORS[None])) for cell in distinct}
    if form is None and all(len(parts) < 2 for parts in names.values()):
        # "cat, dog" beside "cat" and "dog" is two labels, but "tench, Tinca tinca" is one.
        if _joins_others(distinct, _SEPARATORS["comma"]):
            return from_cells(cells, "comma")
        _warn_of_joined(distinct)
        names = {cell: parts if _BRACKETED.fullmatch(cell) else [cell] for cell, parts in names.items()}
    return _as_labels(cells, names, several=form is not None)


class Marks:
    """Gathers the labels of a table with one column of 0 and 1 for each class, a row at a time."""

    def __init__(self, names: dict[int, str], asked: bool) -> None:
        self._names, self._asked, self._others = names, asked, list[str]()
        self._rows: list[tuple[int, ...]] = []

    def add(self, row: list[str]) -> None:
        if self._others and not self._asked:
            return
        marks = {at: _MARKS.get(row[at].strip().lower()) for at in self._names if at < len(row)}
        self._others += [self._names.pop(at) for at, mark in marks.items() if mark is None]
        self._rows.append(tuple(at for at, mark in marks.items() if mark))

    def labels(self) -> list[Label] | None:
        """None if this is no such table."""
        if self._asked and len(self._names) < 2:
            raise ValueError("--multi-label columns needs two or more columns that hold only 0 and 1")
        if len(self._names) < 2 or (self._others and not self._asked):
            return None
        if self._others:
            message = f"these columns hold more than 0 and 1, and are not classes: {listed(self._others)}"
            warnings.warn(message, stacklevel=2)
        cells = [tuple(self._names[at] for at in row if at in self._names) for row in self._rows]
        return _as_labels(cells, {name: [name] for name in self._names.values()}, self._asked)


def _as_labels(cells: Sequence[tuple[str, ...]], names: dict[str, list[str]], several: bool) -> list[Label]:
    """Sorted tuples if there are `several` or any image has more than one, and otherwise single names."""
    labels = {row: tuple(sorted({name for cell in row for name in names[cell]} - {""})) for row in set(cells)}
    if several or any(len(label) > 1 for label in labels.values()):
        return [labels[row] for row in cells]
    return [labels[row][0] if labels[row] else "" for row in cells]


def _split(cell: str, separator: str) -> list[str]:
    parts = _literal(cell) if _BRACKETED.fullmatch(cell) else re.split(separator, cell)
    return [sys.intern(name) for part in parts if (name := part.strip())]


def _literal(cell: str) -> list[str]:
    """The items of a list as Python, pandas or JSON write it."""
    if cell[0] == "[" and "'" not in cell and '"' not in cell:
        return re.findall(r"-?\d+", cell)
    try:  # NumPy prints no commas between the items, and Python would join them
        return [
            ast.literal_eval(text) for text in re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", cell)
        ]
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the label {cell} is not a sound list; --multi-label no takes it whole") from error


def _joins_others(cells: Collection[str], separator: str) -> list[str]:
    """The cells whose parts are all cells too."""
    parts = ((cell, _split(cell, separator)) for cell in cells)
    return [cell for cell, names in parts if len(names) > 1 and all(name in cells for name in names)]


def _warn_of_joined(cells: Collection[str]) -> None:
    """Commas and spaces also occur within names, so they only raise a doubt, where the parts recur."""
    for form in ("comma", "space"):
        parts = {cell: _split(cell, _SEPARATORS[form]) for cell in cells if cell}
        joined = [cell for cell, names in parts.items() if len(names) > 1]
        recur = len({name for names in parts.values() for name in names}) <= len(parts)
        if examples := _joins_others(cells, _SEPARATORS[form]) or (joined if recur else []):
            warnings.warn(
                f"labels such as {min(examples)!r} are read as one class each; if they list several, "
                f"add --multi-label {form}, and if not, --multi-label no",
                stacklevel=2,
            )
            return
