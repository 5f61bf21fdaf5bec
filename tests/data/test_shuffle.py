import numpy as np
import pytest

from paceline.data import shuffle
from paceline.data.sampler import EpochSampler


def test_the_order_of_stored_runs():
    assert EpochSampler(10, 7).take(0, 20).tolist() == [
        3,
        7,
        8,
        1,
        9,
        6,
        4,
        5,
        0,
        2,
        4,
        3,
        2,
        5,
        0,
        8,
        9,
        6,
        7,
        1,
    ]
    assert EpochSampler(10, 7, [(4, 3.0), (6, 1.0)]).take(0, 20).tolist() == [
        1,
        1,
        4,
        3,
        9,
        3,
        0,
        2,
        2,
        0,
        1,
        1,
        2,
        3,
        3,
        8,
        7,
        0,
        2,
        0,
    ]


@pytest.mark.parametrize("size", [1, 999, 1000, 1001, 4097, 200_003])
def test_a_shuffle_in_parts_is_the_whole_one(monkeypatch, size):
    monkeypatch.setattr(shuffle, "_PART", part := 1000 if size < 5000 else 30_000)
    whole, parts = shuffle.permutations(size, 5, 2, 3, 1), shuffle.Shuffle(size, 5, 2, 3)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(parts.take(0, size + 5), whole)
    for start in np.random.default_rng(0).integers(size, size=10).tolist():
        assert np.array_equal(parts.take(start, start + part // 2), whole[start : start + part // 2])
    assert sum(map(len, parts._parts.values())) <= 2 * part
