import threading
from itertools import pairwise

import numpy as np
import pytest
import torch

from gpuenc.chunks import tapered
from gpuenc.kernels.numba_bodies import team
from gpuenc.kernels.numba_bodies.runtime import MAX_IDLE, run, spans


@pytest.fixture(params=["torch's threads", "new threads"], autouse=True)
def _three_threads(request, monkeypatch):
    if request.param == "new threads":
        monkeypatch.setattr(team, "_openmp", lambda: None)
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


def test_all_threads_work_at_once():
    meeting, seen = threading.Barrier(3, timeout=30), set()
    team.on_team(lambda: (meeting.wait(), seen.add(threading.get_ident())))
    assert len(seen) == 3
    assert threading.get_ident() in seen


@pytest.mark.parametrize(("error", "in_caller"), [(MemoryError, False), (KeyboardInterrupt, True)])
def test_an_error_in_any_thread_reaches_the_caller_and_leaves_the_threads_usable(error, in_caller):
    caller = threading.get_ident()

    def work():
        if (threading.get_ident() == caller) == in_caller:
            raise error

    with pytest.raises(error):
        team.on_team(work)
    done = []
    run(done.append, [(task,) for task in range(100)])
    assert sorted(done) == list(range(100))
    assert torch.ones(10**6).sum() == 10**6


@pytest.mark.parametrize("count", [0, 1, 25, 119, 120, 10**7])
def test_spans_cover_every_row_once(count):
    pieces = spans(count, smallest=10)
    assert (pieces[0][0], pieces[-1][1]) == (0, count)
    assert all(earlier[1] == later[0] for earlier, later in pairwise(pieces))
    assert len(pieces) <= 30
    assert min(stop - start for start, stop in pieces) >= min(count, 10)


def test_tapered_groups_keep_their_items_in_order():
    groups = [list(range(start, start + 8)) for start in range(0, 40, 8)]
    parts = list(tapered(groups, 40, workers=2))
    assert [item for part in parts for item in part] == list(range(40))
    assert (parts[0], parts[-1]) == (groups[0], [39])


@pytest.mark.parametrize(("size", "expected"), [(8, [0, 1, 0]), (MAX_IDLE + 1, [0, 0, 0])])
def test_only_a_small_scratch_is_reused_and_only_for_its_purpose(size, expected):
    uses = []

    def count(scratch):
        uses.append(scratch[0][0])
        scratch[0][0] += 1

    for purpose in "aab":
        run(count, [()], scratch=lambda: ((np.zeros(size, np.uint8),),), reuse_for=purpose)
    assert uses == expected
