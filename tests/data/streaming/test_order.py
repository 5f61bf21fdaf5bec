"""The order of a stream, and the bound on a window's files, on random layouts."""

import numpy as np
import pytest

from paceline.data.streaming.order import Lane, WindowSampler, most_bytes


@pytest.mark.parametrize("case", range(30))
def test_an_epoch_has_each_sample_once_and_a_window_stays_within_its_bound(case):
    rng = np.random.default_rng(case)
    draws = rng.integers(0, 12, rng.integers(2, 60))
    draws[0] += 1
    shard_of = np.unique(rng.integers(rng.integers(1, 20), size=len(draws)), return_inverse=True)[1]
    counts, size = np.bincount(shard_of, draws), int(draws.sum())
    shards, costs = np.flatnonzero(counts), rng.integers(1, 1000, len(counts))
    windows = int(rng.integers(1, min(size, 40) + 1))
    sampler = WindowSampler(shard_of, draws, [Lane(shards, size)], windows, case)

    stream = sampler.take(0, 3 * size)
    assert (np.sort(stream.reshape(3, size)) == np.arange(size)).all()
    shard_of_sample = np.repeat(shard_of, draws)
    for window in range(3 * windows):
        own = stream[sampler.start_of(window) : sampler.start_of(window + 1)]
        assert sampler.shards_of(window) == np.unique(shard_of_sample[own]).tolist()
        assert costs[sampler.shards_of(window)].sum() <= most_bytes(counts[shards], costs[shards], len(own))
    for position in rng.integers(2 * size, size=5).tolist():
        fresh = WindowSampler(shard_of, draws, [Lane(shards, size)], windows, case)
        assert fresh.take(position, size).tolist() == stream[position : position + size].tolist()


def test_files_and_frames_are_shuffled_anew_for_each_seed_and_epoch():
    def sampler(seed):
        return WindowSampler(np.arange(400) // 4, np.full(400, 10), [Lane(np.arange(100), 4000)], 10, seed)

    firsts = [sampler(0).shards_of(0), sampler(0).shards_of(10), sampler(1).shards_of(0), list(range(10))]
    assert len({tuple(shards) for shards in firsts}) == 4
    # A batch of 32 from a window of ten files has about 9.7 of them.
    assert np.mean([len(set(batch // 40)) for batch in sampler(0).take(0, 384).reshape(-1, 32)]) > 9


def test_every_window_of_a_mixture_has_its_shares():
    lanes = [Lane(np.arange(2), 750), Lane(np.arange(2, 100), 250)]
    stream = WindowSampler(np.arange(100), np.full(100, 10), lanes, 10, 0).take(0, 4000)
    assert (stream.reshape(40, 100) < 20).sum(axis=1).tolist() == [75] * 40
    counts = np.bincount(stream, minlength=1000)
    assert set(counts[:20]) == {150} and set(counts[20:]) == {1, 2}


def test_a_late_position_costs_no_more_than_the_first():
    sampler = WindowSampler(np.arange(1000), np.full(1000, 100), [Lane(np.arange(1000), 10**5)], 100, 0)
    assert len(set(sampler.take(10**15, 1000))) == 1000
