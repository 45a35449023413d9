"""The vector operations whose code depends on the number of lanes, at this processor's and at eight."""

import os
import subprocess
import sys

import numba
import numpy as np

from gpuenc.kernels.numba_bodies.runtime import helper
from gpuenc.kernels.numba_bodies.simd import (
    LANES,
    STEP,
    load,
    load_part,
    pairs_at,
    places_of_bits,
    store,
    store_part,
    totals,
    transpose_tile,
    vector_of,
)


@helper
def quarter(values, part):
    return load(values, part * LANES, LANES)


def test_places_of_bits():
    write = numba.njit(lambda bits, out: store(out, 0, places_of_bits(bits, 100)))
    out = np.empty(LANES, np.int32)
    for bits in [0, -1, *np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 2000).tolist()]:
        write(bits, out)
        places = [100 + place for place in range(LANES) if bits >> place & 1]
        assert out.tolist() == places + [100] * (LANES - len(places))


def test_totals():
    @numba.njit
    def write(x, out):
        sums = totals((quarter(x, 0), quarter(x, 1), quarter(x, 2), quarter(x, 3)))
        store(out, 0, sums + vector_of((out[3], out[2], out[1], out[0])))

    x = np.random.default_rng(0).integers(1000, size=(4, LANES)).astype(np.float32)
    out = np.arange(4, dtype=np.float32)
    write(x, out)
    np.testing.assert_array_equal(out, x.sum(axis=1) + np.array([3, 2, 1, 0]))


def test_transpose_tile():
    write = numba.njit(lambda x, out: transpose_tile(x, 21, 20, out, 2, 19))
    for dtype in (np.float32, np.float64):
        x, out = np.arange(400, dtype=dtype).reshape(20, 20), np.zeros((STEP, 19), dtype)
        write(x, out)
        side = LANES * 4 // x.itemsize
        expected = np.pad(x[1 : 1 + side, 1 : 1 + side].T, [(0, STEP - side), (2, 17 - side)])
        np.testing.assert_array_equal(out, expected)


def test_parts_of_vectors():
    copy = numba.njit(lambda x, out, read, written: store_part(out, 0, load_part(x, 1, read), written))
    for read, written in [(3, 5), (5, 3), (1, 1), (16, 16), (99, 99), (2**32 + 1, 17)]:
        out = np.full(20, -1, np.float32)
        copy(np.arange(20, dtype=np.float32), out, read, written)
        assert out.tolist() == [(i + 1) * (i < read) if i < min(written, STEP) else -1 for i in range(20)]


def test_pairs_at():
    write = numba.njit(
        lambda p, w, x, out: store(out, 0, pairs_at(quarter(p, 0), quarter(w, 0) * 3, quarter(x, 0)))
    )
    places, whole = np.random.default_rng(0).integers(LANES, size=(2, LANES), dtype=np.int32)
    for size in (4, 8):
        x, out = np.arange(LANES, dtype=f"f{size}") / 7, np.empty(2 * LANES, f"f{size}")
        write(places, whole, x, out)
        np.testing.assert_array_equal(out.view(f"i{size}")[::2], 3 * whole)
        np.testing.assert_array_equal(out[1::2], x[places])


def test_eight_lanes_on_any_processor():
    names = ["places_of_bits", "totals", "transpose_tile", "parts_of_vectors", "pairs_at"]
    code = f"import {__name__} as t; {'; '.join(f't.test_{name}()' for name in names)}; print(t.LANES)"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "8\n"
