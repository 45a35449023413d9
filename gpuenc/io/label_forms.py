"""The ways in which a list gives an image its label, or several."""

import ast
import re
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import TypeAlias

from gpuenc.io.text import listed

Label: TypeAlias = str | tuple[str, ...]

FORMS = ("semicolon", "comma", "space", "rows", "columns", "no")

_SEPARATORS = {"semicolon": r"[;|]", "comma": r"[;|,]", "space": r"[;|\s]"}
_WORD_MARKS = {"true": True, "yes": True, "x": True, "false": False, "no": False, "": False}
_BRACKETED = re.compile(r"""\[[-\d\s,]*\]|[\[({]\s*['"].*['"][\s,]*[\])}]""")


def names_in(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (label,) if label else ()


def from_cells(cells: Sequence[tuple[str, ...]], columns: list[str], form: str | None) -> list[Label]:
    """Each image's label, from the text of its cells in the label `columns`."""
    distinct = {cell for row in set(cells) for cell in row}
    if (chosen := form or _evident_form(distinct)) == "no":
        names = {cell: [cell] for cell in distinct}
    else:
        names = {cell: _split(cell, chosen) for cell in distinct}
    return _as_labels(cells, names, several=form not in (None, "no"))


class Marks:
    """Gathers the labels of a table with one column of 0 and 1 for each class, a row at a time."""

    def __init__(self, names: dict[int, str], asked: bool) -> None:
        self._names, self._asked, self._others = names, asked, list[str]()
        self._rows: list[tuple[int, ...]] = []
        self.possible = len(names) > 1

    def add(self, row: list[str]) -> None:
        marks = {at: _mark(row[at]) for at in self._names}
        self._others += [f"{self._names.pop(at)} ({row[at]!r})" for at in marks if marks[at] is None]
        self._rows.append(tuple(at for at, mark in marks.items() if mark))
        self.possible = len(self._names) > 1

    def labels(self) -> list[Label] | None:
        """None if this is no such table."""
        if len(self._names.keys() & {at for row in self._rows for at in row}) < 2:
            if self._asked:
                raise ValueError("--multi-label columns needs two or more columns that hold only 0 and 1")
            return None
        if self._others:
            others = f"these columns hold more than 0 and 1: {listed(self._others)}"
            advice = "no labels are read; to take the other columns as classes, add --multi-label columns"
            warnings.warn(f"{others}; so {'they are not classes' if self._asked else advice}", stacklevel=2)
            if not self._asked:
                return None
        cells = [tuple(self._names[at] for at in row if at in self._names) for row in self._rows]
        return _as_labels(cells, {name: [name] for name in self._names.values()}, self._asked)


@lru_cache(maxsize=256)
def _mark(cell: str) -> bool | None:
    try:
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell))
    except ValueError:
        return _WORD_MARKS.get(cell.strip().lower())


def _as_labels(cells: Sequence[tuple[str, ...]], names: dict[str, list[str]], several: bool) -> list[Label]:
    """Sorted tuples if there are `several` or any image has more than one, and otherwise single names."""
    labels = {row: tuple(sorted({name for cell in row for name in names[cell]} - {""})) for row in set(cells)}
    if several or any(len(label) > 1 for label in labels.values()):
        return [labels[row] for row in cells]
    singles = {row: "".join(label) for row, label in labels.items()}
    return [singles[row] for row in cells]


def _split(cell: str, form: str) -> list[str]:
    separator = _SEPARATORS.get(form, _SEPARATORS["semicolon"])
    parts = _literal(cell) if _BRACKETED.fullmatch(cell) else re.split(separator, cell)
    return [sys.intern(name) for part in parts if (name := part.strip())]


def _literal(cell: str) -> list[str]:
    """The items of a list as Python, pandas or JSON write it."""
    if cell[0] == "[" and "'" not in cell and '"' not in cell:
        if len(set(numbers := re.findall(r"-?\d+", cell))) < len(numbers):
            raise ValueError(
                f"the label {cell} repeats a number; if it marks classes with 0 and 1, give each a column, "
                "and if it is one name, add --multi-label no"
            )
        return numbers
    try:  # NumPy prints no commas between the items, and Python would join them
        return [
            ast.literal_eval(text) for text in re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", cell)
        ]
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the label {cell} is not a sound list; --multi-label no takes it whole") from error


def _evident_form(cells: Collection[str]) -> str:
    """Separators also occur within names, so they count only where the parts between them recur.

    "cat, dog" beside "cat" and "dog" is two labels, but "tench, Tinca tinca" is one. With spaces even that
    is in doubt, as "sea lion" shows.
    """
    if any(map(_BRACKETED.fullmatch, cells)):
        return "semicolon"
    for form in _SEPARATORS:
        parts = {cell: _split(cell, form) for cell in cells if cell}
        uses = Counter(name for names in parts.values() for name in set(names))
        joined = [cell for cell, names in parts.items() if len(names) > 1]
        of_others = [cell for cell in joined if all(name in cells for name in parts[cell])]
        if form == "semicolon" and any(uses[name] > 1 for cell in joined for name in parts[cell]):
            return form
        if form == "comma" and of_others:
            return form
        if doubtful := of_others or (joined if form == "semicolon" or len(uses) <= len(parts) else []):
            warnings.warn(
                f"labels such as {min(doubtful)!r} are read as one class each; if they list several, "
                f"add --multi-label {form}, and if not, --multi-label no",
                stacklevel=2,
            )
            break
    return "no"
