"""Datasets that could be taken for sound ones, and read wrongly without a word."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import snapshot_download

from paceline.cli.main import main
from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.lerobot.check import check_dataset
from paceline.features import STATE
from tests.data.support import (
    EPISODES,
    FPS,
    all_samples,
    assert_describes,
    assert_twins,
    b_frames,
    decode_plainly,
    edit_info,
    edit_json,
    edit_lines,
    edit_tables,
    load,
    lossless,
    pasted,
    refusal,
    remux,
    rewrite_videos,
    rows_of,
    set_column,
    table_file,
    video_file,
    write_lines,
)
from tests.data.synthetic import CAMERA, all_stats, write_dataset, write_video
from tests.mock_hub import serve_hub

VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
FIRST_TABLE = "data/*/file-000.parquet"
FRAMES = rows_of(EPISODES[:2], CAMERA)


def set_times(root, of_seconds):
    set_column(root, "timestamp", lambda table: of_seconds(table["frame_index"].to_numpy() / FPS))


def with_a_spare(frames):
    return np.concatenate([frames, frames[-1:]])


@pytest.mark.parametrize("fps", [5, 8, 30])
def test_a_shared_video_at_another_rate_with_a_frame_for_each_row(v3, originals, fps):
    write_video(v3 / VIDEO, FRAMES, fps, lossless())
    for episodes in (None, [1]):
        assert_twins(load(v3, episodes=episodes), load(originals / "v3", episodes=episodes))


def test_a_shared_video_that_outlasts_its_episodes_at_another_rate(v3):
    write_video(v3 / VIDEO, with_a_spare(FRAMES), 5, lossless())
    assert "runs at 5 fps, not 10, and lasts 4.4 s" in refusal(v3)


@pytest.mark.parametrize("frames", [FRAMES, with_a_spare(FRAMES)], ids=["exact", "spare"])
def test_a_video_whose_clock_starts_late(v3, frames):
    write_video(v3 / VIDEO, frames, FPS, b_frames())
    remux(v3 / VIDEO, use_editlist="0")
    got = (
        all_samples(load(v3, episodes=[1], tolerance_s=(len(frames) - 21) / FPS))[CAMERA][:, 1]
        .permute(0, 2, 3, 1)
        .numpy()
    )
    assert (got == decode_plainly(v3 / VIDEO)[12:21]).all()


@pytest.mark.parametrize("stamps", [np.zeros_like, np.floor, lambda s: (1.7e9 + s).astype(np.float32)])
def test_stuck_timestamps_choose_no_frames(v2, clean, stamps):
    set_times(v2, stamps)
    rewrite_videos(v2, with_a_spare)
    assert "too coarse" in refusal(v2, tolerance_s=200)
    rewrite_videos(v2, lambda frames: frames[:4])
    assert "is truncated" in refusal(v2, tolerance_s=200)
    rewrite_videos(v2, lambda frames: frames.repeat(3, axis=0), 30)
    assert_twins(load(v2), clean)


@pytest.mark.parametrize("tolerance_s", [1e-4, 200])
def test_a_wall_clock_with_a_spare_frame(v2, clean, notices, tolerance_s):
    set_times(v2, lambda seconds: 100 + seconds)
    rewrite_videos(v2, with_a_spare)
    assert_twins(load(v2, tolerance_s=tolerance_s), clean)
    assert len(notices("since each episode's first timestamp")) == 1


def test_another_episodes_longer_video(v2):
    shutil.copy(video_file(v2, 2), video_file(v2, 0))
    assert "15 frames at 10 fps for 12 rows at 10 fps, and goes on for 0.3 s" in refusal(v2)
    assert "may be those of episode 2" in refusal(v2, tolerance_s=0.3)


@pytest.mark.parametrize("rows", [[*range(21), *range(12)], [0, 1, 2, *range(8, 21)], range(3, 21)])
def test_repeated_or_lost_rows(v3, rows):
    edit_tables(v3, lambda table: table.take(list(rows)), FIRST_TABLE)
    message = refusal(v3, drop_features=[CAMERA])
    assert "frame_index skips or repeats" in message and pasted(message) == {"exclude_episodes": [0]}


def test_another_episodes_table(v2):
    shutil.copy(table_file(v2, 1), table_file(v2, 0))
    assert "belong to another episode" in refusal(v2)


def test_statistics_that_are_too_wide(v3, notices):
    set_column(v3, "action", lambda table: [[row[0], 0.5, 0.5] for row in table["action"].to_pylist()])
    with edit_json(v3 / "meta/stats.json") as stats:
        stats[STATE] |= {"min": [-180] * 4, "max": [180] * 4, "mean": [40] * 4, "std": [60] * 4}
        stats["action"] |= {"min": [-99] * 3, "max": [99] * 3}
    assert_describes(all_stats(load(v3))[STATE], rows_of(EPISODES, STATE))
    assert len(notices("don't fit its rows")) == 2 and notices("action is constant")


def test_columns_joined_in_different_orders(tmp_path):
    sources = []
    for keys in (("action.arm", "action.hand"), ("action.hand", "action.arm")):
        episode = {key: np.full((2, 1), len(key), np.float32) for key in keys} | {"task": ""}
        sources.append(MixedSourceConfig(root=str(write_dataset(tmp_path / keys[0], [episode], fps=FPS))))
    assert "in one order" in refusal(None, sources=sources, concat_features={"action": ["action.*"]})
    dataset = load(None, sources=sources, concat_features={"action": ["action.arm", "action.hand"]})
    assert all_samples(dataset)["action"][:, 1].tolist() == [[10, 11]] * 4


def test_the_only_task_is_every_episodes(v2):
    edit_tables(v2, lambda table: table.drop_columns(["task_index"]))
    edit_lines(v2 / "meta/episodes.jsonl", lambda record: record | {"tasks": []})
    write_lines(v2 / "meta/tasks.jsonl", [{"task_index": 0, "task": "stack"}])
    assert load(v2).tasks == ["stack"]


def test_counts_and_shapes_of_zero_or_less(v2, clean):
    edit_lines(v2 / "meta/episodes.jsonl", lambda record: record | {"length": -1})
    edit_lines(
        v2 / "meta/episodes_stats.jsonl",
        lambda record: (
            record | {"stats": {key: own | {"count": [0]} for key, own in record["stats"].items()}}
        ),
    )
    set_column(
        v2, "observation.effort", lambda table: pa.chunked_array([[[]] * len(table)], pa.list_(pa.float32()))
    )
    with edit_info(v2) as info:
        info["features"]["observation.effort"] = {"dtype": "float32", "shape": [0]}
    assert_twins(load(v2), clean)
    with edit_info(v2) as info:
        info["features"][STATE]["shape"] = [-1]
    assert f"{STATE} has the shape [-1]" in refusal(v2)


def test_a_half_converted_dataset_and_a_stray_listing(v2, v3, clean):
    for folder in ("meta", "data"):
        shutil.copytree(v3 / folder, v2 / folder, dirs_exist_ok=True)
    (v3 / "meta/episodes/chunk-000/file-001.tmp.parquet").write_text("x")
    assert_twins(load(v2), clean)
    assert_twins(load(v3), clean)


def test_check_goes_on_past_broken_tasks_and_names_each_file_that_lacks_a_column(v2):
    (v2 / "meta/tasks.jsonl").write_text("{")
    edit_tables(v2, lambda table: table.drop_columns(["action"]), "data/*/episode_00000[12].parquet")
    findings = check_dataset(DatasetConfig(root=str(v2))).findings
    faults = [(f["kind"], f["episodes"]) for f in findings if f["severity"] == "fault"]
    assert faults == [("damaged_file", ()), ("missing_column", (1,)), ("missing_column", (2,))]


def test_a_partial_download_in_lerobots_home(v2, tmp_path, clean, monkeypatch, capsys):
    with serve_hub(tmp_path / "home") as hub:
        hub.publish("me/robot", v2, repo_type="dataset")
        local = tmp_path / "home/lerobot/me/robot"
        snapshot_download(
            "me/robot", repo_type="dataset", local_dir=local, allow_patterns=["meta/*", "*000000*"]
        )
        hub.fail = "."
        assert load(None, repo_id="me/robot", episodes=[0]).num_frames == 12
        hub.fail = None
        assert_twins(load(None, repo_id="me/robot"), clean)

        monkeypatch.chdir(tmp_path)
        (tmp_path / "me").mkdir()
        main(["check", "--dataset.episodes", "[0]", "me/robot"])
        assert capsys.readouterr().out.startswith("me/robot: v2.1, 1 episode,")
