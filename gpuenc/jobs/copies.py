"""Finding the items that are one file under two names, or copies of it byte for byte."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuenc.errors import ItemError
from gpuenc.io.datasets import Dataset
from gpuenc.io.items import SOURCES, DescriptorFile, Member, open_source
from gpuenc.io.text import listed
from gpuenc.jobs.monitor import Monitor

_GLANCE = 4096  # bytes


def copies_among(*parts: Dataset) -> list[list[str]]:
    """The ids of each group of identical items. Only files that agree in cheaper ways are read whole."""
    items = {name: item for part in parts for name, item in zip(part.ids, part.items, strict=True)}
    groups = [[name for name, item in items.items() if isinstance(item, (*SOURCES, DescriptorFile))]]
    for trait in (_size, _middle, _digest):
        groups = [alike for group in groups for alike in _alike(group, items, trait)]
    return groups


def leaks(copies: Iterable[list[str]], train: Dataset, test: Dataset) -> dict[str, str]:
    """For each test item that is also trained on, the id that it has in `train`."""
    trained, tested, found = set(train.ids), set(test.ids), dict[str, str]()
    for group in copies:
        if twins := [name for name in group if name in trained]:
            found |= {name: twins[0] for name in group if name in tested}
    return found


def warn_of_conflicts(copies: Iterable[list[str]], data: Dataset, monitor: Monitor) -> None:
    """Name the copies whose labels differ: one of them is misfiled, or the image has several labels."""
    labels = dict(zip(data.ids, data.labels, strict=True))
    groups = ({labels[name]: name for name in group if name in labels} for group in copies)
    if conflicts := [" = ".join(group.values()) for group in groups if len(group) > 1]:
        monitor.warn(f"some images are copies with different labels: {listed(conflicts, 3)}")


def _alike(names: list[str], items: dict[str, Any], trait: Callable[[Any], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        item = items[name]
        source, inner = (item.source, item.group) if isinstance(item, DescriptorFile) else (item, None)
        with suppress(OSError, ItemError):  # an unreadable item is reported when its turn comes
            # An HDF5 file holds many sets, so it is not read for each: they count as one only by name.
            groups[trait(source) if inner is None else (Path(str(source)).resolve(), inner)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _size(source: Any) -> int:
    return source.size if isinstance(source, Member) else Path(str(source)).stat().st_size


def _middle(source: Any) -> int:
    with open_source(source) as file:
        file.seek(_size(source) // 2)
        return hash(file.read(_GLANCE))


def _digest(source: Any) -> bytes:
    with open_source(source) as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
