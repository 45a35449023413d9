"""What the sweep is made of: one call on one input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.case import Contender, Job
from benchmarks.sweep.corpus import Corpus


@dataclass(frozen=True)
class Probe:
    """One row of the sweep.

    Attributes:
        contenders: gpuenc first, and then its peers.
        tenth: the name of the probe with a tenth of this input, where the work is linear.
    """

    name: str
    prepare: Callable[[Corpus], Any]
    contenders: Mapping[str, Contender]
    tenth: str | None = None


def one_call(run: Callable[[], Any]) -> Job:
    return Job(run, count=lambda _: 1)
