"""Telling whether an item's file has changed since it was encoded, wherever it now lies."""

import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gpuenc.io.items import file_of

STAMP = np.dtype([("size", "<i8"), ("modified", "<i8"), ("checksum", "<i8")])
MAX_CHECKSUM_BYTES = 2**31  # many workers share a larger file, and none of them should read it all

_UNKNOWN = -1
_BLOCK = 2**20


def stamp(items: Iterable[Any]) -> np.ndarray:
    """The size, time of modification and CRC-32 of each item's file."""
    return np.array([(size, time, _checksum(file, size, time)) for file, size, time in _states(items)], STAMP)


def changed(items: Iterable[Any], stamps: np.ndarray) -> list[int]:
    """The places of the items that differ from their stamps. Where only the time does, content decides."""
    places = []
    for place, ((file, size, time), old) in enumerate(zip(_states(items), stamps.tolist(), strict=True)):
        old_size, old_time, old_checksum = old
        if size != old_size or not (
            time == old_time or _UNKNOWN != old_checksum == _checksum(file, size, time)
        ):
            places.append(place)
    return places


def _states(items: Iterable[Any]) -> Iterator[tuple[str, int, int]]:
    state = "", _UNKNOWN, _UNKNOWN
    for file in map(file_of, items):
        if file != state[0]:  # the members of an archive follow one another
            state = file, *_size_and_time(file)
        yield state


def _size_and_time(file: str) -> tuple[int, int]:
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path costs as much as the call, for each of millions)
    except (OSError, ValueError):  # the reader reports the item
        return _UNKNOWN, _UNKNOWN
    # The remainder keeps a date past 2262 within 64 bits.
    return status.st_size if stat.S_ISREG(status.st_mode) else _UNKNOWN, status.st_mtime_ns % 2**63


@lru_cache(maxsize=8)
def _checksum(file: str, size: int, time: int) -> int:
    """`time` is there for the cache, which lets the members of an archive share one pass over it."""
    if not 0 <= size <= MAX_CHECKSUM_BYTES:
        return _UNKNOWN
    checksum = 0
    try:
        with Path(file).open("rb", buffering=0) as stream:
            for start in range(0, size, _BLOCK):
                checksum = zlib.crc32(stream.read(min(_BLOCK, size - start)), checksum)
    except OSError:
        return _UNKNOWN
    return checksum
