import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from gpuenc.features.pictures import pack
from gpuenc.io.images import unit_range


@pytest.mark.parametrize("tensors", [False, True])
def test_pictures_of_several_kinds_keep_their_order_and_values(rng, device, tensors):
    pictures = []
    for place, kind in enumerate([np.uint8, np.uint8, np.float32, np.uint16, np.uint8, np.float32]):
        white = 1 if kind is np.float32 else np.iinfo(kind).max
        pictures.append((rng.random((9 + place, 20)) * white).astype(kind))
    expected = np.concatenate([unit_range(picture).ravel() for picture in pictures])
    if tensors:
        pictures[1] = torch.from_numpy(pictures[1]).to(device)
    pixels, sizes = pack(list(enumerate(pictures)), torch.device(device), grey=True)
    assert_array_equal(pixels.cpu(), expected)
    assert sizes.tolist() == [[9 + place, 20] for place in range(6)]


def test_grey_pictures_among_coloured_ones_get_three_channels(rng, device):
    grey, colored = rng.integers(0, 256, (4, 5), np.uint8), rng.random((3, 2, 3), np.float32)
    pixels, _ = pack(list(enumerate([grey, colored, grey])), torch.device(device), grey=False)
    repeated = np.repeat(grey.reshape(-1, 1) / 255, 3, axis=1)
    assert_allclose(pixels.cpu(), np.vstack([repeated, colored.reshape(-1, 3), repeated]), rtol=1e-6)
