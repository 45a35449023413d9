"""Real processes, killed and interrupted: the same command must end with the vectors of a calm run."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuenc as ge
from gpuenc.io.manifest import Manifest
from gpuenc.io.shard_folder import ShardFolder
from tests.fixtures.commands import (
    ENVIRONMENT,
    MODEL,
    PATIENCE,
    Server,
    descendants,
    processes,
    wait_until,
)
from tests.fixtures.pictures import write_classes
from tests.fixtures.ray_cluster import OFFLINE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks torch, and reads /proc")

BROKEN, SHARDS, SOME_SKIPPED = "slanted/3.png", 12, 3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("logs"))
    yield server
    server.close()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = write_classes(tmp_path_factory.mktemp("photos"), count=20)
    (root / BROKEN).write_bytes(b"")
    return root


@pytest.fixture(scope="module")
def expected(photos):
    ids = sorted({path.relative_to(photos).as_posix() for path in photos.glob("*/*")} - {BROKEN})
    return ids, ge.load(MODEL, device="cpu")[0].transform([photos / item for item in ids])


@pytest.fixture
def job(server, photos, expected, tmp_path):
    return Job(server, photos, expected, tmp_path / "out")


class Job:
    def __init__(self, server, photos, expected, out):
        self.server, self.expected, self.out, self.seen = server, expected, out, {}
        self.arguments = ["encode", MODEL, photos, "-o", out, "--shard-size", "5"]

    def start(self, *options, **conditions):
        return self.server.start(*self.arguments, *options, **conditions)

    def shards(self):
        """The names of the finished shards, which must be the very files that were seen before."""
        now = {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in self.out.glob("*.npy")}
        assert self.seen.items() <= now.items()
        self.seen = now
        return sorted(now)

    def drafts(self):
        return list(self.out.glob("*.partial"))

    def check(self):
        ids, rows = ge.read_vectors(self.out)
        assert ids == self.expected[0]
        assert_allclose(np.asarray(rows), self.expected[1], atol=1e-5)
        assert (len(self.shards()), self.drafts()) == (SHARDS, [])

    def finish(self):
        self.shards()
        command = self.start()
        assert command.wait() == SOME_SKIPPED, command.output
        assert f"skipped {BROKEN}: the file is empty" in command.output
        self.check()

    @contextmanager
    def held_up(self):
        """Claim the last shard, so that the job cannot end before the block does."""
        self.out.mkdir(exist_ok=True)
        with ShardFolder(self.out, Manifest("", "", 0, 1, "float32", {})).claims() as claim:
            assert claim(SHARDS - 1)
            yield


def test_kill_9_at_twenty_moments(server, photos, expected, tmp_path):
    generator, counts, drafts = np.random.default_rng(0), set(), 0
    for folder in range(5):
        job = Job(server, photos, expected, tmp_path / str(folder))
        for _ in range(4):
            moment = int(generator.integers(15))  # a shard takes five operations, so four runs never finish
            assert job.start(fault="SIGKILL", moment=moment).wait() == -signal.SIGKILL
            counts.add(len(job.shards()))
            drafts += len(job.drafts())
            with pytest.raises(ValueError, match=r"unfinished|no manifest"):
                ge.read_vectors(job.out)
        job.finish()
    assert len(counts) > 1
    assert drafts


@pytest.mark.parametrize(("fault", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_an_interrupt_keeps_the_finished_shards_and_leaves_no_draft(job, fault, status):
    command = job.start(fault=fault, on="shard-000002.npy")
    assert command.wait() == status
    assert "Traceback" not in command.output
    assert len(job.shards()) < SHARDS
    assert not job.drafts()
    job.finish()


@pytest.mark.parametrize("moment", [0, 1, 8, 20])
def test_a_full_disk(job, moment):
    command = job.start(fault="ENOSPC", moment=moment)
    assert command.wait() == 1
    assert "No space left on device" in command.output.splitlines()[-1]
    assert not job.drafts()
    job.finish()


def test_a_write_that_the_system_cuts_short(job):
    assert job.start(largest_file=700).wait() == 1
    assert (job.shards(), job.drafts()) == ([], [])
    job.finish()


def test_a_kill_at_each_step_of_a_repair_loses_no_row(server, expected, tmp_path):
    photos = write_classes(tmp_path / "photos", count=20)
    job, picture = Job(server, photos, expected, tmp_path / "out"), (photos / BROKEN).read_bytes()
    (photos / BROKEN).write_bytes(b"")
    job.finish()
    (photos / BROKEN).write_bytes(picture)
    for moment in range(100):
        if job.start(fault="SIGKILL", moment=moment).wait() == 0:
            break
        assert sum(len(np.load(path)) for path in job.out.glob("*.npy")) >= len(expected[0])
    ids, rows = ge.read_vectors(job.out)
    assert moment > 3
    assert (ids, job.drafts()) == (sorted([*expected[0], BROKEN]), [])
    assert_allclose(rows[np.array(ids) != BROKEN], expected[1], atol=1e-5)


def test_a_second_copy_shares_the_work_and_spares_the_drafts_of_the_first(job):
    first = job.start(fault="SIGSTOP", on="shard-000000.ids.json.partial")
    assert first.wait() == "suspended"
    drafts, second = job.drafts(), job.start()
    wait_until(lambda: len(job.shards()) >= SHARDS // 2)
    assert drafts
    assert set(drafts) <= set(job.drafts())
    assert second.poll() is None
    os.kill(first.pid, signal.SIGCONT)
    assert (first.wait(), second.wait()) == (SOME_SKIPPED, SOME_SKIPPED)
    job.check()


def test_a_second_copy_takes_over_from_one_that_dies(job):
    first = job.start(fault="SIGSTOP", on="shard-000000.ids.json.partial")
    assert first.wait() == "suspended"
    second = job.start()
    wait_until(lambda: "another process is writing" in second.output)
    os.kill(first.pid, signal.SIGKILL)
    assert second.wait() == SOME_SKIPPED
    job.check()


def test_copies_that_start_together_all_end_well(job):
    copies = [job.start() for _ in range(3)]
    wait_until(lambda: job.shards() is not None and all(copy.poll() is not None for copy in copies))
    assert [copy.status for copy in copies] == [SOME_SKIPPED] * 3
    job.check()


def test_processes_for_devices_are_replaced_when_killed_and_end_with_the_command(job):
    def workers():
        return set(descendants(command.pid, "spawn_main"))

    with job.held_up():
        command = job.start("--device", "cpu,cpu")
        wait_until(lambda: len(job.shards()) == SHARDS - 1)
        killed = workers()
        for pid in killed:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: workers() - killed)
        replacements = workers()
        os.kill(command.pid, signal.SIGKILL)
        wait_until(lambda: not replacements & processes().keys())
    assert len(killed) == 2
    assert "a worker was lost" in command.output
    assert job.start("--device", "cpu,cpu").wait() == SOME_SKIPPED
    job.check()


def test_torchrun_ranks_finish_the_folder_between_them(job):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m gpuenc"
    result = subprocess.run(
        [sys.executable, *launch.split(), *job.arguments],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert "Encoding 6 of 12 shards" in result.stderr
    assert "is finished: 59 vectors" in result.stdout
    assert result.returncode != 0  # for the broken picture
    job.check()


@pytest.fixture
def cluster(tmp_path):
    pytest.importorskip("ray")
    variables = OFFLINE | {"HOME": str(tmp_path)}  # Ray keeps a token there
    with subprocess.Popen(
        [sys.executable, "-m", "tests.fixtures.ray_cluster"],
        env=os.environ | ENVIRONMENT | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield process.pid, address, variables


def test_killed_ray_workers_are_replaced(job, cluster):
    pid, address, variables = cluster
    with job.held_up():
        command = job.start("--ray", address, variables=variables)
        wait_until(lambda: job.shards() or command.poll() is not None)
        actors = descendants(pid, "ray::ShardEncoder")
        assert actors, command.output
        for actor in actors:
            os.kill(actor, signal.SIGKILL)
    assert command.wait() == SOME_SKIPPED, command.output
    assert "a worker was lost" in command.output
    assert f"skipped {BROKEN}: the file is empty" in command.output
    job.check()
