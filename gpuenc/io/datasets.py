"""Collections of pictures or descriptor files: a folder, a pattern, a CSV list, tar shards or one file."""

from __future__ import annotations

import os
import posixpath
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from gpuenc.errors import ItemError
from gpuenc.io import array_files, images, lists, tars
from gpuenc.io.descriptor_files import (
    LAYOUTS,
    UnclearArrayError,
    list_groups,
    read_header,
    shared_sides,
    spread,
)
from gpuenc.io.folders import is_litter, is_pattern, match, walk
from gpuenc.io.items import DescriptorFile, Sides, Unreadable, file_of, suffix_of
from gpuenc.io.label_forms import FORMS, names_in
from gpuenc.io.parts import TRAIN, part_named
from gpuenc.io.text import listed, printable
from gpuenc.io.usable import flaw_of
from gpuenc.parameters import check_choice

_PICTURES, _TARS, _DESCRIPTORS = "pictures", "tars", "descriptor files"
_KINDS = {_PICTURES: images.SUFFIXES, _TARS: tars.SUFFIXES, _DESCRIPTORS: array_files.SUFFIXES}
_ITEM_SUFFIXES = (*images.SUFFIXES, *array_files.SUFFIXES)
_SUFFIXES = (*_ITEM_SUFFIXES, *tars.SUFFIXES)
_ADVICE = {
    **dict.fromkeys((".zip", ".7z", ".rar"), "; unpack it, and give the folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "; save it as 'CSV UTF-8'"),
}

_SIDECARS = 3  # pictures often come with masks, annotations or features, but rarely with more each
_FEWEST_PEERS = 3  # of two files, either could be the odd one


@dataclass(frozen=True)
class Dataset:
    """Items in the order of their ids, except that a tar's members keep the tar's order.

    Attributes:
        ids: POSIX paths, relative to the folder or to the list's folder.
        items: what to encode: paths, the classes of `gpuenc.io.items`, or pictures in memory.
        labels: class names, with "" for an item that has none; or, if `multilabel`, sorted tuples of them.
        splits: each item's part of a fixed split, as the list or the folder spells it; or None.
    """

    ids: list[str]
    items: list[Any]
    labels: list[Any]
    splits: list[str] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, places: Iterable[int]) -> Dataset:
        places = list(places)
        ids, items, labels = ([part[i] for i in places] for part in (self.ids, self.items, self.labels))
        return Dataset(ids, items, labels, self.splits and [self.splits[i] for i in places])

    def usable(self, min_side: int = 20) -> Dataset:
        """The items that are fit to train on. This opens each, and a warning names the others.

        Left out are unreadable items, those without a label among labelled ones, empty descriptor files,
        and pictures with a side under `min_side` at `ImageEncoder`'s default size. The default is enough
        for one descriptor of `DenseSIFT()`.
        """
        needs_label = any(self.labels)
        flaws = [  # damage first: a tar that is cut short has no label either
            flaw_of(item, min_side) or ("it has no label" if needs_label and label == "" else None)
            for item, label in zip(self.items, self.labels, strict=True)
        ]
        if named := [f"{name} ({flaw})" for name, flaw in zip(self.ids, flaws, strict=True) if flaw]:
            warnings.warn(printable(f"these items are left out: {listed(named)}"), stacklevel=2)
        return self.take(place for place, flaw in enumerate(flaws) if not flaw)

    @property
    def multilabel(self) -> bool:
        return bool(self.labels) and isinstance(self.labels[0], tuple)

    def class_sizes(self) -> Counter[str]:
        return Counter(name for label in self.labels for name in names_in(label))

    def files(self) -> Iterator[str]:
        """The paths of the files that hold the items."""
        return (file for file, _ in groupby(map(file_of, self.items)))

    @property
    def holds_descriptors(self) -> bool | None:
        """Whether the items are descriptor files and not pictures; None if there is no item to tell by."""
        sound = (item for item in self.items if not isinstance(item, Unreadable))
        return next((isinstance(item, DescriptorFile) for item in sound), None)


def read_dataset(
    path: str | os.PathLike[str],
    *,
    key: str | None = None,
    layout: str | None = None,
    multi_label: str | None = None,
) -> Dataset:
    """List the pictures or descriptor files that `path` stands for, without loading them.

    Args:
        path: a folder, a pattern with wildcards or braces, a CSV list, a tar, an HDF5 file with a group
            for each image, or one picture or descriptor file.
        key: the name of the descriptors' array, for files that hold several.
        layout: "rows" if a file's matrix is N × D, or "columns" if it is D × N. By default the shapes decide.
            Where there are both pictures and descriptor files, `key` or `layout` chooses the latter.
        multi_label: how a list gives an image several labels, where that does not show: a "semicolon",
            "comma" or "space" between them, one in each of several "rows", or "columns" of 0 and 1.
            "no" takes labels whole.
    """
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    if multi_label is not None:
        check_choice("multi_label", multi_label, FORMS)
    source, asked = Path(path), key is not None or layout is not None
    if source.suffix.lower() in lists.SUFFIXES and not source.is_dir():
        data, kind = _listed(source, multi_label)
    else:
        data, kind = _found(source, key, asked)
        data = _with_split_folders(data)
    if not data:
        raise ValueError(f"there are no pictures or descriptor files in {source}")
    if all(isinstance(item, Unreadable) for item in data.items):
        raise ItemError(data.items[0].file, data.items[0].reason)
    return _as_descriptor_files(data, key, layout) if kind == _DESCRIPTORS else data


def _listed(source: Path, multi_label: str | None) -> tuple[Dataset, str]:
    """All that a list names is an item, so a file of the rarer kind is reported when it is read."""
    listing = lists.read_list(source, multi_label)
    stored = sum(name.lower().endswith(array_files.SUFFIXES) for name in listing.ids)
    data = Dataset(listing.ids, _paths(source.parent, listing.ids), listing.labels, listing.splits)
    return data, _DESCRIPTORS if 2 * stored > len(data) else _PICTURES


def _with_split_folders(data: Dataset) -> Dataset:
    """Folders such as train/ and test/ are the parts of a split, if most training items lie in a class."""
    splits = _first_folders(data.ids)
    parts = {name: part_named(name) for name in set(splits)}
    if TRAIN not in parts.values() or not set(parts.values()) - {TRAIN, None}:
        return data
    labels = data.labels
    if all(label in ("", split) for label, split in zip(labels, splits, strict=True)):  # no .cls gave them
        below = _first_folders(name.partition("/")[2] for name in data.ids)
        labels = ["" if name.lower().endswith(_SUFFIXES) else name for name in below]
    in_class = [bool(label) for label, split in zip(labels, splits, strict=True) if parts[split] == TRAIN]
    return replace(data, labels=labels, splits=splits) if 2 * sum(in_class) > len(in_class) else data


def _found(source: Path, key: str | None, asked: bool) -> tuple[Dataset, str]:
    alone = False
    if source.is_dir():
        root, names = source, walk(source, _SUFFIXES)
    elif not source.exists() and is_pattern(str(source)):
        root, names = match(source, _SUFFIXES)
    else:
        source.stat()  # a missing path is an error of its own, whatever its suffix
        if not source.name.lower().endswith(_SUFFIXES):
            raise ValueError(
                f"{source} is not a folder, a picture or descriptor file, a tar or a .csv list"
                + _ADVICE.get(source.suffix.lower(), "")
            )
        root, names, alone = source.parent, [source.name], True
    names.sort()
    data, kind = _of_one_kind(Dataset(names, _paths(root, names), _first_folders(names)), source, asked)
    if kind == _TARS:
        return _of_one_kind(_opened(data, map(_tar_members, data.items), alone), source, asked, in_tars=True)
    if kind == _DESCRIPTORS and (groups := _hdf5_groups(data.items, key, alone)):
        return _opened(data, groups, alone), kind
    return data, kind


def _paths(root: Path, names: list[str]) -> list[str]:
    prefix = str(root / "_")[:-1]  # a Path for each name would take ten times as long
    return [prefix + name for name in names]


def _first_folders(names: Iterable[str]) -> list[str]:
    return [sys.intern(name[: max(name.find("/"), 0)]) for name in names]


def _of_one_kind(data: Dataset, source: Path, asked: bool, in_tars: bool = False) -> tuple[Dataset, str]:
    """Leave out, with a warning, the files that only lie among the items."""
    kinds = {kind: suffixes for kind, suffixes in _KINDS.items() if not (in_tars and kind == _TARS)}
    counts = {kind: sum(name.lower().endswith(kinds[kind]) for name in data.ids) for kind in kinds}
    weights = {_PICTURES: 0 if asked else _SIDECARS, _TARS: 1, _DESCRIPTORS: 1}
    chosen = max(counts, key=lambda kind: (weights[kind] * counts[kind], counts[kind] > 0))
    others = [kind for kind in kinds if kind != chosen and counts[kind]]
    if not others:
        return data, chosen
    unused = tuple(suffix for kind in others for suffix in kinds[kind])
    example = next(name for name in data.ids if name.lower().endswith(unused))
    advice = "set --layout" if others == [_DESCRIPTORS] and chosen == _PICTURES else "give them alone"
    warnings.warn(
        f"{source}: the {chosen} are used, and not the {' and '.join(others)} among them, "
        f"such as {example}; to use those, {advice}",
        stacklevel=4,
    )
    return data.take(i for i, name in enumerate(data.ids) if not name.lower().endswith(unused)), chosen


def _tar_members(path: str) -> Dataset:
    def wanted(name: str) -> bool:
        return name.lower().endswith(_ITEM_SUFFIXES) and not any(map(is_litter, name.split("/")))

    contents = tars.list_tar(path, wanted)
    names, items = list(contents.members), list(contents.members.values())
    labels = [sys.intern(contents.label_of(name)) for name in names]
    if contents.damage is None:
        return Dataset(names, items, labels)
    return Dataset([*names, ""], [*items, Unreadable(path, contents.damage)], [*labels, ""])


def _hdf5_groups(paths: Sequence[str], key: str | None, alone: bool) -> list[Dataset] | None:
    """The sets in each HDF5 file, provided that the first sound one has a group for each image."""
    if not all(path.lower().endswith(array_files.HDF5_SUFFIXES) for path in paths):
        return None
    parts, known = [], False
    for path in paths:
        try:
            groups = list_groups(path, key)
        except ItemError as error:
            parts.append(Dataset([""], [Unreadable(path, error.reason)], [""]))
            continue
        if not known and len(groups) < (1 if alone else 2):
            return None
        known = True
        items = [DescriptorFile(path, group) for group in groups] or [DescriptorFile(path)]
        parts.append(Dataset(groups or [""], items, [""] * len(items)))
    return parts


def _opened(archives: Dataset, contents: Iterable[Dataset], alone: bool) -> Dataset:
    """Put the contents of tars or HDF5 files in their places. The inner id "" is the file as a whole."""
    data, unpacked = Dataset([], [], []), {}
    for archive, part in zip(archives.ids, contents, strict=True):
        folder = archive[: archive.rfind("/") + 1]
        for name, item in zip(part.ids, part.items, strict=True):
            if name:
                unpacked[len(data)] = sys.intern(folder + name[: name.rfind("/") + 1])
            data.ids.append(archive if not name else name if alone else f"{archive}/{name}")
            data.items.append(item)
        data.labels.extend(part.labels)
    if not any(data.labels):  # then the folders are classes, below any that `tar` put around them all
        shared = posixpath.commonpath(list(set(unpacked.values())) or [""])
        inner = (folder.removeprefix(shared).lstrip("/") for folder in unpacked.values())
        for place, label in zip(unpacked, _first_folders(inner), strict=True):
            data.labels[place] = label
    return data


def _as_descriptor_files(data: Dataset, key: str | None, layout: str | None) -> Dataset:
    """Give each item the options, and what a survey shows of its peers, so that any part reads the same."""

    def described(item: Any, peers: dict[str, Sides]) -> Any:
        if isinstance(item, Unreadable):
            return item
        source, group = (item.source, item.group) if isinstance(item, DescriptorFile) else (item, None)
        return DescriptorFile(source, group, key, layout, peers.get(suffix_of(source), (None, None)))

    headers, unclear = defaultdict(list), []
    for item in spread([item for item in data.items if not isinstance(item, Unreadable)]):
        with suppress(ItemError):  # a damaged file is reported when its turn comes
            try:
                header = read_header(surveyed := described(item, {}))
                headers[suffix_of(surveyed.source)].append(header)
            except UnclearArrayError as error:
                unclear.append(error)
    if unclear and not headers:
        raise unclear[0]
    peers = {suffix: shared_sides(found) for suffix, found in headers.items() if len(found) >= _FEWEST_PEERS}
    return replace(data, items=[described(item, peers) for item in data.items])
