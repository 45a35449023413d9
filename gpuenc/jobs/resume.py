"""Checking that a folder's shards come from this very model and data, before any is added to them."""

from heapq import merge
from operator import itemgetter
from pathlib import Path

from gpuenc.io.datasets import Dataset
from gpuenc.io.items import Unreadable
from gpuenc.io.manifest import Manifest, file_fingerprint, ids_fingerprint
from gpuenc.io.shard import Shard
from gpuenc.io.shard_folder import ShardFolder, existing_manifest
from gpuenc.io.stamps import changed
from gpuenc.io.text import counted, listed
from gpuenc.jobs.monitor import Monitor

# Keeps the place of an item that was skipped and has since left the data, so that no other changes its shard.
_DELETED = Unreadable("", "it has been deleted")


def open_folder(
    path: Path, model: Path, data: Dataset, shard_size: int, dtype: str, reading: dict[str, str]
) -> tuple[ShardFolder, Dataset]:
    """The output folder, which is new or was begun by the same command, and the data as it numbers them."""
    fingerprints = file_fingerprint(model), ids_fingerprint(data.ids)
    manifest = Manifest(*fingerprints, len(data), shard_size, dtype, reading)
    if (old := existing_manifest(path)) and old != manifest:
        folder = ShardFolder(path, old)
        if (reason := _other_settings(old, manifest)) is None:
            whole = _with_deleted(folder, data)
            if ids_fingerprint(whole.ids) == old.ids:
                return folder, whole
            counts = f"{old.items:,} items before, {len(data):,} now"
            reason = f"the data has changed ({counts}): {_first_change(folder, whole)}"
        raise ValueError(f"cannot resume {path}: {reason}; give a new folder to start afresh")
    path.mkdir(parents=True, exist_ok=True)
    return ShardFolder(path, manifest), data


def lacking(shard: Shard, part: Dataset) -> list[int]:
    """The places in `part`, which is all that the shard covers, of the items that still need a vector."""
    skipped = (place for place, item in enumerate(part.ids) if item in shard.skipped)
    return [place for place in skipped if part.items[place] != _DELETED]


def settled_shards(folder: ShardFolder, data: Dataset, monitor: Monitor) -> set[int]:
    """The finished shards that need nothing more, provided that no item has changed since it was encoded."""
    settled: set[int] = set()
    stale: dict[str, list[str]] = {}
    if not (finished := folder.finished()):
        return settled
    with monitor.stage(f"Checking {counted(len(finished), 'finished shard')}") as progress:
        for count, number in enumerate(finished):
            shard, part = folder.shard(number), data.take(folder.manifest.places(number))
            encoded = part.take(shard.places(part.ids))
            if places := changed(encoded.items, shard.facts["source"]):
                stale[shard.matrix.path.name] = encoded.take(places).ids
            elif not lacking(shard, part) and shard.read_ids() is not None:
                settled.add(number)
            progress(count + 1, len(finished))
    if stale:
        raise ValueError(
            f"cannot resume {folder.path}: the data has changed: these items were rewritten or removed after "
            f"they were encoded: {listed([item for items in stale.values() for item in items])}; "
            f"restore them, or delete {listed(list(stale))} to have them encoded again"
        )
    return settled


def _other_settings(old: Manifest, new: Manifest) -> str | None:
    if old.model != new.model:
        return "it was begun with another model"
    if old.dtype != new.dtype:
        return f"it was begun with --dtype {old.dtype}, not {new.dtype}"
    if old.shard_size != new.shard_size:
        return f"it was begun with --shard-size {old.shard_size}, not {new.shard_size}"
    if old.reading != new.reading:
        given = " ".join(f"--{name} {value}" for name, value in old.reading.items())
        return f"it was begun with {given or 'no --' + ' or --'.join(new.reading)}"
    return None


def _with_deleted(folder: ShardFolder, data: Dataset) -> Dataset:
    """Put back the skipped items that are gone. The manifest's fingerprint tells if the places are right."""
    gone = {item for number in folder.finished() for item in folder.shard(number).skipped}
    gone.difference_update(data.ids)
    whole = Dataset([], [], [])
    present, absent = zip(data.ids, data.items, strict=True), ((item, _DELETED) for item in sorted(gone))
    for name, item in merge(present, absent, key=itemgetter(0)):
        whole.ids.append(name)
        whole.items.append(item)
        whole.labels.append("")
    return whole


def _first_change(folder: ShardFolder, data: Dataset) -> str:
    """The manifest holds only a fingerprint, so an item can be named only where its shard is finished."""
    present = set(data.ids)
    for number in folder.finished():
        shard, places = folder.shard(number), folder.manifest.places(number)
        before, now = {*(shard.read_ids() or ()), *shard.skipped}, data.ids[places.start : places.stop]
        if removed := before - present:
            return f"{min(removed)} was removed"
        if len(before) < len(places) or (number and not folder.has(number - 1)):
            break  # what was in a gap is unknown, and a change there shifts all that follows
        if added := [item for item in now if item not in before]:
            return f"{added[0]} was added, or has moved"
    return "items were added, removed or renamed"
