"""The ways in which a list gives an image its label, or several."""

import ast
import re
import sys
import warnings
from collections import Counter
from collections.abc import Sequence, Set
from functools import cache, lru_cache
from itertools import compress

from gpuenc.io.text import listed

type Label = str | tuple[str, ...]

FORMS = ("semicolon", "comma", "space", "rows", "columns", "no")

_SEPARATORS = {"semicolon": r"[;|]", "comma": r"[;|,]", "space": r"[;|\s]"}
_WORD_MARKS = {"true": True, "yes": True, "x": True, "false": False, "no": False, "": False}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A list as Python, JSON or NumPy writes it, of numbers or of text.
_BRACKETED = re.compile(rf"\[\s*(-?\d+\b(?!-)[\s,]*)*\]|[\[({{]\s*(({_QUOTED})[\s,]*)+[\])}}]")
# One cell with a 0 or 1 for each class. "1,0" is a number with a decimal comma.
_MASK = re.compile(r"(?!\d,\d$)[\[(]?\s*[01](\.0*)?([\s,;|]+[01](\.0*)?)+\s*[\])]?")


def names_in(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (label,) if label else ()


def from_cells(cells: Sequence[tuple[str, ...]], columns: list[str], form: str | None) -> list[Label]:
    """Each image's label, from the text of its cells in the label `columns`."""
    distinct, asked = {cell for row in cells for cell in row} - {""}, form not in (None, "no")
    if form is None and len(columns) > 1 and None not in map(_mark, distinct):
        marked = [list(compress(columns, map(_mark, row))) for row in cells]
        return _as_labels(marked, several=[] in compress(marked, map(any, cells)))
    if form != "no" and (masks := _masks(distinct)):
        names, asked = masks, asked or [] in masks.values()
    else:
        chosen = form or _evident_form(distinct)
        names = {cell: [cell] if chosen == "no" else _split(cell, chosen) for cell in distinct}
    return _as_labels([[name for cell in row if cell for name in names[cell]] for row in cells], asked)


def in_terms_of(classes: Set[str], labels: list[Label]) -> list[Label]:
    """Tuples of names, to go with a list that has several labels. This one may be too short to show it."""

    @cache
    def names(label: Label) -> Label:
        parts = _split(label, "comma") if isinstance(label, str) and label not in classes else []
        return tuple(sorted(set(parts))) if classes & set(parts) else names_in(label)

    return list(map(names, labels))


class Marks:
    """Gathers the labels of a table with one column of 0 and 1 for each class, a row at a time."""

    def __init__(self, names: dict[int, str], asked: bool) -> None:
        self._names, self._asked, self._others = names, asked, list[str]()
        self._rows: list[tuple[int, ...] | None] = []  # None for a row that is left blank
        self.possible = len(names) > 1

    def add(self, row: list[str]) -> None:
        marks = {at: _mark(row[at]) for at in self._names}
        self._others += [f"{self._names.pop(at)} ({row[at]!r})" for at in marks if marks[at] is None]
        self._rows.append(tuple(compress(marks, marks.values())) if any(row[at] for at in marks) else None)
        self.possible = len(self._names) > 1

    def labels(self) -> list[Label] | None:
        """None if this is no such table."""
        if len(self._names.keys() & {at for row in self._rows for at in row or ()}) < 2:
            if self._asked:
                raise ValueError("--multi-label columns needs two or more columns that hold only 0 and 1")
            return None
        if self._others:
            others = f"these columns hold more than 0 and 1: {listed(self._others)}"
            advice = "no labels are read; to take the other columns as classes, add --multi-label columns"
            warnings.warn(f"{others}; so {'they are not classes' if self._asked else advice}", stacklevel=2)
            if not self._asked:
                return None
        elif not self._asked and any(row is not None and len(row) != 1 for row in self._rows):
            # Unless each row has one mark, the columns might be unrelated flags.
            _warn_of_guess(f"the columns {listed(self._names.values(), 3)} are read as classes", "columns")
        marked = [[self._names[at] for at in row or () if at in self._names] for row in self._rows]
        return _as_labels(marked, several=self._asked or () in self._rows)


@lru_cache(maxsize=256)
def _mark(cell: str) -> bool | None:
    try:
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell))
    except ValueError:
        return _WORD_MARKS.get(cell.strip().lower())


def _masks(cells: Set[str]) -> dict[str, list[str]] | None:
    """The places of each cell's ones, as the names of its classes, if all cells are masks of one length."""
    if not all(map(_MASK.fullmatch, cells)):
        return None
    marks = {cell: re.findall(r"(?<![.\d])[01]", cell) for cell in cells}
    if len(set(map(len, marks.values()))) > 1:
        return None
    return {cell: [str(at) for at, mark in enumerate(marks[cell]) if mark == "1"] for cell in cells}


def _as_labels(names: Sequence[list[str]], several: bool) -> list[Label]:
    """Sorted tuples if there are `several` or any image has more than one, and otherwise single names."""
    labels = [tuple(sorted(set(row))) for row in names]
    several = several or any(len(label) > 1 for label in labels)
    return [label if several else "".join(label) for label in labels]


def _split(cell: str, form: str) -> list[str]:
    separator = _SEPARATORS.get(form, _SEPARATORS["semicolon"])
    parts = _literal(cell) if _BRACKETED.fullmatch(cell) else re.split(separator, cell)
    return [sys.intern(name) for part in parts if (name := part.strip())]


def _literal(cell: str) -> list[str]:
    """The items of a list as Python, pandas or JSON write it."""
    try:  # NumPy prints no commas between the items, and Python would join them
        return list(map(ast.literal_eval, re.findall(_QUOTED, cell))) or re.findall(r"-?\d+", cell)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the label {cell} is not a sound list; --multi-label no takes it whole") from error


def _evident_form(cells: Set[str]) -> str:
    """Separators also occur within names, so they count only where the parts between them mostly recur.

    "cat, dog" beside "cat" and "dog" is two labels, but "tench, Tinca tinca" is one. With spaces even that
    is in doubt, as "sea lion" shows.
    """
    if all(map(_BRACKETED.fullmatch, cells)):
        return "semicolon"
    for form in _SEPARATORS:
        parts = {cell: set(_split(cell, form)) for cell in cells}
        uses = Counter(name for names in parts.values() for name in names)
        if not (joined := [cell for cell in cells if len(parts[cell]) > 1]):
            continue
        recur = 2 * sum(any(uses[name] > 1 for name in parts[cell]) for cell in joined) >= len(joined)
        of_others = [cell for cell in joined if parts[cell] <= cells]
        if recur and (form == "semicolon" or (form == "comma" and of_others)):
            if all(any(uses[name] == 1 for name in names) for names in parts.values()):  # as in a taxonomy
                _warn_of_guess(f"labels such as {min(joined)!r} are read as several classes", form)
            return form
        if doubtful := of_others or (joined if form == "semicolon" or len(uses) <= len(parts) else []):
            _warn_of_guess(f"labels such as {min(doubtful)!r} are read as one class each", form)
            break
    return "no"


def _warn_of_guess(guess: str, form: str) -> None:
    warnings.warn(f"{guess}; to settle it, add --multi-label {form} or --multi-label no", stacklevel=3)
