import errno
import fcntl
import json
import os
import shutil
import sys
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from gpuenc.cli import main
from gpuenc.io.atomic import Draft
from gpuenc.io.datasets import read_dataset
from gpuenc.jobs import cluster, shards
from gpuenc.jobs.cluster import WorkerLostError, ray_needs
from gpuenc.jobs.ranks import Rank, current_rank
from tests.fixtures.commands import MODEL
from tests.fixtures.descriptors import write_sets, write_tar
from tests.fixtures.pictures import stripes, write_classes

OUT = Path("out")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_classes(Path("photos"))


@pytest.fixture
def encode(capsys):
    def run(*options, model=MODEL, data="photos", out=OUT, size=4):
        sizing = ["--shard-size", size] if size else []
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in ("encode", model, data, "-o", out, *sizing, *options)])
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The ids that each call of the encoder is given."""
    calls, original = [], shards.encode_batches

    def spy(model, data, monitor):
        calls.append(data.ids)
        return original(model, data, monitor)

    monkeypatch.setattr(shards, "encode_batches", spy)
    return calls


def snapshot():
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in OUT.iterdir()}


def assert_right(*lacking, atol=1e-5):
    ids, rows = ge.read_vectors(OUT)
    assert ids == [item for item in read_dataset("photos").ids if item not in lacking]
    assert_allclose(rows[:], ge.load(MODEL)[0].transform([f"photos/{item}" for item in ids]), atol=atol)


def as_rank(monkeypatch, number, ranks):
    variables = {"SLURM_STEP_NUM_TASKS": ranks, "SLURM_PROCID": number, "SLURM_LOCALID": number}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "isatty", lambda _: False)


@pytest.mark.parametrize("size", [1, 5, 18, None])
@pytest.mark.parametrize("budget", [1, 2**19, 2**25])
def test_the_vectors_do_not_depend_on_the_shard_or_batch_size(encode, monkeypatch, size, budget, device):
    monkeypatch.setattr("gpuenc.pipeline.batch_budget", lambda _: budget)
    assert encode("--device", device, size=size)[0] == 0
    assert len(list(OUT.glob("*.npy"))) == -(-18 // (size or 1000))
    assert_right()


def test_shards_are_plain_vector_files(encode):
    encode()
    ids, rows = ge.read_vectors(OUT)
    assert_array_equal(np.concatenate([np.load(path) for path in sorted(OUT.glob("*.npy"))]), rows)
    assert [item for path in sorted(OUT.glob("*.ids.json")) for item in json.loads(path.read_text())] == ids
    assert ge.read_vectors(OUT / "shard-000001.npy")[0] == ids[4:8]


def test_the_model_is_loaded_once_and_a_stream_crosses_borders(encode, encoded, monkeypatch):
    loads, load = [], shards.load
    monkeypatch.setattr(shards, "load", lambda *given, **named: loads.append(1) or load(*given, **named))
    shards._model.cache_clear()
    encode(size=1)
    assert (len(loads), [len(ids) for ids in encoded]) == (1, [9, 5, 2, 1, 1])


def test_a_shard_is_synced_before_it_appears(encode, monkeypatch):
    synced, sync, rename = set(), os.fsync, Path.replace

    def checked_rename(draft, target):
        assert draft.stat().st_ino in synced
        assert target.suffix != ".npy" or target.with_suffix(".ids.json").exists()
        return rename(draft, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or sync(file))
    monkeypatch.setattr(Path, "replace", checked_rename)
    assert encode()[0] == 0
    assert OUT.stat().st_ino in synced


def test_only_the_missing_shards_are_encoded(encode, encoded):
    encode()
    for number in (1, 4):
        (OUT / f"shard-00000{number}.npy").unlink()
    with pytest.raises(ValueError, match=r"2 of 5 shards are missing \(6 of 18 items\)"):
        ge.read_vectors(OUT)
    encoded.clear()
    assert encode()[0] == 0
    assert [len(ids) for ids in encoded] == [4, 2]
    assert_right()
    before = snapshot()
    assert (encode()[0], snapshot(), len(encoded)) == (0, before, 2)


@pytest.mark.parametrize("out", ["out", "v.npy"])
def test_float16_is_the_rounded_float32(encode, out):
    encode(out="exact.npy", size=None)
    assert encode("--dtype", "float16", out=out, size=None)[0] == 0
    assert_array_equal(ge.read_vectors(out)[1][:], np.load("exact.npy").astype(np.float16), strict=True)


@pytest.mark.parametrize("out", ["out", "v.npy"])
def test_float16_overflow_is_an_error(encode, photos, out):
    model = make_pipeline(ge.load(MODEL)[0], ge.PCA(2)).fit(sorted(photos.glob("*/*")))
    model[1].components_ = model[1].components_ * 1e8
    ge.save(model, "huge")
    status, text = encode("--dtype", "float16", model="huge", out=out, size=None)
    assert (status, ".png has a value" in text, "use --dtype float32" in text) == (1, True, True)
    assert not list(Path().rglob("*.npy*"))


def rewrite(path):
    """Other content of the same length."""
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda: ge.save(ge.load(MODEL)[0], "model"), [], "another model"),
        (None, ["--dtype", "float16"], "--dtype float32, not float16"),
        (None, ["--shard-size", "3"], "--shard-size 4, not 3"),
        (lambda: Path("photos/across/2.png").unlink(), [], "17 now): across/2.png was removed"),
        (lambda: Path("photos/slanted/11.png").touch(), [], "19 now): slanted/11.png was added"),
        (lambda: Path("photos/upright/5.png").rename("photos/z.png"), [], "added, removed or renamed"),
        (lambda: rewrite(Path("photos/slanted/0.png")), [], "encoded: slanted/0.png; restore"),
    ],
)
def test_another_job_is_refused_with_the_reason(encode, change, options, reason):
    encode(model=shutil.copy(MODEL, "model"))
    (OUT / "shard-000004.npy").unlink()
    before = snapshot()
    if change:
        change()
    status, text = encode(*options, model="model")
    assert (status, snapshot()) == (1, before)
    assert reason in text


def test_descriptor_files_are_not_read_in_two_ways(encode):
    sets = [np.load(f"sets/{name}") for name in sorted(write_sets(Path("sets")))]
    ge.save(ge.FisherVector(1).fit(sets), "model")
    assert encode(model="model", data="sets")[0] == 0
    assert_allclose(ge.read_vectors(OUT)[1][:], ge.load("model").transform(sets), atol=1e-5)
    assert "begun with no --layout" in encode("--layout", "columns", model="model", data="sets")[1]


def test_tars_resume_from_a_copy_and_are_refused_once_changed(encode, photos):
    members = {path.relative_to(photos).as_posix(): path.read_bytes() for path in sorted(photos.glob("*/*"))}
    write_tar("all.tar", members.items())
    encode(data="all.tar")
    (OUT / "shard-000002.npy").unlink()
    os.utime("all.tar", (1, 1))
    assert encode(data="all.tar")[0] == 0
    assert_right()
    write_tar("all.tar", (members | {"slanted/0.png": members["slanted/0.png"][::-1]}).items())
    assert "rewritten or removed" in encode(data="all.tar")[1]


def test_a_rewritten_item_is_encoded_again_once_its_shard_is_deleted(encode):
    encode()
    Image.fromarray(stripes(20, 1)).save("photos/slanted/0.png")
    assert "delete shard-000001.npy" in encode()[1]
    (OUT / "shard-000001.npy").unlink()
    assert encode()[0] == 0
    assert_right()


def test_a_copy_of_the_data_with_new_times_resumes(encode, encoded):
    encode()
    (OUT / "shard-000004.npy").unlink()
    for path in shutil.copytree("photos", Path("elsewhere")).glob("*/*"):
        os.utime(path, (1, 1))
    encoded.clear()
    assert encode(data="elsewhere", model=shutil.copy(MODEL, "model"))[0] == 0
    assert encoded == [["upright/4.png", "upright/5.png"]]
    assert_right()


@pytest.mark.parametrize("seed", range(4))
def test_skipped_items_are_listed_and_tried_again_until_they_are_repaired(encode, encoded, photos, seed):
    ids, generator = read_dataset(photos).ids, np.random.default_rng(seed)
    broken = list(generator.permutation(sorted({*ids[4 * seed : 4 * seed + 4], *generator.choice(ids, 5)})))
    contents = {item: (photos / item).read_bytes() for item in broken}
    for item in broken:
        (photos / item).write_bytes(b"")
    encode()
    before = snapshot()
    status, text = encode()
    assert (status, snapshot()) == (3, before)
    assert all(f"skipped {item}: the file is empty" in text for item in broken)
    while broken:
        assert json.loads((OUT / "skipped.json").read_text()) == dict.fromkeys(broken, "the file is empty")
        assert_right(*broken)
        tried, broken = broken, broken[3:]
        for item in tried[:3]:
            (photos / item).write_bytes(contents[item])
        encoded.clear()
        assert encode()[0] == (3 if broken else 0)
        assert sorted(item for ids in encoded for item in ids) == sorted(tried)
    assert not (OUT / "skipped.json").exists()
    assert_right()


@pytest.mark.parametrize("broken", [["across/0.png"], ["slanted/2.png", "slanted/3.png", "upright/5.png"]])
def test_skipped_items_may_be_deleted_and_brought_back(encode, encoded, photos, broken):
    contents = {item: (photos / item).read_bytes() for item in broken}
    for item in broken:
        (photos / item).write_bytes(b"")
    encode()
    (OUT / "shard-000001.npy").unlink()
    for count, item in enumerate(broken, 1):
        (photos / item).unlink()
        encoded.clear()
        status, text = encode()
        assert (status, item in text) == (3 if broken[count:] else 0, False)
        assert sum(map(len, encoded)) == len(broken[count:]) + 4 * (count == 1)
        assert_right(*broken)
    assert not (OUT / "skipped.json").exists()
    (photos / broken[0]).write_bytes(contents[broken[0]])
    assert encode()[0] == 0
    assert_right()


def test_deleting_a_skipped_item_hides_no_other_change(encode, photos):
    (photos / "across/1.png").write_bytes(b"")
    encode()
    before = snapshot()
    (photos / "across/1.png").rename(photos / "across/11.png")
    assert "across/11.png was added" in encode()[1]
    (photos / "across/11.png").unlink()
    (photos / "upright/0.png").unlink()
    assert ("upright/0.png was removed" in encode()[1], snapshot()) == (True, before)


def test_a_skipped_item_that_was_deleted_with_its_shard_needs_an_empty_file_once(encode, photos):
    (broken := photos / "across/1.png").write_bytes(b"")
    encode()
    broken.unlink()
    (OUT / "shard-000000.npy").unlink()
    statuses = [encode()[0], broken.touch() or encode()[0], broken.unlink() or encode()[0]]
    assert statuses == [1, 3, 0]
    assert_right()


def test_an_unreadable_tar_may_be_deleted(encode, photos):
    Path("tars").mkdir()
    for name in ("a", "c"):
        write_tar(
            f"tars/{name}.tar", [(f"{n}.png", (photos / f"across/{n}.png").read_bytes()) for n in (1, 0)]
        )
    Path("tars/b.tar").write_text("404")
    assert encode(data="tars")[0] == 3
    Path("tars/b.tar").unlink()
    assert encode(data="tars")[0] == 0
    assert ge.read_vectors(OUT)[0] == ["a.tar/1.png", "a.tar/0.png", "c.tar/1.png", "c.tar/0.png"]


def test_a_lost_id_file_is_restored_without_encoding(encode, encoded):
    encode()
    (OUT / "shard-000002.ids.json").unlink()
    encoded.clear()
    assert (encode()[0], encoded) == (0, [])
    assert_right()


def test_a_folder_where_nothing_could_be_read_is_a_failure(encode):
    Path("bad.jpg").touch()
    assert encode(data="bad.jpg")[0] == 1
    with pytest.raises(ValueError, match="no vectors"):
        ge.read_vectors(OUT)


def test_a_warning_reaches_the_user(encode):
    Image.fromarray(stripes(0, 0, side=8)).save("photos/tiny.png")
    status, text = encode()
    assert (status, "warning: too small" in text, "tiny.png" in text) == (0, True, True)


@pytest.mark.parametrize("name", ["notes.txt", "shard-000000.npy", "manifest.json"])
def test_someone_elses_folder_is_left_alone(encode, name):
    OUT.mkdir()
    (OUT / name).write_text('{"format": 1}')
    before = snapshot()
    status, text = encode()
    assert (status, name in text, snapshot()) == (1, True, before)


def test_files_added_to_the_folder_are_left_alone(encode):
    encode()
    draft = Draft(OUT / "predictions.csv")
    for name in ("notes.txt", "shard-000099.npy", ".DS_Store"):
        (OUT / name).touch()
    before = snapshot()
    assert (encode()[0], snapshot()) == (0, before)
    assert_right()
    draft.discard()


def test_a_wrong_model_does_not_take_the_folder(encode):
    ge.save(ge.PCA(1).fit(np.eye(3)), "pca")
    assert [encode(model=model)[0] for model in ("pca", "photos/across/0.png", MODEL)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("v.npy", [], "need a folder"),
        ("photos/across/", [], "give a new or empty folder"),
        ("file", [], "it is a file"),
        ("out", ["--device", "cpu,tpu"], "device must be"),
        ("out", ["--ray", "auto"], "pip install '.[ray]'"),
    ],
)
def test_a_mistake_is_one_line(encode, monkeypatch, out, options, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    Path("file").touch()
    status, text = encode(*options, out=out)
    assert (status, len(text.splitlines())) == (1, 1)
    assert message in text


def test_without_locks_a_draft_that_another_process_removes_is_written_again(encode, monkeypatch):
    finish, removed = Draft.finish, []

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def finish_and_lose(draft):
        finish(draft)
        if draft.target.name == "shard-000001.npy" and not removed:
            removed.append(draft.path.unlink())

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(Draft, "finish", finish_and_lose)
    assert (encode()[0], len(removed)) == (0, 1)
    assert_right()


def test_an_item_that_kills_every_worker_ends_the_job(encode, monkeypatch):
    class Doomed(cluster._ThisProcess):
        def submit(self, job, stretch, progress):
            if 3 not in stretch.numbers:
                return super().submit(job, stretch, progress)
            future = Future()
            future.set_exception(WorkerLostError("it crashed"))
            return future

    monkeypatch.setattr(cluster, "_ThisProcess", Doomed)
    status, text = encode()
    assert status == 1
    assert "4 workers were lost while encoding shard 3, which starts at upright/0.png: it crashed" in text


def test_only_the_rank_that_finishes_reports_skipped_items(encode, monkeypatch):
    Path("photos/across/0.png").write_bytes(b"")
    endings = []
    for number in (0, 2, 1):
        as_rank(monkeypatch, number, 3)
        status, text = encode()
        endings.append((status, len(list(OUT.glob("*.npy"))), "is not finished" in text, "across/0" in text))
    assert endings == [(0, 1, True, True), (0, 3, True, False), (3, 5, False, True)]
    assert_right("across/0.png")


@pytest.mark.parametrize(
    ("variables", "terminal", "rank"),
    [
        ("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1", False, Rank()),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0", False, Rank()),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0", True, Rank()),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1", False, Rank(3, 4, 1)),
        (
            "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 TORCHELASTIC_RUN_ID=a RANK=5 WORLD_SIZE=8 LOCAL_RANK=1",
            True,
            Rank(5, 8, 1),
        ),
    ],
)
def test_only_a_launcher_makes_a_rank(monkeypatch, variables, terminal, rank):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    assert current_rank() == rank


def test_an_impossible_rank_is_refused(monkeypatch):
    as_rank(monkeypatch, 2, 2)
    with pytest.raises(ValueError, match="SLURM_PROCID"):
        current_rank()


@pytest.mark.parametrize(("count", "ranks"), [(1, 4), (7, 3), (64, 8), (10, 11)])
def test_the_shares_cover_every_shard_once(count, ranks):
    assert [shard for number in range(ranks) for shard in Rank(number, ranks).share(count)] == [*range(count)]


@pytest.mark.parametrize(
    ("device", "rank", "gpus", "expected"),
    [
        ("all", Rank(), 2, ["cuda:0", "cuda:1"]),
        ("all", Rank(), 0, ["cpu"]),
        ("cuda:2, cuda:0", Rank(), 4, ["cuda:2", "cuda:0"]),
        ("auto", Rank(6, 8, 2), 4, ["cuda:2"]),
        ("auto", Rank(6, 8, 2), 1, ["cuda:0"]),
        ("cpu", Rank(6, 8, 2), 4, ["cpu"]),
    ],
)
def test_the_devices_of_a_process(monkeypatch, device, rank, gpus, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert cluster._devices(device, rank) == expected


def test_ray_workers_fit_every_node():
    nodes = [{"CPU": 4.0}, {"CPU": 16.0, "GPU": 2.0}, {"CPU": 6.0, "GPU": 1.0}]
    assert ray_needs(nodes, "auto") == [{"num_gpus": 1, "num_cpus": 6}] * 3
    assert ray_needs(nodes, "cpu") == [{"num_gpus": 0, "num_cpus": 1}] * 26
    with pytest.raises(ValueError, match="no GPU"):
        ray_needs(nodes[:1], "cuda")


def test_shards_inside_the_data_are_not_taken_for_items(encode):
    for _ in range(2):
        status, text = encode(out="photos/vectors/")
        assert (status, "warning" in text) == (0, False)
        assert len(ge.read_vectors("photos/vectors")[0]) == 18
