"""The contents of tar shards, as WebDataset names them."""

import os
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from gpuenc.io.items import Member, Unreadable, system_reason

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SUFFIXES = (".tar", *_COMPRESSED)

_MAX_LABEL = 1024  # bytes
_MAX_PADDING = 2**24  # bytes; writers fill up their last record, which is usually 10 KiB
_BLOCK = tarfile.BLOCKSIZE
_END_MARK = bytes(2 * _BLOCK)
_ONLY_TIMES = re.compile(rb"(\d+ [acm]time=[\d.]+\n)+\0+")  # WebDataset gives every file such a pax header


class Contents(NamedTuple):
    """The wanted members by name, in the tar's order; the `.cls` labels; and any damage that hid the rest."""

    members: dict[str, Member | Unreadable]
    labels: dict[str, str]
    damage: str | None = None

    def label_of(self, name: str) -> str:
        """WebDataset's key ends at the first dot of the file's name. Other writers end it at the last."""
        key = name[: name.index(".", name.rfind("/") + 1)]
        return self.labels.get(name.rpartition(".")[0]) or self.labels.get(key, "")


def list_tar(path: str, wanted: Callable[[str], bool]) -> Contents:
    """Read the headers and the labels, and pass over everything else."""
    contents = Contents({}, {})
    if path.lower().endswith(_COMPRESSED):
        return contents._replace(damage="a compressed tar cannot be read in parts; decompress it to a .tar")
    try:
        with Path(path).open("rb") as file:
            _scan(file, path, wanted, contents)
            rest = file.read(_MAX_PADDING)
    except (OSError, tarfile.TarError, ValueError, OverflowError) as error:
        found = len(contents.members)
        damage = (
            f"the tar is cut short or damaged; what follows its first {found:,} items is missing"
            if found
            else "it is damaged, or is not an uncompressed tar"
        )
        return contents._replace(damage=system_reason(error) or damage)
    if len(rest) == _MAX_PADDING or rest.strip(b"\0"):
        return contents._replace(
            damage="the tar goes on past an end mark, as when tars are joined or a part is blank; "
            f"what follows its first {len(contents.members):,} items is missing"
        )
    return contents


def _scan(file: IO[bytes], path: str, wanted: Callable[[str], bool], contents: Contents) -> None:
    for stored_name, offset, size, plain in _entries(file):
        name = posixpath.normpath("/" + stored_name).lstrip("/")  # as on unpacking, no name leads upwards
        if plain and name.lower().endswith(".cls") and size <= _MAX_LABEL:
            file.seek(offset)
            if len(label := file.read(size)) == size:
                contents.labels[name[:-4]] = label.decode("utf-8-sig", "backslashreplace").strip()
        elif wanted(name):
            contents.members.pop(name, None)  # as on unpacking, a later copy replaces an earlier one
            contents.members[name] = (
                Member(path, name, offset, size)
                if plain
                else Unreadable(path, f"{name} is a link or a sparse file in the tar")
            )


def _entries(file: IO[bytes]) -> Iterator[tuple[str, int, int, bool]]:
    """Each file's name, offset and size, and whether its bytes lie there as they are.

    tarfile is slow, so it gets only the headers that are not of the commonest kind. It also stops quietly
    at a broken or missing one, whereas here only the end mark ends a tar. The file is left at that mark.
    """
    offset = file.seek(0)
    while not (blocks := file.read(3 * _BLOCK)).startswith(_END_MARK):
        timed = blocks[156:157] == tarfile.XHDTYPE and _ONLY_TIMES.fullmatch(blocks, _BLOCK, 2 * _BLOCK)
        start = 2 * _BLOCK if timed else 0
        if _is_ordinary(header := blocks[start : start + _BLOCK]):
            data, size = offset + start + _BLOCK, int(header[124:135], 8)
            yield os.fsdecode(header[:100].partition(b"\0")[0]), data, size, True
            offset = data + size + -size % _BLOCK
        else:
            file.seek(offset)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                if (entry := tar.next()) is None or entry.size < 0 or tar.offset <= offset:
                    raise tarfile.ReadError
                offset = tar.offset
            if not entry.isdir():
                yield entry.name, entry.offset_data, entry.size, entry.isreg() and not entry.issparse()
        file.seek(offset)
    file.seek(offset)


def _is_ordinary(header: bytes) -> bool:
    """Whether this is the sound header of a regular file, with its whole name and an octal size."""
    checksum = sum(header) - sum(header[148:156]) + 8 * ord(" ")
    return (
        len(header) == _BLOCK
        and header[148:157] == b"%06o\0 " % checksum + tarfile.REGTYPE
        and header[124:135].isdigit()
        and header[345] == 0  # no prefix to the name
    )
