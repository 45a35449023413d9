import numpy as np
import pytest
import torch

from gpuenc import kernels
from tests.references import distance, unit

LAYOUTS = {"whole": [[0]], "pyramid": [[0, 1, 2], [0], [1], [2], [1, 2]]}


def reference(cells, layout, factors, power, per_block):
    regions = []
    for place, members in enumerate(layout):
        blocks = cells[members].astype(float).sum(axis=0) * factors[place][:, None]
        blocks = np.sign(blocks) * np.abs(blocks) ** power
        regions.append(unit(np.concatenate([unit(block) if per_block else block for block in blocks])))
    return unit(np.concatenate(regions))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("power", "per_block"), [(1, True), (1, False), (0.5, False), (0.25, True), (3, False)]
)
@pytest.mark.parametrize(("D", "dtype"), [(1, "f4"), (37, "f4"), (4096, "f4"), (37, "f8")])
def test_unit_regions(body, rng, layout, power, per_block, D, dtype):
    B = 4 if body.interpreted else 9
    cells = rng.normal(size=(B, len(layout[0]), 5, D)).astype(dtype)
    cells[1], cells[2, -1], cells[3, :, 2] = 0, 0, 0  # an empty image, cell and block
    weighted = power != 1
    factors = rng.uniform(1 - 0.9 * weighted, 1, (B, len(layout), 5)).astype(dtype)
    expected = [
        reference(image, layout, f, power, per_block) for image, f in zip(cells, factors, strict=True)
    ]
    members, sizes = torch.tensor(np.concatenate(layout)), torch.tensor(list(map(len, layout)))
    found = body(kernels.unit_regions, cells, members, sizes, factors if weighted else None, power, per_block)
    assert distance(found, expected) < 100 * np.finfo(dtype).eps


@pytest.mark.parametrize("per_block", [False, True])
def test_sums_too_small_to_square_give_zeros(body, per_block):
    cells, layout = np.full((1, 1, 2, 3), 1e-30, np.float32), (torch.tensor([0]), torch.tensor([1]))
    found = body(kernels.unit_regions, cells, *layout, None, 1, per_block)
    assert not found.any() or distance(found, np.full((1, 6), 6**-0.5)) < 1e-6


@pytest.mark.parametrize("per_block", [False, True])
def test_many_blocks_with_factors_and_no_power(body, rng, per_block):
    layout = LAYOUTS["pyramid"]
    cells, factors = rng.normal(size=(2, 3, 37, 80)).astype("f4"), rng.random((2, 5, 37), "f4")
    expected = [reference(image, layout, f, 1, per_block) for image, f in zip(cells, factors, strict=True)]
    members, sizes = torch.tensor(np.concatenate(layout)), torch.tensor(list(map(len, layout)))
    assert distance(body(kernels.unit_regions, cells, members, sizes, factors, 1, per_block), expected) < 1e-5
