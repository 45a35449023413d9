import threading

import pytest
import torch

from gpuenc.kernels.numba_bodies import team
from gpuenc.kernels.numba_bodies.runtime import run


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
