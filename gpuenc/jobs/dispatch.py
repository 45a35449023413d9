"""Handing shards to workers until all are done, and giving again what a lost worker had."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import chain
from typing import NamedTuple

from gpuenc.io.datasets import Dataset
from gpuenc.jobs.cluster import Starter, Worker, WorkerLostError
from gpuenc.jobs.monitor import Monitor
from gpuenc.jobs.shards import Job, Progress, Report, Stretch

MAX_STRETCH = 2**15  # items; enough that the pause between two stretches is lost in them
MAX_LOSSES = 3  # more at one place is no accident
PAUSE_SECONDS = 0.2


class _Task(NamedTuple):
    slot: int
    numbers: list[int]


class Dispatcher:
    def __init__(self, job: Job, data: Dataset, starters: Sequence[Starter], monitor: Monitor) -> None:
        self._job, self._data, self._starters, self._monitor = job, data, starters, monitor
        self._manifest = job.folder.manifest
        self._waiting: deque[int] = deque()
        self._workers: dict[int, Worker] = {}
        self._running: dict[Future[Report], _Task] = {}
        self._losses: Counter[str] = Counter()
        self._done = 0

    def run(self, numbers: Sequence[int], progress: Progress) -> None:
        """Return when each of these shards is finished, whether by these workers or by another command."""
        self._waiting.extend(numbers)
        idle: list[int] = []
        try:
            for slot in range(min(len(self._starters), len(numbers))):
                self._start(slot)
            while self._done < len(numbers):
                for future in wait(self._running, 5 * PAUSE_SECONDS, FIRST_COMPLETED).done:
                    idle += self._receive(future)
                self._show(len(numbers), progress)
                while idle and self._waiting:
                    self._give(idle.pop(), len(numbers), progress)
        finally:
            for worker in self._workers.values():
                worker.stop()

    def _start(self, slot: int) -> None:
        """A worker gets shards once it has loaded the model, so none wait for one that never starts."""
        worker = self._workers[slot] = self._starters[slot]()
        self._running[worker.submit(self._job, self._stretch([]), lambda *_: None)] = _Task(slot, [])

    def _give(self, slot: int, total: int, progress: Progress) -> None:
        """Stretches shrink towards the end, so that workers, and copies of the command, end together."""
        share = math.ceil(len(self._waiting) / (2 * len(self._workers)))
        count = max(1, min(share, MAX_STRETCH // self._manifest.shard_size))
        numbers = sorted(self._waiting.popleft() for _ in range(count))

        def within(done: int, items: int) -> None:
            progress(int(1000 * (self._done + count * done / items)), 1000 * total)

        future = self._workers[slot].submit(self._job, self._stretch(numbers), within)
        self._running[future] = _Task(slot, numbers)

    def _stretch(self, numbers: list[int]) -> Stretch:
        return Stretch(numbers, self._data.take(chain.from_iterable(map(self._manifest.places, numbers))))

    def _receive(self, future: Future[Report]) -> list[int]:
        """Take in an answer, and return the slot that it frees, if any."""
        slot, numbers = self._running.pop(future)
        try:
            report = self._workers[slot].result(future)
        except WorkerLostError as error:
            self._replace(slot, numbers, error)
            return []
        del self._losses[_starting(slot)]
        for item, reason in report.skipped.items():
            self._monitor.skip(item, reason)
        for warning in report.warnings:
            self._monitor.warn(warning)
        self._done += len(numbers) - len(report.busy)
        self._waiting.extend(report.busy)
        if report.busy:
            self._monitor.warn(f"another process is writing to {self._job.folder.path}; sharing the work")
            time.sleep(PAUSE_SECONDS)
        return [slot]

    def _replace(self, slot: int, numbers: list[int], error: WorkerLostError) -> None:
        place = _starting(slot)
        if numbers:
            first = next((number for number in numbers if not self._job.folder.has(number)), numbers[0])
            item = self._data.ids[self._manifest.places(first).start]
            place = f"encoding shard {first}, which starts at {item}"
        self._losses[place] += 1
        if self._losses[place] > MAX_LOSSES:
            raise ValueError(f"{self._losses[place]} workers were lost while {place}: {error}") from error
        self._monitor.warn(f"a worker was lost while {place}; starting another")
        self._workers[slot].stop()
        self._waiting.extendleft(reversed(numbers))
        self._start(slot)

    def _show(self, total: int, progress: Progress) -> None:
        """Other processes do not report within a stretch, but their shards appear."""
        given = (number for task in self._running.values() for number in task.numbers)
        progress(1000 * (self._done + sum(map(self._job.folder.has, given))), 1000 * total)


def _starting(slot: int) -> str:
    return f"starting worker {slot}"
