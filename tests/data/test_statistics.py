"""Which statistics a run gets, held-out episodes, and the fingerprint."""

import shutil

import numpy as np
import pytest

from paceline.data.statistics import BOUND, QUANTILES, vector_stats
from paceline.features import STATE
from tests.data.support import (
    EPISODES,
    FPS,
    TASKS,
    all_samples,
    assert_describes,
    edit_json,
    load,
    lossless,
    make_v3,
    refusal,
    rows_of,
    set_cell,
    video_file,
    write_lines,
)
from tests.data.synthetic import CAMERA, all_stats, make_episodes, write_dataset, write_video


@pytest.mark.parametrize("layout", ["v2", "v3"])
def test_a_subset_keeps_the_whole_datasets_moments(originals, layout):
    stats = all_stats(load(originals / layout, episodes=[1]))[STATE]
    assert_describes(stats, rows_of(EPISODES, STATE), names=("mean", "std", "min", "max"))


def test_excluded_episodes_are_left_out_of_the_statistics(v3):
    assert_describes(all_stats(load(v3, exclude_episodes=[1]))[STATE], rows_of(EPISODES[::2], STATE))


def test_held_out_episodes_are_each_tasks_last_and_shape_no_statistic(tmp_path):
    content = {"lengths": (3, 4, 5, 6, 7, 8, 9), "tasks": TASKS}
    episodes = make_episodes(**content)
    dataset = load(make_v3(tmp_path / "data", **content), eval_split=0.3, use_imagenet_stats=False)
    training, held = all_samples(dataset), all_samples(dataset.held_out)
    assert held["action"][:, 1].tolist() == rows_of(episodes[4:], "action").tolist()
    assert training["index"].tolist() + held["index"].tolist() == list(range(42))
    for part in (dataset, dataset.held_out):
        assert_describes(all_stats(part)["action"], rows_of(episodes[:4], "action"))
        pixels = rows_of(episodes[:4], CAMERA).reshape(-1, 3) / 255
        assert_describes(all_stats(part)[CAMERA], pixels, names=("mean", "std", "min", "max"))
    assert "holds out every episode" in refusal(tmp_path / "data", eval_split=0.1, episodes=[0, 1])


def test_imagenet_statistics_are_the_default(clean):
    np.testing.assert_allclose(all_stats(clean)[CAMERA]["std"], [[[0.229]], [[0.224]], [[0.225]]])


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        (lambda stats: stats.pop(STATE), "missing or unusable"),
        (lambda stats: stats[STATE].pop("std"), "missing or unusable"),
        (lambda stats: stats[STATE].update(mean=[0.0]), "missing or unusable"),
        (lambda stats: stats[STATE].update(std=[None] * 4), "missing or unusable"),
        (lambda stats: stats[STATE].update(max=stats[STATE]["mean"]), "exceeds its stored range"),
        (lambda stats: stats[STATE].update(std=[0.0] * 4), "missing or unusable"),
        (lambda stats: stats[STATE].pop("q99"), "Missing quantiles"),
        (lambda stats: stats.pop(CAMERA), f"statistics of {CAMERA}"),
        (lambda stats: stats[CAMERA].update(mean=[120] * 3), f"statistics of {CAMERA}"),
    ],
)
def test_what_cannot_be_trusted_is_computed(v3, notices, change, notice):
    with edit_json(v3 / "meta/stats.json") as stats:
        change(stats)
    stats = all_stats(load(v3, use_imagenet_stats=False))
    assert_describes(stats[STATE], rows_of(EPISODES, STATE))
    assert_describes(stats[CAMERA], rows_of(EPISODES, CAMERA).reshape(-1, 3) / 255, names=("mean", "std"))
    assert len(notices(notice)) == 1


def test_joints_that_hardly_move_stay_bounded_in_every_mode(tmp_path, notices):
    rng, count = np.random.default_rng(0), 5000
    joints = [
        np.full(count, 0.1),
        300 + rng.normal(0, 1e-4, count),
        np.arange(count) == 9,
        rng.normal(size=count),
    ]
    rows = np.stack(joints, axis=1).astype(np.float32)
    root = write_dataset(tmp_path / "data", [{STATE: rows, "action": rows, "task": ""}], fps=FPS)
    stats = all_stats(load(root))
    for own in stats.values():
        assert np.abs((rows - own["mean"]) / (own["std"] + 1e-8)).max() <= BOUND * 1.001
        for low, high in (("min", "max"), ("q01", "q99"), ("q10", "q90")):
            assert np.abs((rows - own[low]) / (own[high] - own[low])).max() <= BOUND
        assert_describes({name: values[3:] for name, values in own.items()}, rows[:, 3:])
    # On the robot, a bump to a resting joint is no shock, and an error in its action is no motion.
    assert 0.05 / stats[STATE]["std"][0] < 1 and 0.5 * stats["action"]["std"][0] < 1e-3
    assert len(notices("is constant or nearly so in joint 0, joint 1, joint 2;")) == 2


def test_the_fingerprint_survives_a_copy_and_sees_each_change(v2, tmp_path):
    seen = [load(v2).fingerprint]
    assert load(shutil.copytree(v2, tmp_path / "copy", copy_function=shutil.copy)).fingerprint == seen[0]
    seen += [
        load(v2, **flags).fingerprint
        for flags in ({"episodes": [1]}, {"eval_split": 0.1}, {"image_size": (8, 8)})
    ]
    for change in (
        lambda: set_cell(v2, "action", 2, 14, [0.0] * 3),
        lambda: set_cell(v2, "task_index", 0, 3, 1),
        lambda: write_lines(v2 / "meta/tasks.jsonl", [{"task_index": n, "task": f"do {n}"} for n in (0, 1)]),
        lambda: write_video(video_file(v2, 1), EPISODES[1][CAMERA][::-1], FPS, lossless()),
    ):
        change()
        seen.append(load(v2).fingerprint)
    assert len(set(seen)) == len(seen)


def pooled_quantiles(root, pool):
    with edit_json(root / "meta/stats.json") as stats:
        for name, share in QUANTILES.items():
            each = np.array([np.quantile(episode["action"], share, axis=0) for episode in EPISODES])
            stats["action"][name] = pool(each, share).tolist()


def averaged(each, share):
    return each.mean(axis=0)


def widest(each, share):
    return each.min(axis=0) if share <= 0.5 else each.max(axis=0)


@pytest.mark.parametrize("pool", [averaged, widest], ids=["LeRobot 0.6", "LeRobot 0.7"])
def test_quantiles_are_those_of_the_rows(v3, notices, pool):
    pooled_quantiles(v3, pool)
    assert_describes(all_stats(load(v3))["action"], rows_of(EPISODES, "action"), names=QUANTILES)
    assert len(notices("quantiles are computed from the rows")) == 1
    assert_describes(all_stats(load(v3, episodes=[1]))["action"], EPISODES[1]["action"], names=QUANTILES)


@pytest.mark.parametrize("episodes", [None, [0, 2]])
@pytest.mark.parametrize(("name", "factor"), [("std", 0.4), ("std", 2.5), ("mean", 1e30), ("max", 1e300)])
def test_a_wrong_moment_is_seen_from_some_episodes_too(v3, name, factor, episodes):
    with edit_json(v3 / "meta/stats.json") as stats:
        stats[STATE][name] = [abs(value) * factor for value in stats[STATE][name]]
    rows = rows_of(EPISODES[::2] if episodes else EPISODES, STATE)
    assert_describes(all_stats(load(v3, episodes=episodes))[STATE], rows)


@pytest.mark.parametrize("claim", [{"std": 0.006}, {"std": 0.9}, {"mean": 0.1}])
def test_a_cameras_stored_moments_are_checked(v3, notices, claim):
    with edit_json(v3 / "meta/stats.json") as stats:
        stats[CAMERA] |= {name: [[[value]]] * 3 for name, value in claim.items()}
    pixels = rows_of(EPISODES, CAMERA).reshape(-1, 3) / 255
    assert_describes(all_stats(load(v3, use_imagenet_stats=False))[CAMERA], pixels, names=("mean", "std"))
    assert len(notices(f"statistics of {CAMERA} don't fit its frames")) == 1


def test_stored_moments_that_the_data_bears_out_are_kept(v3, notices):
    with edit_json(v3 / "meta/stats.json") as stored:
        for key in (STATE, CAMERA):
            stored[key]["std"] = (1.02 * np.array(stored[key]["std"])).tolist()
    stats = all_stats(load(v3, use_imagenet_stats=False))
    for key in (STATE, CAMERA):
        np.testing.assert_allclose(stats[key]["std"], stored[key]["std"], rtol=1e-6)
    assert not notices("computed")


@pytest.mark.parametrize("shape", [(1, 1), (5000, 1), (4099, 19), (2048, 2, 8)])
def test_every_joint_of_long_and_wide_rows(shape):
    rows = np.random.default_rng(0).normal(1000, 3, shape).astype(np.float32)
    before = rows.copy()
    assert_describes(vector_stats(rows), before.reshape(len(rows), -1))
    assert np.array_equal(rows, before)
