import os
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import cosine_similarity

import gpuenc as ge
from gpuenc.io.vectors import write_vectors
from gpuenc.kernels.torch_bodies import matching
from gpuenc.retrieval import codes, collection, rows


def cosines(queries, vectors):
    return cosine_similarity(queries.astype(np.float64), vectors.astype(np.float64))


def stored(path, vectors):
    write_vectors(path, [([f"{place:03}" for place in range(len(vectors))], vectors)])
    return path


class LazyRows:
    """No more than a folder of shards offers."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.rows_read = array, array.shape, array.dtype, 0

    def __len__(self):
        return len(self._array)

    def __getitem__(self, places):
        self.rows_read += len(block := self._array[places].copy())
        return block


@pytest.mark.parametrize("asked", [5, 30])
@pytest.mark.parametrize(("width", "block", "top"), [(2, 1, 3), (7, 9, 20), (256, 64, 1), (33, 1000, 500)])
def test_exact_search_ranks_by_cosine_for_any_block_size(rng, monkeypatch, width, block, top, asked):
    monkeypatch.setattr(rows, "AMPLE_ROWS", 1)
    for limit in ("BLOCK_VALUES", "CACHED_VALUES"):
        monkeypatch.setattr(rows, limit, block * width)
    monkeypatch.setattr(collection, "QUERY_VALUES", 20_000)
    vectors = rng.normal(size=(100, width)) * rng.lognormal(0, 3, size=(100, 1))
    vectors[5] = 0
    queries = 50 * rng.normal(size=(asked, width))
    ids, scores = ge.open_collection(vectors).search(torch.tensor(queries), top)
    expected = cosines(queries, vectors)
    assert_allclose(scores, -np.sort(-expected)[:, :top], atol=1e-6)
    assert_allclose(scores, np.take_along_axis(expected, np.array(ids), 1), atol=1e-6)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("asked", "top"), [(3, 7), (70, 1), (530, 40)])
def test_any_number_of_threads_keeps_the_earliest_of_equal_matches(rng, threads, asked, top):
    distinct, queries = noise(rng, 90, 300), noise(rng, asked, 300)
    copied = rng.integers(len(distinct), size=6000)
    expected = np.argsort(-cosines(queries, distinct)[:, copied], kind="stable")[:, :top]
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        assert ge.open_collection(distinct[copied]).search(queries, top).ids == expected.tolist()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_cosines_that_round_past_one_tie(rng, backend):
    vector = noise(rng, 1, 64)
    with ge.use_backend(backend):
        ids, scores = ge.open_collection(vector * np.arange(1, 41, dtype="f")[:, None]).search(vector, 40)
    assert scores.max() == 1
    ranked = list(zip(-scores[0], ids[0], strict=True))
    assert ranked == sorted(ranked)


def test_the_torch_body_takes_a_large_block_in_pieces(rng, monkeypatch):
    vectors, queries = np.tile(noise(rng, 500, 8), (4, 1)), noise(rng, 50, 8)
    sizes, keep_top = [], matching._keep_top
    monkeypatch.setattr("gpuenc.chunks.budget", lambda _: 5000)
    monkeypatch.setattr(
        matching, "_keep_top", lambda *given: sizes.append(given[0].numel()) or keep_top(*given)
    )
    with ge.use_backend("torch"):
        ids, _ = ge.open_collection(vectors).search(queries, 6)
    assert ids == np.argsort(-np.tile(cosines(queries, vectors[:500]), 4), kind="stable")[:, :6].tolist()
    assert max(sizes) == 5000


def test_only_the_compressed_search_needs_faiss(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    opened = ge.open_collection(np.eye(3))
    assert opened.search([[0, 2, 1]], 2).ids == [[1, 2]]
    with pytest.raises(ImportError, match="pip install faiss-cpu"):
        opened.compress(tmp_path / "index")


def test_stored_ids_stay_text_and_ties_keep_their_order(tmp_path):
    path = stored(tmp_path / "v.npy", np.array([[0, 0], [1, 0], [-1, 0], [2, 0]], np.float32))
    ids, scores = ge.open_collection(path).search([[3, 0], [0, 0]], top=9)
    assert ids == [["001", "003", "000", "002"], ["000", "001", "002", "003"]]
    assert scores.tolist() == [[1, 1, 0, -1], [0, 0, 0, 0]]


@pytest.mark.parametrize("asked", [1, 9, 13])
@pytest.mark.parametrize(("count", "width"), [(1, 3), (7, 47), (3001, 1003)])
def test_copies_tie_exactly_wherever_they_lie(rng, asked, count, width):
    vectors = np.asfortranarray(np.tile(noise(rng, 1, width), (count, 1)))
    queries = noise(rng, asked, width)
    ids, scores = ge.open_collection(vectors).search(queries, count)
    assert ids == [list(range(count))] * asked
    assert_allclose(scores, cosines(queries, vectors), atol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e30])
def test_each_search_sees_the_matrix_as_it_is_now(rng, bad):
    vectors, query = noise(rng, 999, 40), noise(rng, 1, 40)
    opened, threads = ge.open_collection(vectors), torch.get_num_threads()
    opened.search(query)
    vectors[998] = query
    assert opened.search(query, 1).ids == [[998]]
    vectors[997, 39] = bad
    with pytest.raises(ValueError, match="vector 997 holds NaN, infinity or a huge value"):
        opened.search(query)
    assert torch.get_num_threads() == threads


def test_lazy_half_precision_rows_are_streamed_or_shortlisted(rng, tmp_path, monkeypatch):
    pytest.importorskip("faiss")
    vectors = (100 * rng.normal(size=(20_000, 128))).astype(np.float16)  # their squares overflow float16
    lazy, queries = LazyRows(vectors), vectors[[7, 19_999]]
    monkeypatch.setattr(rows, "read_vectors", lambda _: (range(len(lazy)), lazy))
    for limit in ("BLOCK_VALUES", "CACHED_VALUES"):
        monkeypatch.setattr(rows, limit, 2**15)
    (tmp_path / "shards").mkdir()
    opened = ge.open_collection(tmp_path / "shards")
    ge.open_collection(queries).search(queries)  # loads the compiled code
    tracemalloc.start()
    exact = opened.search(queries, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < vectors.nbytes / 4
    assert lazy.rows_read == len(vectors)
    opened.compress(tmp_path / "index")
    lazy.rows_read = 0
    assert opened.search(queries, 1).ids == exact.ids == [[7], [19_999]]
    assert lazy.rows_read == 2 * 200
    assert (tmp_path / "index").stat().st_size < vectors.nbytes / 5


def noise(rng, count, width):
    return rng.standard_normal((count, width), np.float32)


def histograms(rng, count, width):
    return rng.poisson(30 * rng.lognormal(size=width), (count, width)).astype(np.float32)


def sparse(rng, count, width):
    return noise(rng, count, width) * (rng.random((count, width)) < 0.02)


def topics(rng, count, width):
    """Like Fisher vectors: mostly a picture's own, with a little that others share."""
    return noise(rng, count, width) + 0.1 * noise(rng, count, 16) @ noise(rng, 16, width)


@pytest.mark.parametrize(
    ("draw", "count", "width", "shortlist"),
    [
        (noise, 20_000, 256, None),
        (histograms, 20_000, 201, None),
        (sparse, 5_000, 1024, None),
        (topics, 120, 327_680, 20),
    ],
)
def test_compressed_search_recalls_the_exact_top_ten(rng, tmp_path, draw, count, width, shortlist):
    pytest.importorskip("faiss")
    asked = 40 if width < 2000 else 8
    queries, vectors = np.split(draw(rng, asked + count, width), [asked])
    vectors[::10] = 0
    exact = ge.open_collection(vectors).search(queries)
    found = ge.open_collection(vectors).compress(tmp_path / "index").search(queries, shortlist=shortlist)
    recall = np.mean([np.isin(*pair) for pair in zip(exact.ids, found.ids, strict=True)])
    print(f"recall: {recall:.3f}")
    assert recall >= 0.95
    for query, ids, scores in zip(queries, *found, strict=True):
        assert_allclose(scores, cosines(query[None], vectors[ids])[0], atol=2e-5)


@pytest.mark.parametrize("vectors", [np.ones((1, 1)), np.zeros((300, 4)), np.ones((300, 5))])
def test_a_degenerate_collection_can_be_compressed(tmp_path, vectors):
    pytest.importorskip("faiss")
    found = ge.open_collection(vectors).compress(tmp_path / "index").search(np.ones_like(vectors[:1]), 1)
    assert_allclose(found.scores, vectors[:1, :1], atol=1e-6)


def test_an_index_is_built_once_and_again_when_it_no_longer_fits(rng, tmp_path, monkeypatch):
    pytest.importorskip("faiss")
    builds, build, index = [], codes.Codes._build, tmp_path / "index"
    monkeypatch.setattr(codes.Codes, "_build", lambda *given: builds.append(1) or build(*given))
    vectors, query = noise(rng, 3000, 64), noise(rng, 1, 64)
    path = stored(tmp_path / "v.npy", vectors)

    def best():
        return ge.open_collection(path).compress(index).search(query, 1).ids[0][0]

    assert (best(), len(builds)) == (best(), 1)
    vectors[1] = query  # the same ids and size, and a row that the fingerprint does not read
    later = path.stat().st_mtime + 5
    os.utime(stored(path, vectors), (later, later))
    assert (best(), len(builds)) == ("001", 2)
    whole = index.read_bytes()
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (20, 50, len(whole) - 1)]
    for damaged in (b"", whole[:30], whole[:-1], *flips):
        index.write_bytes(damaged)
        assert best() == "001"
        assert index.read_bytes() == whole


def test_an_index_follows_a_matrix_and_never_replaces_another_file(rng, tmp_path):
    pytest.importorskip("faiss")
    vectors, query = noise(rng, 3000, 64), noise(rng, 1, 64)
    ge.open_collection(vectors).compress(tmp_path / "index")
    vectors[1] = query
    assert ge.open_collection(vectors).compress(tmp_path / "index").search(query, 1).ids == [[1]]
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(ValueError, match="not a gpuenc index"):
        ge.open_collection(vectors).compress(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "precious"


@pytest.mark.parametrize(
    ("vectors", "queries", "options", "message"),
    [
        (np.eye(3), np.eye(4), {}, "queries have 4 values each, but the vectors have 3"),
        (np.eye(3), np.ones(3), {}, r"a row for each query, not shape \(3,\)"),
        (np.eye(3), [[1, 0, 0], [np.inf, 0, 0]], {}, "query 1 holds NaN"),
        (np.diag([1, 1, np.nan]), np.eye(3), {}, "vector 2 holds NaN"),
        (np.ones((0, 3)), np.eye(3), {}, "no vectors"),
        (np.eye(3), np.eye(3), {"top": 0}, "top must be"),
        (np.eye(3), np.eye(3), {"top": 3, "shortlist": 2}, "shortlist must be .* at least 3"),
    ],
)
def test_bad_input_is_named(vectors, queries, options, message):
    with pytest.raises(ValueError, match=message):
        ge.open_collection(vectors).search(queries, **options)


def test_a_query_opposite_to_nearly_all_vectors_still_gets_its_matches(tmp_path):
    pytest.importorskip("faiss")
    vectors = np.where(np.arange(600)[:, None] < 3, 1.0, -1.0)
    ids, scores = ge.open_collection(vectors).compress(tmp_path / "index").search([[1]], 5)
    assert len(set(ids[0])) == 5
    assert scores.tolist() == [[1, 1, 1, -1, -1]]
