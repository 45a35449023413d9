import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuenc as ge
from gpuenc.rows import Rows
from tests.fixtures.rows import LazyRows, mapped, stream_everything

CPU = torch.device("cpu")


@given(
    count=st.integers(0, 40),
    block_values=st.integers(1, 60),
    dtype=st.sampled_from(["u1", "i8", "f2", "f4", "f8", ">f4", ">f8"]),
    source=st.sampled_from([LazyRows, np.asarray, np.asfortranarray]),
)
def test_every_way_of_reading_gives_the_rows(count, block_values, dtype, source):
    rng = np.random.default_rng(count)
    array = rng.uniform(0, 255, (count, 3)).astype(dtype)
    expected = array.astype(np.float64 if dtype.endswith("f8") else np.float32)
    some = rng.integers(count, size=9) if count else np.arange(0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        stream_everything(monkeypatch, block_values)
        rows = Rows(source(array), CPU)
        for place, block in rows.blocks():
            np.testing.assert_array_equal(block.numpy(), expected[place], strict=True)
        np.testing.assert_array_equal(rows.whole().numpy(), expected, strict=True)
        np.testing.assert_array_equal(rows.changed(torch.neg).kept().whole(), -expected)
        np.testing.assert_array_equal(rows.apply(lambda x: x[:, 1]), expected[:, 1])
        np.testing.assert_array_equal(rows.take(some), expected[some])


def test_rows_in_memory_are_not_copied(rng):
    x = rng.normal(size=(50, 4)).astype(np.float32)
    [(_, block)] = Rows(x, CPU).kept().blocks()
    assert block.data_ptr() == x.ctypes.data


def test_a_view_of_a_memory_map_counts_as_being_on_disk(tmp_path, monkeypatch):
    stream_everything(monkeypatch, 40)
    assert not Rows(np.asarray(mapped(np.ones((50, 4), np.uint8), tmp_path))[5:], CPU).kept().held


def test_small_lazy_rows_are_read_once(rng):
    lazy = LazyRows(rng.normal(size=(200, 3)))
    ge.GaussianMixture(3, random_state=0).fit(lazy)
    assert lazy.passes == 1


def test_the_next_block_is_read_while_the_caller_has_the_last(monkeypatch):
    stream_everything(monkeypatch, 10)
    second_was_read = threading.Event()

    class Watched(LazyRows):
        def __getitem__(self, index):
            if index.start == 10:
                second_was_read.set()
            return super().__getitem__(index)

    lazy = Watched(np.ones((1000, 1)))
    blocks = Rows(lazy, CPU).blocks()
    next(blocks)
    assert second_was_read.wait(60)
    blocks.close()
    assert len(lazy.reads) <= 3


def test_gradients_pass_through_blocks(rng, monkeypatch):
    x = torch.tensor(rng.normal(size=(4, 50)), requires_grad=True)
    pca = ge.PCA(2, device="cpu").fit(x.T)
    [expected] = torch.autograd.grad(pca.transform(x.T.contiguous()).square().sum(), x)
    stream_everything(monkeypatch, 40)
    torch.testing.assert_close(torch.autograd.grad(pca.transform(x.T).square().sum(), x)[0], expected)


@pytest.mark.parametrize("kind", [ge.PCA, ge.KMeans, ge.GaussianMixture, ge.LinearSVC, ge.KernelSVC])
def test_a_bad_row_is_named_by_its_place_in_the_whole(kind, rng, device, monkeypatch):
    stream_everything(monkeypatch, 100)
    x, y = rng.random((300, 5)).astype(np.float16), np.arange(300) % 2
    model = kind(device=device).fit(x, y)
    x[[217, 290], 3] = np.nan
    with pytest.raises(ValueError, match="row 217 holds NaN"):
        (model.transform if kind is ge.PCA else model.predict)(LazyRows(x))
    with pytest.raises(ValueError, match="row 217 holds NaN"):
        model.fit(LazyRows(x), y)


UNDER_A_LIMIT = """
import re, resource, sys
import numpy as np, torch
import gpuenc as ge, gpuenc.rows

def work(x):
    tall, wide = x.reshape(-1, 256), x.reshape(-1, 2048)
    ge.PCA(2, device="cpu").fit(tall[:, :64]).transform(tall[:, :64])
    ge.GaussianMixture(2, max_iter=1, tol=0, random_state=0, device="cpu").fit(tall).predict(tall)
    ge.LinearSVC(C=1e-5, max_iter=1, device="cpu").fit(wide, np.arange(len(wide)) % 2).predict(wide)

torch.set_num_threads(1)
gpuenc.rows.BLOCK_VALUES, gpuenc.rows.MAX_LOAD = 2**17, 0
x = np.load(sys.argv[1], mmap_mode="r")
work(x[: len(x) // 16])  # loads the libraries, and starts their threads
used = int(re.findall(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + x.nbytes, used + x.nbytes))
work(x)
try:
    x.astype(np.float32)
except MemoryError:
    print("the limit holds")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits anonymous memory alone")
def test_fitting_takes_less_memory_than_the_file_has_bytes(rng, tmp_path):
    x = rng.integers(2, size=(20_480, 2048), dtype=np.uint8)
    x.reshape(-1, 256)[::2] += 2
    command = [sys.executable, "-c", UNDER_A_LIMIT, mapped(x, tmp_path).filename]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    (tmp_path / "rows.npy").unlink()
    assert result.stdout == "the limit holds\n", result.stderr
