"""Windows, the sample stream and prefetching."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.data.prefetch import prefetch
from paceline.data.sampler import EpochSampler
from paceline.errors import UserError
from paceline.features import STATE, Feature, FeatureType, Windows, pad_key
from tests.data.support import EPISODES, all_samples, assert_batches_equal, load
from tests.data.synthetic import CAMERA, all_stats, write_dataset

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
offsets = st.none() | st.lists(st.integers(-20, 20), min_size=1, max_size=5).map(tuple)


@pytest.mark.parametrize(("storage", "cache_gb"), [("v3", 0), ("v3", 1), ("png", 0), ("png", 1), ("v2", 0)])
@seeded
@given(windows=st.fixed_dictionaries(dict.fromkeys((STATE, CAMERA, "action"), offsets)), data=st.data())
def test_windows_hold_what_was_recorded(originals, storage, cache_gb, windows, data):
    drop_last = data.draw(st.integers(0, 13))
    dataset = load(originals / storage, cache_gb=cache_gb, cache_dir=str(originals / "cache"))
    samples = dataset.samples(Windows(windows, drop_last))
    samples.prepare()
    anchors = [(e, t) for e in EPISODES for t in range(len(e[STATE]) - drop_last)]
    assert len(samples) == len(anchors)
    indices = np.array(data.draw(st.lists(st.integers(0, len(anchors) - 1), min_size=1, max_size=6)))
    batch = samples.gather(indices)
    samples.close()

    assert batch["task"] == [anchors[i][0]["task"] for i in indices]
    for key, window in windows.items():
        inside = 0
        for place, (episode, anchor) in enumerate(anchors[i] for i in indices):
            recorded = np.moveaxis(episode[key], -1, 1) if key == CAMERA else episode[key]
            wanted = [anchor + offset for offset in window or (0,)]
            steps = [min(max(step, 0), len(recorded) - 1) for step in wanted]
            padded = [step != clamped for step, clamped in zip(wanted, steps, strict=True)]
            assert torch.equal(batch[key][place], torch.tensor(recorded[steps if window else anchor]))
            assert batch[pad_key(key)][place].tolist() == padded if window else pad_key(key) not in batch
            inside += padded.count(False)
        assert samples.unpadded(key, indices) == inside


def test_what_a_dataset_says_of_itself(clean, notices):
    assert clean.features == {
        STATE: Feature(FeatureType.STATE, (4,)),
        CAMERA: Feature(FeatureType.VISUAL, (3, 32, 32)),
        "action": Feature(FeatureType.ACTION, (3,)),
    }
    assert (clean.fps, clean.num_episodes, clean.num_frames, clean.tasks) == (10, 3, 36, ["stack", "pour"])
    assert clean.names("action") == ["joint_0", "joint_1", "joint_2"]
    assert all_samples(clean)["index"].tolist() == list(range(36))
    assert all_stats(clean) and clean.held_out is None and not notices()


def test_unusable_windows_are_refused(clean):
    with pytest.raises(UserError, match="drop_n_last_frames"):
        clean.samples(Windows({STATE: None}, drop_last=15))
    with pytest.raises(UserError, match=r"reads wrist, but the data has only observation\.state"):
        clean.samples(Windows({"wrist": None}))
    with pytest.raises(IndexError):
        clean.samples(Windows({STATE: None})).gather(np.array([-1]))


def test_threads_gather_what_one_does_and_kept_batches_stay_intact(clean):
    samples = clean.samples(Windows({CAMERA: (-1, 0), "action": (0, 1)}))
    stream = samples.sampler(seed=3)
    jobs = [stream.take(5 * step, 5) for step in range(30)]
    # Only a view of each is kept, which must be enough to stop its memory from being used again.
    kept = [batch[CAMERA][1:] for batch in prefetch(samples.gather, jobs, workers=4, depth=8)]
    for indices, view in zip(jobs, kept, strict=True):
        assert torch.equal(view, samples.gather(indices)[CAMERA][1:])
    assert_batches_equal(next(prefetch(samples.gather, jobs, workers=0, depth=0)), samples.gather(jobs[0]))


def test_the_memory_of_a_dropped_batch_is_used_again(clean):
    samples = clean.samples(Windows({CAMERA: None}))
    address = samples.gather(np.arange(4))[CAMERA].data_ptr()
    competitor = np.empty((4, 32, 32, 3), np.uint8)
    assert samples.gather(np.arange(4))[CAMERA].data_ptr() == address != competitor.ctypes.data


@seeded
@given(
    size=st.integers(1, 70), seed=st.integers(0, 2**65), start=st.integers(0, 10**12), cut=st.integers(0, 210)
)
def test_each_epoch_is_a_permutation_however_it_is_taken(size, seed, start, cut):
    whole = EpochSampler(size, seed).take(start * size, 3 * size)
    assert (np.sort(whole.reshape(3, size)) == np.arange(size)).all()
    cut, other = cut % (3 * size + 1), EpochSampler(size, seed)
    tail = other.take(start * size + cut, 3 * size - cut)
    assert [*other.take(start * size, cut), *tail] == whole.tolist()


def test_orders_are_uniform_and_differ_by_epoch_and_seed():
    epochs = EpochSampler(4, 0).take(0, 4 * 2400).reshape(-1, 4)
    counts = np.unique(epochs, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and counts.min() > 65 and counts.max() < 135
    assert (EpochSampler(50, 0).take(0, 50) != EpochSampler(50, 2**32).take(0, 50)).any()


def test_the_order_never_changes_between_releases():
    """A resumed run relies on it."""
    assert EpochSampler(6, 1000).take(0, 12).tolist() == [3, 4, 2, 5, 0, 1, 0, 5, 3, 4, 2, 1]


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 10)), min_size=1, max_size=4), st.integers(0, 99)
)
def test_weighted_datasets_get_their_shares_and_show_every_sample(mixture, position):
    size, total = sum(count for count, _ in mixture), sum(weight for _, weight in mixture)
    taken = EpochSampler(size, 7, mixture).take(0, 100 * size + 5)
    assert (
        EpochSampler(size, 7, mixture).take(position * size, 5).tolist()
        == taken[position * size :][:5].tolist()
    )
    seen = np.split(np.bincount(taken[:-5], minlength=size), np.cumsum([count for count, _ in mixture])[:-1])
    for counts, (_, weight) in zip(seen, mixture, strict=True):
        assert abs(counts.sum() / 100 - size * weight / total) < len(mixture)
        assert counts.min() >= max(1, counts.max() - 1)


def test_prefetch_keeps_order_and_depth_and_stops_when_closed():
    started, second_done = [], threading.Event()

    def load_job(job):
        started.append(job)
        if job == 0:
            assert second_done.wait(10)
        second_done.set()
        return job

    before = set(threading.enumerate())
    results = prefetch(load_job, iter(range(10**9)), workers=2, depth=3)
    assert [next(results), next(results)] == [0, 1]
    results.close()
    assert len(started) <= 5 and set(threading.enumerate()) <= before


def test_prefetch_raises_where_the_result_was_due():
    results = prefetch(lambda job: 6 // job, [3, 2, 0, 1], workers=2, depth=4)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_writer_refuses_what_it_cannot_store(tmp_path, v3):
    with pytest.raises(UserError, match="isn't empty"):
        write_dataset(v3, EPISODES, fps=10)
    with pytest.raises(UserError, match="no episodes"):
        write_dataset(tmp_path / "none", [], fps=10)
    with pytest.raises(UserError, match="Episode 1 has the shapes"):
        write_dataset(tmp_path / "odd", [EPISODES[0], EPISODES[1] | {"action": np.zeros((2, 3))}], fps=10)
