"""Warm the contenders of a case together, then time them in turns."""

import pickle
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Self

from benchmarks.case import OURS, Case
from benchmarks.references import relative_error
from benchmarks.source import Source
from benchmarks.worker import ContenderError, Worker

# The length of each part of a turn: a pause in which the last contender's threads stop spinning
# (OpenMP's can for 0.2 s), an untimed run-up, and the timed calls. A GPU's contenders leave none spinning.
CPU_TURN_SECONDS, GPU_TURN_SECONDS = 0.25, 0.04


@dataclass
class Result:
    """One row of the table. Times are in seconds for one unit, and `ratio` is the median over gpuenc's."""

    case: str
    unit: str
    contender: str
    status: str = "ok"
    seconds: list[float] = field(default_factory=list)
    median: float | None = None
    spread: float | None = None
    ratio: float | None = None
    peak_bytes: int | None = None
    memory: str | None = None
    error: float | None = None


def measure(cases: Sequence[Case], source: Source, rounds: int, together: bool = False) -> list[Result]:
    """Time the cases. `together` warms them all at once, which saves time and takes more memory."""
    results = []
    for group in [cases] if together else [[case] for case in cases]:
        with ExitStack() as stack:
            contests = [stack.enter_context(_Contest(case, source)) for case in group]
            for contest in contests:  # no timing starts while any worker is still busy
                contest.finish_warming()
            for contest in contests:
                results += contest.run(rounds)
    return results


class _Contest:
    """The workers of one case. One that fails drops out, and the others go on."""

    def __init__(self, case: Case, source: Source) -> None:
        self.case, self.source = case, source
        self.results = {name: Result(case.name, case.unit, name) for name in case.contenders(source.device)}
        self.workers: dict[str, Worker] = {}

    def __enter__(self) -> Self:
        print(f"{self.case.name}: preparing", file=sys.stderr)
        data, self.reference = self.case.prepare(self.source)
        input_file = self.source.folder / f"{self.case.name}.pickle"
        input_file.write_bytes(pickle.dumps(data))
        for name, contender in self.case.contenders(self.source.device).items():
            self.workers[name] = Worker()
            self.workers[name].ask("warm", contender, input_file, self.source.device, self.case.once)
        return self

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(len(self.workers)) as pool:
            pool.map(Worker.close, self.workers.values())

    def finish_warming(self) -> None:
        for worker, result in self._standing():
            with _noting_failure(result):
                if (sample := worker.answer()) is not None:
                    result.error = relative_error(sample, self.reference)

    def run(self, rounds: int) -> list[Result]:
        print(f"{self.case.name}: timing", file=sys.stderr)
        seconds = CPU_TURN_SECONDS if self.source.device == "cpu" else GPU_TURN_SECONDS
        for _ in range(1 if self.case.once else rounds):
            for worker, result in self._standing():
                time.sleep(seconds)
                with _noting_failure(result):
                    worker.ask("time", seconds)
                    result.seconds.append(worker.answer())
        for worker, result in self._standing():
            with _noting_failure(result):
                worker.ask("peak_memory")
                result.peak_bytes, result.memory = worker.answer() or (None, None)
                result.median = statistics.median(result.seconds)
                if len(result.seconds) > 1:
                    result.spread = (max(result.seconds) - min(result.seconds)) / result.median
        ours = self.results[OURS].median
        for result in self.results.values():
            result.ratio = result.median / ours if result.median and ours else None
        return list(self.results.values())

    def _standing(self) -> list[tuple[Worker, Result]]:
        return [
            (self.workers[name], result) for name, result in self.results.items() if result.status == "ok"
        ]


@contextmanager
def _noting_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except ContenderError as error:
        result.status = str(error)
    except ValueError as error:  # its sample cannot be compared
        result.status = f"failed: {error}"
