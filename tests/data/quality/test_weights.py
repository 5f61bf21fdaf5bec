"""Trimming and weights: which frames are drawn, how often, and that a run keeps its promises with them."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.cli.flags import parse_train
from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.quality.anchors import Anchors
from paceline.data.quality.weights import _as_runs
from paceline.data.sampler import EpochSampler
from paceline.errors import UserError
from paceline.features import ACTION, Windows
from tests.data.quality.robots import FPS, demonstrate, replayed, waiting
from tests.data.synthetic import write_dataset

EPISODES = [demonstrate(seed) for seed in range(4)]
EPISODES[1] = waiting(EPISODES[1], before=20, after=30)
LENGTHS = np.array([len(episode[ACTION]) for episode in EPISODES])
STARTS = LENGTHS.cumsum() - LENGTHS


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("weights") / "data", EPISODES, fps=FPS))


def drawn(config, epochs=1, drop_last=0):
    """How often each row is drawn."""
    samples = open_dataset(config).samples(Windows({ACTION: (0, 1)}, drop_last))
    rows = samples.gather(samples.sampler(1).take(0, epochs * len(samples)))["index"].numpy()
    return np.bincount(rows, minlength=LENGTHS.sum())


def test_trimming_leaves_out_the_wait_and_all_but_half_a_second_of_the_rest(root):
    unused = np.flatnonzero(drawn(DatasetConfig(root=root, trim_idle=True)) == 0) - STARTS[1]
    # The first and the last frame of the motion are the same as those that wait.
    assert unused.tolist() == [*range(21), *range(LENGTHS[1] - 31 + 5, LENGTHS[1])]
    assert "47 of them trimmed" in open_dataset(DatasetConfig(root=root, trim_idle=True)).describe()


def test_weights_multiply_and_decide_how_often_a_frame_is_drawn(root):
    stretches = [(0, 10, 20, 0), (2, 0, 30, 4), (2, 20, 40, 0.5)]
    config = DatasetConfig(root=root, episode_weights={2: 0.5, 3: 0}, frame_weights=stretches)
    weights = np.repeat([1, 1, 0.5, 0], LENGTHS)
    for episode, first, end, weight in stretches:
        weights[STARTS[episode] + first : STARTS[episode] + end] *= weight
    counts = drawn(config, epochs=200)
    assert counts / counts.sum() == pytest.approx(weights / weights.sum(), rel=0.05)


def test_a_file_gives_what_the_list_does_and_a_change_in_it_shows(root, tmp_path):
    def write(weight):
        columns = {"episode_index": [2, 0, 2], "frame_index": [5, 3, 4], "weight": [weight, 0.0, weight]}
        pq.write_table(pa.table(columns), tmp_path / "w.parquet")
        return DatasetConfig(root=root, frame_weights=tmp_path / "w.parquet")

    listed = DatasetConfig(root=root, frame_weights=[(0, 3, 4, 0), (2, 4, 6, 3)])
    assert (drawn(write(3.0), 3) == drawn(listed, 3)).all()
    assert open_dataset(write(3.0)).fingerprint == open_dataset(listed).fingerprint
    assert open_dataset(write(2.0)).fingerprint != open_dataset(listed).fingerprint


def test_without_the_flags_the_order_is_the_samplers_own(root):
    samples = open_dataset(DatasetConfig(root=root)).samples(Windows({ACTION: None}))
    assert (samples.sampler(3).take(5, 600) == EpochSampler(int(LENGTHS.sum()), 3).take(5, 600)).all()


def test_weights_act_within_each_datasets_share(root, tmp_path):
    other = str(shutil.copytree(root, tmp_path / "other"))
    sources = [
        MixedSourceConfig(root=root, weight=1, episode_weights={0: 9}),
        MixedSourceConfig(root=other, weight=3, trim_idle=True),
    ]
    first, second = drawn(DatasetConfig(sources=sources), epochs=40).reshape(2, -1)
    assert second.sum() / first.sum() == pytest.approx(3, rel=0.02)
    assert first[: LENGTHS[0]].mean() / first[LENGTHS[0] :].mean() == pytest.approx(9, rel=0.1)
    assert first[STARTS[1] : STARTS[1] + 20].any() and not second[STARTS[1] : STARTS[1] + 20].any()


@pytest.mark.parametrize("own", [{"episode_weights": dict.fromkeys(range(4), 50)}, {"weight": 0.02}])
def test_one_datasets_weights_hide_no_frame_of_another(root, tmp_path, own):
    """Whether they are large, or its share is small and the other repeats within an epoch."""
    other = str(shutil.copytree(root, tmp_path / "other"))
    sources = [
        MixedSourceConfig(root=root, **{"weight": 1} | own),
        MixedSourceConfig(root=other, weight=3, episodes=[0], frame_weights=[(0, 0, 30, 2)]),
    ]
    assert drawn(DatasetConfig(sources=sources))[LENGTHS.sum() :].astype(bool).sum() == LENGTHS[0]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 1e-30, 0.3, 1, 7, 1e30]), min_size=1, max_size=9), min_size=1, max_size=6
    ),
    st.integers(0, 2),
    st.integers(0, 2**63),
)
def test_any_weights_give_each_frame_its_share_of_an_epoch(weights, drop_last, seed):
    lengths = np.array([len(each) for each in weights])
    anchors = Anchors(lengths, drop_last, _as_runs(np.array(each, float) for each in weights))
    kept = [np.array(each[: max(0, len(each) - drop_last)], float) for each in weights]
    assert len(anchors) == sum(np.count_nonzero(each) for each in kept)
    if size := int(anchors.draws.sum()):
        sampler = anchors.weighted(EpochSampler(size, seed), seed)
        indices = sampler.take(size, size)
        assert (indices == np.concatenate([sampler.take(size + place, 1) for place in range(size)])).all()
        episodes, frames = anchors.locate(indices)
        for place, own in enumerate(kept):
            counts = np.bincount(frames[episodes == place], minlength=len(own))
            assert not counts[own == 0].any()
            if own.any():
                assert (np.abs(counts - own / own.sum() * anchors.draws[place]) < 1.001).all()
                assert abs(anchors.draws[place] - own.sum() / sum(map(sum, kept)) * len(anchors)) < 1.001


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ('episode_weights={"9": 1}', "names episode 9"),
        ('episode_weights={"1": -1}', "Use 0 or more"),
        ("episode_weights={0: 0, 1: 0, 2: 0, 3: 0}", "No frame of"),
        ("frame_weights=[[0,5,999,0]]", "frame 998 of episode 0"),
        ("frame_weights=[[0,5,5,0]]", "frame after the last"),
        ("frame_weights=[[0,5]]", "a list of 4"),
        ("frame_weights=nowhere.parquet", "is missing"),
    ],
)
def test_bad_weights_are_refused(root, flag, said):
    with pytest.raises(UserError, match=said):
        drawn(parse_train(["--policy.type=act", f"--dataset.root={root}", f"--dataset.{flag}"]).dataset)


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"weight": [1, None]}, "negative, infinite or missing"),
        ({"weight": ["high", "low"]}, "must each hold one number"),
        ({"w": [1, 1]}, "no column weight"),
        ({"weight": [1, 1], "frame_index": [3, 3]}, "two rows for frame 3"),
        ({"weight": [1, 1], "frame_index": [-1, 3]}, "no whole number"),
        ({"weight": [1, 1], "frame_index": [1, 999]}, "frame 999 of episode 0"),
    ],
)
def test_a_bad_file_is_refused(root, tmp_path, columns, said):
    pq.write_table(pa.table({"episode_index": [0, 0], "frame_index": [0, 1]} | columns), tmp_path / "w")
    with pytest.raises(UserError, match=said):
        drawn(DatasetConfig(root=root, frame_weights=str(tmp_path / "w")))


def test_weights_of_several_datasets_belong_in_their_entries(root):
    sources = json.dumps([{"root": root}])
    with pytest.raises(UserError, match="Give it in each source"):
        parse_train(["--policy.type=act", f"--dataset.sources={sources}", "--dataset.episode_weights={0: 2}"])


def test_an_episode_without_motion_is_trimmed_away(tmp_path):
    root = write_dataset(tmp_path / "data", [*EPISODES, replayed(EPISODES[0], [0] * 30)], fps=FPS)
    assert not drawn(DatasetConfig(root=str(root), trim_idle=True))[LENGTHS.sum() :].any()
