"""A folder of shards, which any number of processes may be writing to."""

import errno
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gpuenc.io.atomic import drafts_in, write_bytes
from gpuenc.io.manifest import MANIFEST, Manifest
from gpuenc.io.shard import SHARD_NAME, Shard, shard_path

SKIPPED = "skipped.json"


def existing_manifest(path: Path) -> Manifest | None:
    """The manifest of an output folder, or None if the folder is new or empty. Any other is refused."""
    if not path.exists():
        return None
    if not path.is_dir():
        raise ValueError(f"cannot write shards to {path}: it is a file, not a folder")
    # Listed first, because another process writes the manifest before anything else.
    names = (entry.name for entry in path.iterdir())
    other = next((name for name in names if not name.startswith(".") and name != "lost+found"), None)
    if (path / MANIFEST).exists():
        return Manifest.read(path)
    if other is not None:
        raise ValueError(
            f"cannot write shards to {path}: it has no {MANIFEST} but holds other files, such as {other}; "
            "give a new or empty folder"
        )
    return None


@dataclass(frozen=True)
class ShardFolder:
    path: Path
    manifest: Manifest

    def has(self, number: int) -> bool:
        return shard_path(self.path, number).exists()

    def shard(self, number: int) -> Shard:
        return Shard.read(self.path, number, self.manifest)

    def finished(self) -> list[int]:
        """The numbers of the finished shards, in order."""
        names = {entry.name for entry in self.path.iterdir()}
        numbers = {int(found[1]) for found in map(SHARD_NAME.fullmatch, names) if found}
        ours = (number for number in numbers if number < self.manifest.shards)
        return sorted(number for number in ours if shard_path(self.path, number).name in names)

    def missing(self, finished: list[int]) -> str:
        """How much is still to do, for a message."""
        shards, items = self.manifest.shards, self.manifest.items
        lacking = items - sum(len(self.manifest.places(number)) for number in finished)
        return f"{shards - len(finished):,} of {shards:,} shards are missing ({lacking:,} of {items:,} items)"

    def begin(self) -> None:
        """Write the manifest, unless another process has."""
        if not (self.path / MANIFEST).exists():
            with self._alone():
                if not (self.path / MANIFEST).exists():
                    write_bytes(self.path / MANIFEST, self.manifest.as_json())
        if Manifest.read(self.path) != self.manifest:
            raise ValueError(f"another command is filling {self.path}, with another model, data or options")

    def list_skipped(self, reasons: dict[str, str]) -> None:
        """Bring the file of skipped items up to date. There is none if every item has a vector."""
        path, text = self.path / SKIPPED, json.dumps(reasons, indent=2).encode() + b"\n"
        if not reasons:
            if path.exists():  # a finished folder may be read-only
                path.unlink(missing_ok=True)
        elif not path.exists() or path.read_bytes() != text:
            with self._alone():
                write_bytes(path, text)

    def remove_stale_drafts(self, numbers: range) -> None:
        """Remove what killed processes left of these shards. A live process holds the claim on its drafts."""
        for draft, target in drafts_in(self.path):
            if target in (MANIFEST, SKIPPED):
                with self._alone():
                    draft.unlink(missing_ok=True)
            elif (found := SHARD_NAME.fullmatch(target)) and int(found[1]) in numbers:
                with self.claims() as claim:
                    if claim(int(found[1])):
                        draft.unlink(missing_ok=True)

    @contextmanager
    def claims(self) -> Iterator[Callable[[int], bool]]:
        """Give `claim(number)`, which reserves a shard until the block ends, unless another process has.

        Claims belong to the whole process, so blocks must not be nested. The system frees them when the
        process dies. Where the file system has no locks, work may be done twice, but is never mixed.
        """
        with (self.path / ".gpuenc-shards.lock").open("ab") as file:
            yield partial(_lock, file, wait=False)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with (self.path / ".gpuenc-folder.lock").open("ab") as file:
            _lock(file, 0, wait=True)
            yield


def _lock(file: BinaryIO, byte: int, wait: bool) -> bool:
    import fcntl  # Windows has none, and can still read the folder

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, byte)
    except OSError as error:  # any other error means that the file system has no locks
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
