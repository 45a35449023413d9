import numpy as np
import pytest

import gpuenc as ge
from tests.references import SAME, distance


@pytest.mark.parametrize("power", [2, 4, 12])
@pytest.mark.parametrize(
    ("encoder", "blocks"), [(ge.VLAD(3), 3), (ge.VLAD(3, per_block=False), 1), (ge.FisherVector(1), 1)]
)
def test_a_high_power_of_large_sums_does_not_overflow(encoder, blocks, power, rng):
    sets = rng.normal(size=(2, 50, 4)).astype(np.float32) * 512
    encoder.set_params(power=1, random_state=0).fit(sets)
    far = [sets[0] * 1000, sets[0][:0]]
    plain = encoder.transform(far)[0].astype(float).reshape(blocks, -1)
    expected = np.sign(plain) * np.abs(plain) ** power
    expected /= np.linalg.norm(expected, axis=1, keepdims=True) * np.sqrt(blocks)
    vectors = encoder.set_params(power=power).transform(far)
    assert distance(vectors[0], expected.ravel()) < SAME
    assert not vectors[1].any()
