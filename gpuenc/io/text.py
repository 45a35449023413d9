"""Users' names and labels, made safe to show in a terminal and to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

# Control codes, direction overrides, and the stand-ins for a file name's undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]\d+(\.\d*)?(e[+-]?\d+)?")


def printable(value: object) -> str:
    """Text in which the characters that a terminal would obey are spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def listed(names: Collection[str], shown: int = 10) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(islice(names, shown)) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return buffer.getvalue()


def _cell(value: object) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    text = printable(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
