"""Each flaw is found where it was planted, and what only looks like one is left alone."""

import json
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from paceline.cli.flags import parse_train
from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.findings import Findings
from paceline.data.lerobot.check import check_dataset
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.media.video import Video
from paceline.data.quality.cameras import watch
from paceline.data.quality.motion import Take
from paceline.data.quality.page import render
from paceline.data.quality.review import Film, Review, train_flags
from paceline.features import ACTION, STATE, TASK, Windows
from tests.data.quality.robots import FPS, NAMES, TOP, WRIST, demonstrate, replayed, waiting
from tests.data.synthetic import make_episodes, write_dataset


def review(episodes):
    film = Film()
    for index, episode in enumerate(episodes):
        for camera in sorted(episode.keys() & {TOP, WRIST}):
            film.add(camera, index, *watch(episode[camera], len(episode[camera]), FPS))
    takes = [Take(index, each[TASK], each[ACTION], each.get(STATE)) for index, each in enumerate(episodes)]
    names = [f"{key}[{name}]" for key in (ACTION, STATE) if key in episodes[0] for name in NAMES]
    return Review(Findings(DatasetConfig(root="data")), takes, names, FPS, film)


def found(episodes):
    return [(flaw.episode, flaw.kind, flaw.first, flaw.end) for flaw in review(episodes).flaws]


def flags_for(result):
    return train_flags(result.findings.config, [result])


def clean(count=8, **options):
    return [demonstrate(seed, **options) for seed in range(count)]


def length(episode):
    return len(episode[ACTION])


@pytest.mark.parametrize("count", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("deltas", [False, True])
def test_grippers_constant_joints_deltas_and_tiny_datasets_raise_no_alarm(count, deltas):
    assert found(clean(count, deltas=deltas, cameras=(TOP, WRIST)[: 2 * (count < 40)])) == []


@pytest.mark.parametrize("lengths", [(12, 9, 15), (30,) * 6, (100,) * 20])
def test_restless_data_is_neither_idle_nor_jumpy(lengths):
    for seed in range(5):
        walks = make_episodes(lengths=lengths, cameras=(), state_dim=6, action_dim=6, seed=seed)
        noise = [each | {ACTION: np.diff(each[STATE], axis=0, append=each[STATE][-1:])} for each in walks]
        assert found(walks) == found(noise) == []


def test_each_task_has_its_own_length_and_path():
    others = [demonstrate(seed, task="pour", length=200) for seed in range(20, 22)]
    assert found([*clean(12), *others]) == []
    relabelled = [each | {TASK: "stack"} for each in others]
    assert {flaw[:2] for flaw in found([*clean(12), *relabelled])} == {
        (episode, kind) for episode in (12, 13) for kind in ("odd_length", "odd_path")
    }


def test_a_steady_command_is_not_idleness_even_with_no_state_to_show_it():
    keys = np.random.default_rng(0).integers(-1, 2, (8, 12, 6)) * (np.arange(12) % 3 == 0)[:, None]
    keys[:, 0, 0] = keys[:, -1, 1] = 1
    episodes = [{ACTION: np.repeat(each, 15, axis=0).astype(np.float32), TASK: "drive"} for each in keys]
    assert found(episodes) == []
    episodes[2][ACTION][:15] = 0
    assert found(episodes) == [(2, "idle_start", 0, 45)]


@pytest.mark.parametrize("deltas", [False, True])
def test_idle_starts_and_ends(deltas):
    episodes = clean(deltas=deltas)
    end = length(episodes[3])
    episodes[1], episodes[3] = waiting(episodes[1], before=20), waiting(episodes[3], after=15)
    if deltas:
        episodes[1][ACTION][:20, :5] = episodes[3][ACTION][end:, :5] = 0
    episodes[5] = replayed(episodes[5], [0] * 50)
    assert found(episodes) == [
        (5, "idle_start", 0, 50),
        (1, "idle_start", 0, 20 if deltas else 21),
        (3, "idle_end", end if deltas else end - 1, end + 15),
    ]


def test_the_ticks_of_a_coarse_sensor_do_not_hide_a_wait():
    episodes = clean(deltas=True)
    episodes[1] = waiting(episodes[1], before=40)
    episodes[1][ACTION][:40, :5] = 0
    for episode in episodes:
        episode[ACTION][:, 3] = 0.01 * (np.arange(length(episode)) // 6 % 2)
    assert found(episodes) == [(1, "idle_start", 0, 40)]


def test_jumps():
    episodes = clean()
    episodes[1][STATE][20, 0] += 120
    episodes[2][ACTION][30:, 1] -= 0.6
    episodes[4][STATE][25, 3] = 0  # a joint that is otherwise constant drops out
    episodes[6][ACTION][10, 5] = 400  # far beyond what a gripper does
    flaws = {flaw.episode: flaw for flaw in review(episodes).flaws if flaw.kind == "jump"}
    assert {episode: (flaw.first, flaw.joint, flaw.remedy) for episode, flaw in flaws.items()} == {
        1: (20, 6, "skip_frames"),
        2: (30, 1, "exclude"),
        4: (25, 9, "skip_frames"),
        6: (10, 5, "exclude"),
    }
    assert flaws[4].message == "observation.state[unused] jumps by 7 in one frame."


def test_saturation_unless_it_is_part_of_the_task():
    episodes = clean()
    cut = np.flatnonzero(episodes[2][STATE][:, 0] < -55)
    episodes[2][STATE][cut, 0] = -55
    assert found(episodes) == [(2, "saturation", cut[0], cut[-1] + 1)]
    for episode in episodes:
        episode[STATE][:, 0] = episode[STATE][:, 0].clip(-55)
    assert [flaw[1] for flaw in found(episodes)] == ["saturation"] * 8  # the action still asks for more
    for episode in episodes:
        episode[ACTION][:, 0] = episode[ACTION][:, 0].clip(-55)
    assert found(episodes) == []


@pytest.mark.parametrize("deltas", [False, True])
def test_lag_in_one_episode_and_in_all(deltas):
    def late(episode, frames):
        return episode | {ACTION: waiting(episode, before=frames)[ACTION][:-frames]}

    episodes = clean(deltas=deltas)
    usual = 0 if deltas else 0.2
    (flaw,) = review([*episodes[:7], late(episodes[7], 4)]).flaws
    assert (flaw.episode, flaw.kind) == (7, "lag")
    assert (
        f"{0.4 - usual:.2f} s ahead of the action; in most episodes it is {usual:.2f} s behind"
        in flaw.message
    )
    (flaw,) = review([late(each, 4) for each in episodes]).flaws
    assert flaw.episode is None and f"In most episodes the state is {0.4 - usual:.2f} s ahead" in flaw.message


def test_duplicates_exact_rounded_and_cut():
    episodes = clean()
    rounded = episodes[1] | {key: episodes[1][key].round(3) for key in (ACTION, STATE)}
    episodes += [episodes[0], rounded, replayed(episodes[2], slice(4, -3))]
    assert sorted((flaw.episode, flaw.message) for flaw in review(episodes).flaws) == [
        (8 + first, f"It repeats episode {first}.") for first in range(3)
    ]


def test_the_same_motion_in_another_scene_is_no_duplicate():
    episodes = clean(4, cameras=[TOP])
    assert found([*episodes, episodes[0] | {TOP: episodes[0][TOP] // 4 * 3}]) == []
    assert [flaw[:2] for flaw in found([*episodes, episodes[0]])] == [(4, "duplicate")]


def test_outliers_in_length_and_path():
    episodes = clean(12)
    episodes[2] = demonstrate(2, length=200)
    time = np.linspace(0, 1, length(episodes[7]))
    for key in (ACTION, STATE):
        episodes[7][key][:, 1] += 2 * np.sin(np.pi * (2 * time - 0.5).clip(0, 1)) ** 2
    slow, (episode, kind, first, end) = found(episodes)
    assert slow[:2] == (2, "odd_length")
    assert (episode, kind) == (7, "odd_path") and 0.25 < time[first] < 0.4 < 0.6 < time[end] < 0.75


def test_cameras():
    episodes = clean(10, cameras=(TOP, WRIST))
    episodes[1][TOP][20:35] = episodes[1][TOP][20]
    episodes[2][WRIST][10:13] = 6
    episodes[3][TOP][:] = (0, 135, 0)  # what a decoder makes of empty planes
    episodes[5] |= {TOP: episodes[5][WRIST], WRIST: episodes[5][TOP]}
    assert found(episodes) == [
        (5, "swapped_camera", 0, length(episodes[5])),
        (3, "black_camera", 0, length(episodes[3])),
        (1, "frozen_camera", 20, 35),
        (2, "black_camera", 10, 13),
    ]


def test_a_video_of_another_motion():
    episodes = clean(20, cameras=[TOP])
    episodes[6][TOP] = episodes[6][TOP][::-1]
    assert found(episodes) == [(6, "swapped_camera", 0, length(episodes[6]))]


def test_a_camera_may_stand_still_with_the_robot_or_in_a_task_that_it_does_not_see():
    episodes = clean(4, cameras=(TOP, WRIST))
    episodes[0] = replayed(episodes[0], np.r_[:20, [20] * 20, 20 : length(episodes[0])])
    others = [demonstrate(seed, task="pour", cameras=(TOP, WRIST)) for seed in range(20, 24)]
    for each in others:
        each[WRIST][:] = each[WRIST][0]
    assert found([*episodes, *others]) == []


@pytest.mark.parametrize("picture", [0, None])
def test_a_dead_camera_is_dropped_and_not_every_episode(picture):
    episodes = clean(4, cameras=(TOP, WRIST))
    for each in episodes:
        each[WRIST][:] = each[WRIST][0] if picture is None else picture
    assert flags_for(review(episodes)) == [f"""--dataset.drop_features='["{WRIST}"]'"""]
    alone = review([{key: value for key, value in each.items() if key != TOP} for each in episodes])
    assert len(alone.flaws) == 4 and flags_for(alone) == []


def test_the_printed_flags_train_around_the_flaws_in_lossy_video(tmp_path, monkeypatch):
    episodes = clean(8, cameras=(TOP, WRIST))
    episodes[0] = waiting(episodes[0], before=20)
    episodes[1][TOP][20:35] = episodes[1][TOP][20]
    episodes[2][WRIST][:] = 0
    episodes[3] = demonstrate(3, length=200, cameras=(TOP, WRIST))
    root = write_dataset(tmp_path / "data", episodes, fps=FPS)
    decoded, decode = [], Video.decode
    monkeypatch.setattr(
        Video, "decode", lambda it, frames, *rest: decoded.extend(frames) or decode(it, frames, *rest)
    )
    report = check_dataset(DatasetConfig(root=str(root), exclude_episodes=[7]), quality=True)
    flags = report.as_json()["train_flags"]
    render(report.reviews, [], flags)
    assert len(decoded) == 2 * sum(map(length, episodes[:7]))  # each frame once, thumbnails and all

    config = parse_train(
        ["--policy.type=act", f"--dataset.root={root}", *shlex.split(" ".join(flags))]
    ).dataset
    assert (config.exclude_episodes, config.trim_idle, config.episode_weights) == ([2, 7], True, {3: 0.25})
    assert config.frame_weights == [(1, 20, 35, 0)]
    kept = sum(length(episodes[index]) for index in (0, 1, 3, 4, 5, 6))
    assert len(open_dataset(config).samples(Windows({ACTION: None}))) == kept - 21 - 15


def test_the_flags_for_several_datasets_are_one_list_of_sources(tmp_path):
    first, second = clean(3), clean(3)
    second[1] = waiting(second[1], before=20)
    sources = [
        MixedSourceConfig(root=str(write_dataset(tmp_path / name, episodes, fps=FPS)), weight=2)
        for name, episodes in (("it's $(first)", [*first, first[0]]), ("second", second))
    ]
    (flag,) = check_dataset(DatasetConfig(sources=sources), quality=True).train_flags
    sources[0].exclude_episodes, sources[1].trim_idle = [3], True
    assert parse_train(["--policy.type=act", *shlex.split(flag)]).dataset.sources == sources


ROWS = st.integers(1, 40).flatmap(
    lambda frames: arrays(np.float32, (frames, 12), elements=st.sampled_from([0, 1, -3, 2.0**-100, 2.0**100]))
)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(ROWS, min_size=1, max_size=6))
def test_any_rows_give_flaws_inside_their_episodes_and_leave_something_to_train_on(tables):
    result = review([{ACTION: rows[:, :6], STATE: rows[:, 6:], TASK: ""} for rows in tables])
    own = [flaw for flaw in result.flaws if flaw.episode is not None]
    assert all(0 <= flaw.first < flaw.end <= len(tables[flaw.episode]) for flaw in own)
    assert len({flaw.episode for flaw in own if flaw.remedy == "exclude"}) < len(tables)
    json.dumps([result.described(flaw) for flaw in result.flaws], allow_nan=False)
    render([result], [], flags_for(result))
