import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuenc.descriptors import Descriptors, offsets_of
from gpuenc.sampling import EvenSample


def drawn(lengths, size, least_sets, batch, device="cpu", seed=0):
    """A sample of rows that hold their own number, as their position does."""
    numbers = torch.arange(sum(lengths), device=device)[:, None]
    sets = Descriptors(numbers, offsets_of(lengths), numbers.expand(-1, 2))
    sample = EvenSample(size, least_sets, np.random.default_rng(seed))
    for start in range(0, len(lengths), batch):
        sample.add(sets[start : start + batch])
    return sample.result()


@given(st.lists(st.integers(0, 60), min_size=1, max_size=30), st.integers(1, 300), st.integers(1, 7))
def test_small_sets_give_all_their_rows_and_the_others_equally_many(lengths, size, batch):
    sample = drawn(lengths, size, len(lengths), batch)
    rows, taken = sample.values[:, 0].long().numpy(), sample.lengths.numpy()
    assert len(set(rows)) == len(rows) == min(size, sum(lengths))
    assert (np.repeat(range(len(lengths)), lengths)[rows] == np.repeat(range(len(lengths)), taken)).all()
    assert ((taken == lengths) | (taken >= taken.max() - 1)).all()
    assert torch.equal(sample.positions[:, :1], sample.values)
    assert torch.equal(sample.values, drawn(lengths, size, len(lengths), len(lengths)).values)


def test_it_stops_at_the_first_set_that_makes_enough(device):
    assert drawn([9] * 8, 6, 3, 5, device).lengths.tolist() == [2, 2, 2, 0, 0, 0, 0, 0]
    assert drawn([1] * 8, 6, 3, 5, device).lengths.tolist() == [1, 1, 1, 1, 1, 1, 0, 0]


def test_no_set_or_row_is_favoured():
    picks = torch.cat([drawn([4] * 5, 7, 5, 2, seed=seed).values[:, 0] for seed in range(400)])
    assert (picks.long().bincount() / 400 - 7 / 20).abs().max() < 0.1
