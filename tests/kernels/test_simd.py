"""The vector operations whose code depends on the number of lanes, at this processor's and at eight."""

import os
import subprocess
import sys

import numba
import numpy as np

from gpuenc.kernels.numba_bodies.runtime import helper
from gpuenc.kernels.numba_bodies.simd import LANES, load, places_of_bits, store, totals, vector_of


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


def test_eight_lanes_on_any_processor():
    code = f"import {__name__} as t; t.test_places_of_bits(); t.test_totals(); print(t.LANES)"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "8\n"
