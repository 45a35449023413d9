"""Finding files under a folder, or by a pattern."""

import glob
import os
import re
from collections.abc import Container, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

MAX_BRACE_NAMES = 1_000_000

_SYSTEM_FOLDERS = frozenset(("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"))
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?[]")


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def walk(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The paths from `folder` of the files with these suffixes."""
    return [
        prefix + name
        for prefix, files in _listings(folder)
        for name in files
        if name.lower().endswith(suffixes) and not _is_output(name, files)
    ]


def _listings(folder: Path) -> Iterator[tuple[str, set[str]]]:
    """Each folder's path from `folder`, and the names of its files. Links are followed, except in circles."""
    waiting: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(folder),))]
    while waiting:
        (prefix, ancestors), files = waiting.pop(), set()
        with os.scandir(f"{folder}/{prefix}") as listing:
            for entry in listing:
                if is_litter(name := entry.name):
                    continue
                linked = entry.is_symlink()
                if Path(entry).is_dir() if linked else entry.is_dir():  # the second fails on a loop
                    real = os.path.realpath(entry) if linked else f"{ancestors[-1]}{os.sep}{name}"
                    if real not in ancestors:
                        waiting.append((f"{prefix}{name}/", (*ancestors, real)))
                else:
                    files.add(name)
        yield prefix, files


def _is_output(name: str, neighbours: Container[str]) -> bool:
    """Vectors that `gpuenc encode` wrote are not descriptors."""
    is_shard = name.startswith("shard-") and "manifest.json" in neighbours
    return name.endswith(".npy") and (is_shard or f"{name[:-4]}.ids.json" in neighbours)


def is_pattern(text: str) -> bool:
    return bool(_WILDCARD.search(text) or _BRACES.search(text))


def match(pattern: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[str]]:
    """The folder where a pattern starts, and the paths from it of the files that the pattern stands for.

    A name that braces spell out is kept even if there is no such file, so that it is reported.
    """
    # A folder that exists is meant as it stands, even if its name is "photos [old]".
    root = next(path for path in pattern.parents if not is_pattern(str(path)) or path.is_dir())
    spelled = list(islice(_expand(pattern.relative_to(root).as_posix()), MAX_BRACE_NAMES + 1))
    if len(spelled) > MAX_BRACE_NAMES:
        raise ValueError(f"the braces in {pattern} stand for more than {MAX_BRACE_NAMES:,} names")

    @cache
    def neighbours(folder: str) -> set[str]:
        return {path.name for path in (root / folder).glob("*.json")}

    names: set[str] = set()
    for text in spelled:
        found = _glob(root, text) if _WILDCARD.search(text) else [text]
        for name in (name.replace(os.sep, "/").rstrip("/") for name in found):
            folder, _, last = name.rpartition("/")
            if not _SYSTEM_FOLDERS.isdisjoint(name.split("/")):
                continue
            if name.lower().endswith(suffixes):
                if not (name.endswith(".npy") and _is_output(last, neighbours(folder))):
                    names.add(name)
            elif (root / name).is_dir():
                names.update(f"{name}/{inner}" for inner in walk(root / name, suffixes))
    return root, list(names)


def _glob(root: Path, text: str) -> Iterator[str]:
    """Unlike Path.glob, this leaves out hidden files. glob's own `**` would follow links in circles."""
    head, deep, tail = f"/{text}/".partition("/**/")
    if not deep:
        yield from glob.iglob(text, root_dir=root)  # noqa: PTH207
        return
    for start in _glob(root, f"{head[1:]}/") if head else [""]:
        if (root / start).is_dir():
            for prefix, files in _listings(root / start):
                inner = _glob(root / start / prefix, tail[:-1]) if tail else files
                yield from (start + prefix + name for name in inner)


def _expand(text: str) -> Iterator[str]:
    """Spell out `{008..011}` and `{a,b}`, as a shell does."""
    if (braces := _BRACES.search(text)) is None:
        yield text
        return
    first, last, words = braces.groups()
    numbers = range(0) if words else range(int(first), int(last) + 1)
    for choice in words.split(",") if words else (str(number).zfill(len(first)) for number in numbers):
        yield from _expand(text[: braces.start()] + choice + text[braces.end() :])
