import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuenc import Descriptors
from gpuenc.descriptors import as_descriptors


def numbered(lengths):
    sets = [
        np.full((length, 3), item, np.float32) + np.arange(length, dtype="f")[:, None] / 8
        for item, length in enumerate(lengths)
    ]
    return sets, Descriptors.from_list(sets, [rows[:, :2] / 100 for rows in sets])


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.data())
def test_indexing_agrees_with_a_list(lengths, data):
    sets, batch = numbered(lengths)
    places = st.integers(-len(sets), len(sets) - 1)
    mask = st.lists(st.booleans(), min_size=len(sets), max_size=len(sets)).map(np.array)
    index = data.draw(
        st.slices(len(sets)) | st.lists(places) | st.lists(places, min_size=1).map(torch.tensor) | mask
    )
    expected = [sets[i] for i in np.arange(len(sets))[index.numpy() if torch.is_tensor(index) else index]]
    for chosen in (batch[index], batch[index, ...]):
        assert chosen.shape == (len(expected),)
        assert [rows.tolist() for rows in chosen] == [rows.tolist() for rows in expected]
        torch.testing.assert_close(chosen.positions, chosen.values[:, :2] / 100)
    item = data.draw(places)
    assert batch[item].tolist() == sets[item].tolist()


def test_index_past_the_end():
    with pytest.raises(IndexError):
        numbered([1, 2])[1][2]


def test_concatenation_moving_and_pickling_keep_everything(device):
    sets, batch = numbered([2, 0, 3])
    joined = pickle.loads(pickle.dumps(Descriptors.concatenate([batch[:1], batch[1:]]))).to(device)
    assert joined.offsets.tolist() == [0, 2, 2, 5]
    assert joined.values.device.type == joined.positions.device.type == device
    assert joined[2].tolist() == sets[2].tolist()


def test_with_xy_appends_centred_positions():
    batch = Descriptors(torch.ones(1, 2), [0, 1], positions=[[0.25, 1.0]])
    assert batch.with_xy().values.tolist() == [[1, 1, -0.25, 0.5]]
    assert batch.with_xy().values.dtype == torch.float32


def test_an_empty_float64_set_does_not_widen_the_batch():
    assert Descriptors.from_list([np.zeros((0, 2)), np.ones((1, 2), "f")]).values.dtype == torch.float32


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Descriptors(torch.ones(3, 2), [0, 2]), "from 0 to the number of rows, 3"),
        (lambda: Descriptors(torch.ones(3, 2), [0, 4, 3]), "must rise"),
        (lambda: Descriptors(torch.ones(3), [0, 3]), r"\(N, D\)"),
        (lambda: Descriptors(torch.ones(3, 2), [0, 3], torch.ones(2, 3)), r"positions.*\(3, 2\).*\(2, 3\)"),
        (lambda: Descriptors.from_list([np.ones((2, 3))], [np.ones((1, 2))]), r"\[2\] rows.*\[1\]"),
        (lambda: as_descriptors([np.ones((2, 3)), np.ones((2, 4))]), r"item 1.*\(2, 4\).*\(2, 3\)"),
        (lambda: as_descriptors([np.ones((2, 3)), np.ones(3)]), r"item 1 must be a matrix"),
        (lambda: as_descriptors(np.ones((5, 3))), r"\[matrix\]"),
        (lambda: as_descriptors([]), "empty"),
    ],
)
def test_malformed_batches_are_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_values_whose_squares_would_overflow_are_refused():
    with pytest.raises(ValueError, match=r"item 1 holds a value beyond ±1e\+15, in its row 0"):
        as_descriptors([np.ones((4, 2)), np.full((4, 2), -1e20)])
