"""This process's place among those that `torchrun` or `srun` started."""

import os
from typing import NamedTuple


class Rank(NamedTuple):
    number: int = 0
    ranks: int = 1
    local: int = 0

    def share(self, shards: int) -> range:
        """Neighbouring shards, so that an archive is read by few ranks."""
        return range(shards * self.number // self.ranks, shards * (self.number + 1) // self.ranks)


def current_rank() -> Rank:
    """Only what the launchers alone set counts: RANK may be left over from anything.

    A batch script is one process, though it has SLURM_PROCID and SLURM_NTASKS, and so is a command typed
    into the terminal of `srun --pty`. torchrun comes first, because srun may have started it.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _from_variables("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if "SLURM_STEP_NUM_TASKS" in os.environ and not os.isatty(0):
        return _from_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return Rank()


def _from_variables(number: str, ranks: str, local: str) -> Rank:
    values = os.environ.get(number, ""), os.environ.get(ranks, ""), os.environ.get(local, "0")
    if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
        raise ValueError(f"the variables {number}, {ranks} and {local} do not give a rank: {values}")
    return Rank(*map(int, values))
