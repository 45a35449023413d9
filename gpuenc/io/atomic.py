"""Output files that appear whole or not at all."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DRAFT = re.compile(r"\.gpuenc-[0-9a-f]{16}-(.*)\.partial")


def check_output(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs`. Call this before any long work."""
    target = Path(path)
    if target.exists():
        if not target.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device, not a file")
        if not os.access(target, os.W_OK):
            raise ValueError(f"cannot write {path}: the file is read-only")
        for given in inputs:
            with suppress(OSError):  # a missing input is reported where it is read
                if target.samefile(given):
                    raise ValueError(f"cannot write {path}: it is one of the inputs")
    try:
        tempfile.TemporaryFile(prefix=".gpuenc-", dir=target.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {target.absolute().parent}: {error.strerror}") from error


class Draft:
    """A hidden file that is written beside `target`, and then takes its place."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = target.with_name(f".gpuenc-{os.urandom(8).hex()}-{target.name[:40]}.partial")
        self.file: BinaryIO = self.path.open("xb")

    def finish(self) -> None:
        """Close the file once it is on the disk, so that a power cut cannot leave a name without content."""
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()

    def publish(self) -> None:
        self.path.replace(self.target)
        with suppress(OSError):  # Windows and some network file systems cannot sync a folder
            folder = os.open(self.target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def discard(self) -> None:
        """Remove the draft, unless it has been published."""
        with suppress(OSError):  # on a full disk, closing fails as the last write did
            self.file.close()
        self.path.unlink(missing_ok=True)


def drafts_in(folder: Path) -> list[tuple[Path, str]]:
    """The drafts in a folder, whoever is or was writing them, each with the start of its target's name."""
    return [(path, found[1]) for path in folder.glob(".*") if (found := _DRAFT.fullmatch(path.name))]


@contextmanager
def replacing(*paths: str | os.PathLike[str]) -> Iterator[list[BinaryIO]]:
    """Open one hidden file for each path. They take the paths' places once all have been written."""
    for path in paths:
        check_output(path)
    with ExitStack() as cleanup:
        drafts = []
        for path in paths:
            drafts.append(draft := Draft(Path(path).resolve()))
            cleanup.callback(draft.discard)
            if draft.target.exists():  # a private file stays private
                shutil.copymode(draft.target, draft.path)
        yield [draft.file for draft in drafts]
        for draft in drafts:
            draft.finish()
        with ExitStack() as renames:  # every callback runs, so Ctrl-C cannot part the files
            for draft in drafts:
                renames.callback(draft.publish)


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as (file,):
        file.write(content)
