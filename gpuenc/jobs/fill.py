"""Filling a folder of shards: what is left to do, who does it, and how it ended."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuenc.io.datasets import Dataset
from gpuenc.io.shard_folder import SKIPPED, ShardFolder
from gpuenc.io.text import counted
from gpuenc.jobs.cluster import starters
from gpuenc.jobs.dispatch import Dispatcher
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.ranks import Rank
from gpuenc.jobs.resume import lacking, settled_shards
from gpuenc.jobs.shards import Job


class _Contents(NamedTuple):
    rows: int
    width: int
    skipped: dict[int, dict[str, str]]


def fill(job: Job, data: Dataset, rank: Rank, device: str, ray_address: str | None, monitor: Monitor) -> str:
    """Do this rank's share, which for a lone command is everything, and say where the folder stands."""
    folder, shards = job.folder, job.folder.manifest.shards

    def work_on(numbers: Sequence[int], title: str) -> None:
        if numbers:
            with starters(device, ray_address, rank) as available, monitor.stage(title) as progress:
                Dispatcher(job, data, available, monitor).run(numbers, progress)

    share, settled = rank.share(shards), settled_shards(folder, data, monitor)
    todo = [number for number in share if number not in settled]
    folder.remove_stale_drafts(share)
    try:
        work_on(todo, f"Encoding {len(todo):,} of {counted(shards, 'shard')}")
    finally:
        folder.remove_stale_drafts(share)

    if len(finished := folder.finished()) < shards:
        if rank.ranks == 1:
            raise ValueError(
                f"shards were removed from {folder.path} during the run: {folder.missing(finished)}"
            )
        # torchrun ends all ranks when one fails, so skipped items are left to the status of the last.
        monitor.skipped.clear()
        return (
            f"Rank {rank.number} of {rank.ranks} has done its share. {folder.path} is not finished yet: "
            f"{folder.missing(finished)}, which are other ranks'"
        )
    contents = _contents(folder, data)
    # For the same reason, this rank must not report other ranks' items before they have been tried again.
    if others := [number for number in contents.skipped if number not in share]:
        work_on(others, "Trying the skipped items again")
        contents = _contents(folder, data)
    return _conclude(folder, contents, monitor)


def _contents(folder: ShardFolder, data: Dataset) -> _Contents:
    rows, width, skipped = 0, 0, {}
    for number in range(folder.manifest.shards):
        shard = folder.shard(number)
        rows, width = rows + shard.matrix.shape[0], max(width, shard.matrix.shape[1])
        if shard.skipped:
            part = data.take(folder.manifest.places(number))
            if items := part.take(lacking(shard, part)).ids:
                skipped[number] = {item: shard.skipped[item] for item in items}
    return _Contents(rows, width, skipped)


def _conclude(folder: ShardFolder, contents: _Contents, monitor: Monitor) -> str:
    # A shard keeps the reason of the first try, and this run's may be another.
    reasons = {
        item: monitor.skipped.get(item, reason)
        for skipped in contents.skipped.values()
        for item, reason in skipped.items()
    }
    monitor.skipped = reasons
    folder.list_skipped(reasons)
    if not contents.rows:
        raise ValueError("none of the items could be read")
    listed = f"; the skipped items are in {SKIPPED}" if reasons else ""
    return (
        f"{folder.path} is finished: {counted(contents.rows, 'vector')} of {contents.width:,} values "
        f"in {counted(folder.manifest.shards, 'shard')}{listed}"
    )
