"""The contents of tar shards, as WebDataset names them."""

import posixpath
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from gpuenc.io.items import Member, Unreadable, system_reason

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SUFFIXES = (".tar", *_COMPRESSED)

_MAX_LABEL = 1024  # bytes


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
    except (OSError, tarfile.TarError, ValueError, OverflowError) as error:
        found = len(contents.members)
        damage = (
            f"the tar is cut short or damaged; what follows its first {found:,} items is missing"
            if found
            else "it is damaged, or is not an uncompressed tar"
        )
        return contents._replace(damage=system_reason(error) or damage)
    return contents


def _scan(file: IO[bytes], path: str, wanted: Callable[[str], bool], contents: Contents) -> None:
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            if entry.size < 0:  # older Pythons would go back, and round for ever
                raise tarfile.ReadError
            name, plain = posixpath.normpath(entry.name).lstrip("/"), entry.isreg() and not entry.issparse()
            if plain and name.lower().endswith(".cls") and entry.size <= _MAX_LABEL:
                file.seek(entry.offset_data)
                if len(label := file.read(entry.size)) == entry.size:
                    contents.labels[name[:-4]] = label.decode("utf-8-sig", "backslashreplace").strip()
            elif wanted(name) and not entry.isdir():
                contents.members.pop(name, None)  # as on unpacking, a later copy replaces an earlier one
                contents.members[name] = (
                    Member(path, name, entry.offset_data, entry.size)
                    if plain
                    else Unreadable(path, f"{name} is a link or a sparse file in the tar")
                )
        # tarfile also stops quietly at a broken or missing header.
        file.seek(tar.offset)
        if file.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
            raise tarfile.ReadError
