import json
from functools import partial

import numpy as np
import pytest

from benchmarks.case import OURS, Job, on_all_cores
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import timing
from benchmarks.sweep.probe import Probe
from tests.test_benchmarks import SMALL, absent_contender


def counting_contender(seconds, scale, device):
    import time

    # In its own process the clock moves by a fixed step at each reading.
    time.perf_counter = iter(np.arange(10**4) * seconds * scale).__next__
    return Job(lambda: None, lambda: np.array([3.0, 4 + seconds]))


def test_the_worst_gap_comes_first_with_its_best_peer(tmp_path, monkeypatch, capsys):
    contenders = {OURS: partial(counting_contender, 2.0), "absent": absent_contender}
    slow, quick = partial(counting_contender, 8.0), partial(counting_contender, 1.0)
    probes = [
        Probe("small", lambda _: 1, {**contenders, "slow": slow}),
        Probe("large", lambda _: 12, {**contenders, "slow": slow, "quick": quick}, "small"),
        Probe("left out", lambda _: 1 / 0, contenders),
    ]
    monkeypatch.setattr(sweep, "PROBES", {probe.name: probe for probe in probes})
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)

    assert sweep.main(["small", "large", "--device", "cpu", "--json", str(tmp_path / "all.json")], SMALL) == 0

    lines = capsys.readouterr().out.splitlines()
    large, small = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:4])
    absent = "absent: not installed (a_library_that_nobody_has)"
    assert large == ["large", "24,000 ms", f"quick; {absent}", "12,000 ms", "0.500×", "2e-01", "12.0×"]
    assert small[:5] == ["small", "2,000 ms", f"slow; {absent}", "8,000 ms", "4.00×"]
    assert json.loads((tmp_path / "all.json").read_text())["results"][0]["seconds"][OURS] == 2


def test_each_growth_refers_to_an_earlier_probe():
    names = list(sweep.PROBES)
    grown = [probe for probe in sweep.PROBES.values() if probe.tenth]
    assert grown
    assert all(names.index(probe.tenth) < names.index(probe.name) for probe in grown)


@pytest.mark.parametrize(("pattern", "message"), [("nothing like it", "no call matches"), ("(", "missing )")])
def test_a_bad_pattern_is_refused(pattern, message, capsys):
    with pytest.raises(SystemExit):
        sweep.main([pattern])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("items", "threads"), [(2, 4), (3, 2), (100, 1)])
def test_a_peer_with_few_items_still_has_the_cores(items, threads, monkeypatch):
    limits = set()
    monkeypatch.setattr("benchmarks.case.CORES", 8)
    monkeypatch.setattr("threadpoolctl.ThreadpoolController.limit", lambda _, **to: limits.add(to["limits"]))
    assert on_all_cores(abs, items)(range(items)) == list(range(items))
    assert limits == {threads}
