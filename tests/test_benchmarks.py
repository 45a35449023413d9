import json
import os
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import references, report, timing
from benchmarks.__main__ import CASES, main
from benchmarks.case import OURS, Case, Job
from benchmarks.source import Load, Source

SMALL = Load(
    images=2,
    sets=2,
    paths=3,
    files=4,
    training_images=2,
    rows=3000,
    pca=8,
    components=4,
    clusters=8,
    em_steps=2,
    lloyd_steps=2,
)


def logging_contender(name, seconds, log, device):
    def run():
        with log.open("a") as file:
            file.write(f"{name} {os.getpid()} {os.environ.get('OPENBLAS_CORETYPE')}\n")
        print("chatter that must not reach the replies")
        return seconds

    # In its own process the clock ticks once a reading, so the count alone sets the time.
    time.perf_counter = iter(range(10**6)).__next__
    return Job(run, lambda: np.array([3.0, 4 + seconds]), lambda seconds: 1 / seconds)


def absent_contender(data, device):
    import a_library_that_nobody_has  # noqa: F401


def raising_contender(data, device):
    return Job(lambda: 1 / 0)


def dying_contender(data, device):
    calls = iter(range(10))
    return Job(lambda: [0] if next(calls) < 1 else os._exit(7))


def misshapen_contender(data, device):
    return Job(lambda: [0], lambda: np.zeros(3))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """No component collapses onto the zero rows: what the peers' float32 makes of one depends on the BLAS."""
    source = Source(None, tmp_path_factory.mktemp("source"), "cpu", SMALL)
    source.rows = source.rows[source.rows.any(axis=1)]
    variances = source.encoder.encoder_.mixture_.covariances_
    variances.clip(min=variances.mean() / 10, out=variances)
    return source


def test_contenders_take_turns_and_fail_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "CPU_TURN_SECONDS", 0)
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    contenders = {
        OURS: partial(logging_contender, "ours", 0.25),
        "absent": absent_contender,
        "raising": raising_contender,
        "dying": dying_contender,
        "misshapen": misshapen_contender,
        "peer": partial(logging_contender, "peer", 1.0),
    }
    log = tmp_path / "log"
    case = Case("toy", "step", "a toy.", lambda _: (log, np.array([3.0, 4.0])), contenders, {})
    results = timing.measure([case], Source(None, tmp_path, "cpu", SMALL), rounds=3, together=True)

    ours, absent, raising, dying, misshapen, peer = results
    assert (ours.seconds, ours.ratio, ours.spread, ours.error) == ([0.25] * 3, 1, 0, 0.05)
    assert (peer.median, peer.ratio, peer.error) == (1, 4, 0.2)
    assert absent.status == "not installed (a_library_that_nobody_has)"
    assert (raising.status, dying.status) == ("failed: ZeroDivisionError", "failed: exit status 7")
    assert misshapen.status.startswith("failed: the result has shape (3,)")

    names, processes, handicaps = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert names[2:] == ("ours", "peer") * 3
    assert len(set(processes) - {str(os.getpid())}) == 2
    assert set(handicaps) == {"None"}

    lines = report.markdown(results, [case], "On a toy.").splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:8]]
    assert cells[1][:3] == ["toy", "absent", absent.status]
    assert cells[5][:6] == ["toy", "peer", "1,000 ms", "1.00 steps/s", "0%", "4.00×"]


def contenders_to_rehearse():
    """All but torch.compile, which wraps a contender that is here, and flash-kmeans, which needs a GPU."""
    for case in CASES.values():
        for name, contender in case.cpu.items():
            yield pytest.param(case, name, contender, id=f"{case.name}-{name}")
        if "torch" in case.cuda:
            yield pytest.param(case, "torch", case.cuda["torch"], id=f"{case.name}-torch as on a GPU")


@pytest.fixture
def threads_restored():
    import torch
    from threadpoolctl import threadpool_limits

    count = torch.get_num_threads()
    with threadpool_limits():
        yield
    torch.set_num_threads(count)


@pytest.mark.usefixtures("threads_restored")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("case", "name", "contender"), list(contenders_to_rehearse()))
def test_every_contender_does_the_references_work(case, name, contender, source, request):
    if "VLFeat" in name:
        request.getfixturevalue("vlfeat")
    for peer, module in {"faiss": "faiss", "scikit-image": "skimage", "SPAMS": "spams"}.items():
        if peer in name:
            pytest.importorskip(module)
    data, reference = case.prepare(source)
    job = contender(data, "cpu")
    if job.sample:
        limit = 1e-3 if name == OURS else 0.02
        assert references.relative_error(np.asarray(job.sample()), reference) < limit
    if not case.once:  # a command's sample has already run it
        assert 2 <= job.count(job.run()) <= 3


def test_the_command_prints_and_writes_one_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "CPU_TURN_SECONDS", 0)
    monkeypatch.setitem(CASES, "sift", replace(CASES["sift"], cpu={OURS: CASES["sift"].cpu[OURS]}))
    page, gpu_part = tmp_path / "speed.md", "<!-- benchmarks:gpu -->\nkept\n<!-- /benchmarks:gpu -->\n"
    page.write_text(f"# Speed\n<!-- benchmarks:cpu -->\nstale\n<!-- /benchmarks:cpu -->\n{gpu_part}")
    outputs = ["--json", str(tmp_path / "speed.json"), "--write", str(page)]

    assert main(["sift", "--device", "cpu", "--rounds", "2", *outputs], SMALL) == 0

    table = capsys.readouterr().out
    assert "`python -m benchmarks sift --device cpu --rounds 2`" in table
    expected = f"# Speed\n<!-- benchmarks:cpu -->\n\n{table}\n<!-- /benchmarks:cpu -->\n{gpu_part}"
    assert page.read_text("utf-8") == expected
    (result,) = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert (result["contender"], result["status"], len(result["seconds"])) == (OURS, "ok", 2)
    assert result["error"] < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sfit"], "no case 'sfit'"),
        (["--device", "tpu"], "device must be"),
        (["--data", "missing"], "missing"),
        (["--write", "page.md"], "needs the marker"),
        (["--json", "missing/speed.json"], "cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text("no markers")
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
    assert (tmp_path / "page.md").read_text() == "no markers"


@pytest.mark.parametrize("root", [False, True])
def test_vlfeat_vlad_is_the_sum_of_residuals(root, vlfeat):
    x = np.random.default_rng(0).normal(size=(50, 6))
    centers = x[:3] + 0.1
    nearest = np.linalg.norm(x[:, None] - centers, axis=2).argmin(axis=1)
    blocks = np.stack([(x[nearest == k] - center).sum(axis=0) for k, center in enumerate(centers)])
    blocks = np.sign(blocks) * np.sqrt(np.abs(blocks)) if root else blocks
    expected = blocks / np.linalg.norm(blocks, axis=1, keepdims=True) / np.sqrt(3)
    np.testing.assert_allclose(vlfeat.vlad(x, centers, root=root), expected.ravel(), atol=1e-12)
