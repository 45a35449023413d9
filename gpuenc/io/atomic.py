"""Output files that appear whole or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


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
        tempfile.TemporaryFile(dir=target.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {target.absolute().parent}: {error.strerror}") from error


@contextmanager
def replacing(*paths: str | os.PathLike[str]) -> Iterator[list[BinaryIO]]:
    """Open one hidden file for each path. They take the paths' places once all have been written."""
    for path in paths:
        check_output(path)
    targets = [Path(path).resolve() for path in paths]
    drafts = [target.with_name(f".gpuenc-{secrets.token_hex(8)}.partial") for target in targets]
    try:
        with ExitStack() as files:
            opened = [files.enter_context(draft.open("xb")) for draft in drafts]
            for draft, target in zip(drafts, targets, strict=True):
                if target.exists():  # a private file stays private
                    shutil.copymode(target, draft)
            yield list(opened)
        with ExitStack() as renames:  # every callback runs, so Ctrl-C cannot part the files
            for draft, target in zip(drafts, targets, strict=True):
                renames.callback(draft.replace, target)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as (file,):
        file.write(content)
