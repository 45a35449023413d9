"""Time probes one after another, with one lasting process for each contender's name."""

import math
import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.case import CORES, OURS, Contender, Job
from benchmarks.references import relative_error
from benchmarks.sweep.corpus import Corpus
from benchmarks.sweep.probe import Probe
from benchmarks.worker import ContenderError, Worker

TURN_SECONDS = 0.1
TURNS = 2  # the quicker counts
LONG_SECONDS = 1  # a peer's call that takes longer has one turn; gpuenc's first may compile


@dataclass(frozen=True)
class Timing:
    """Seconds for a call, or for a step of fitting.

    Attributes:
        seconds: by contender; one that gave no result has its reason instead.
        difference: the least relative L2 distance from a peer's result, where they compare.
    """

    name: str
    seconds: dict[str, float | str]
    difference: float | None

    @property
    def best_peer(self) -> str | None:
        peers = {name: took for name, took in self.seconds.items() if isinstance(took, float)}
        return min((name for name in peers if name != OURS), key=peers.__getitem__, default=None)


def measure(probes: Iterable[Probe], corpus: Corpus) -> Iterator[Timing]:
    workers: dict[str, Worker] = {}
    input_file = corpus.source.folder / "probe.pickle"
    with ExitStack() as stack:
        for probe in probes:
            with input_file.open("wb") as file:
                pickle.dump(probe.prepare(corpus), file, protocol=5)
            seconds: dict[str, float | str] = {}
            samples = {}
            for name, contender in probe.contenders.items():
                if name not in workers or workers[name].process.poll() is not None:
                    workers[name] = Worker()
                    stack.callback(workers[name].close)
                time.sleep(TURN_SECONDS)  # the last contender's threads are still spinning
                patience = math.inf if name == OURS else LONG_SECONDS
                try:
                    samples[name], seconds[name] = _turns(
                        workers[name], contender, input_file, corpus, patience
                    )
                except ContenderError as error:
                    seconds[name] = str(error)
            ours = samples.pop(OURS, None)
            others = [sample for sample in samples.values() if sample is not None and ours is not None]
            yield Timing(probe.name, seconds, min((relative_error(ours, x) for x in others), default=None))


def _turns(
    worker: Worker, contender: Contender, input_file: Path, corpus: Corpus, patience: float
) -> tuple[Any, float]:
    worker.ask("warm", partial(_by_call, contender), input_file, corpus.source.device, True)
    sample, times = worker.answer(), []
    while len(times) < TURNS and sum(times) < patience:
        worker.ask("time", TURN_SECONDS)
        times.append(worker.answer())
    worker.ask("release")
    worker.answer()
    return sample, min(times)


def _by_call(contender: Contender, data: Any, device: str) -> Job:
    """Give back the cores that an earlier contender gave up, and count calls in place of sets."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(CORES)
    job = contender(data, device)
    return job if hasattr(data, "steps") else Job(job.run, job.sample, lambda _: 1)
