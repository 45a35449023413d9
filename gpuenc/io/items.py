"""The items of a data set that a path alone cannot name. Each is small, and has the `file` that holds it."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gpuenc.errors import ItemError

type Sides = tuple[int | None, int | None]


@dataclass(frozen=True, slots=True)
class Member:
    """A file inside a tar, as `size` bytes from `offset`."""

    file: str
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.file}/{self.name}"


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands for what could not be listed or fetched, so that it is reported like any other bad item."""

    file: str
    reason: str

    def __str__(self) -> str:
        return self.file


@dataclass(frozen=True, slots=True)
class DescriptorFile:
    """One set of descriptors, and how to read it.

    Attributes:
        group: the HDF5 group of this set, in a file that holds many.
        key, layout: as in `read_dataset`.
        peers: the numbers of rows and of columns that most such files of the data set have, where they agree.
    """

    source: str | Member
    group: str | None = None
    key: str | None = None
    layout: str | None = None
    peers: Sides = (None, None)

    @property
    def file(self) -> str:
        return file_of(self.source)

    def __str__(self) -> str:
        return f"{self.source}/{self.group}" if self.group else str(self.source)


type Source = str | os.PathLike[str] | Member | Unreadable
SOURCES = (str, os.PathLike, Member, Unreadable)


def file_of(item: Source | DescriptorFile) -> str:
    return os.fspath(item) if isinstance(item, str | os.PathLike) else item.file


def name_of(item: object, index: int = 0) -> str:
    """What to call an item in a message."""
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    return str(item) if isinstance(item, Member | Unreadable | DescriptorFile) else f"item {index}"


def suffix_of(source: str | Member) -> str:
    return "." + (source if isinstance(source, str) else source.name).rpartition(".")[2].lower()


def open_source(source: Source) -> BinaryIO:
    """The bytes of a file that is not empty, or of such a member of a tar."""
    if isinstance(source, Unreadable):
        raise ItemError(source.file, source.reason)
    file: BinaryIO = Path(file_of(source)).open("rb")  # noqa: SIM115 (the caller closes it)
    if isinstance(source, Member):
        with file:
            file.seek(source.offset)
            content = file.read(source.size)
        if len(content) < source.size:
            raise ItemError(str(source), "the tar ends in the middle of this file")
        file = io.BytesIO(content)
    if not file.read(1):
        file.close()
        raise ItemError(name_of(source), "the file is empty")
    file.seek(0)
    return file


def system_reason(error: Exception) -> str | None:
    """The operating system's words for an error, such as "no such file or directory"."""
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else None
