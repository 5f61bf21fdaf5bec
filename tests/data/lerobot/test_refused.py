"""What is ambiguous or broken is refused before the first sample, with the file, the episode and a remedy."""

import math
import shutil

import numpy as np
import pytest

from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.errors import UserError
from paceline.features import STATE, Windows
from tests.data.support import (
    DAMAGES,
    EPISODES,
    FPS,
    LFS_POINTER,
    V3_EPISODES,
    all_samples,
    assert_twins,
    edit_info,
    edit_json,
    load,
    lossless,
    make_v3,
    pasted,
    refusal,
    remux,
    rewrite_videos,
    scribble,
    set_cell,
    set_column,
    table_file,
    video_file,
)
from tests.data.synthetic import CAMERA, all_stats, write_video


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file_of", [table_file, video_file])
def test_a_damaged_file_is_named_and_the_flag_gets_round_it(v2, originals, damage, file_of):
    DAMAGES[damage](file_of(v2, 1))
    message = refusal(v2)
    assert message.startswith(f"{file_of(v2, 1)} (episode 1) is {damage}") and "\n" not in message
    assert_twins(load(v2, **pasted(message)), load(originals / "v3", exclude_episodes=[1]))


def test_a_video_cut_off_after_its_index_loses_only_the_later_episodes(v3, originals):
    path = v3 / f"videos/{CAMERA}/chunk-000/file-000.mp4"
    remux(path, movflags="faststart")
    path.write_bytes(path.read_bytes()[:-50])
    message = refusal(v3)
    assert f"{path} (episode 1) is truncated: it holds 20 of its 21 frames" in message
    assert_twins(load(v3, **pasted(message)), load(originals / "v3", exclude_episodes=[1]))


def test_a_video_with_too_few_frames(v2):
    write_video(video_file(v2, 2), EPISODES[2][CAMERA][:-1], FPS, lossless())
    assert "(episode 2) is truncated: it has 14 frames at 10 fps for 15 rows" in refusal(v2)


def test_a_short_episode_never_borrows_the_next_ones_frames(v3):
    for name, seconds in (("from", [0, 1.1, 0]), ("to", [1.1, 2.0, 1.5])):
        set_column(v3, f"videos/{CAMERA}/{name}_timestamp", lambda _, s=seconds: s, V3_EPISODES)
    assert pasted(refusal(v3)) == {"exclude_episodes": [0, 1]}


def test_jitter_with_spare_frames_is_ambiguous_until_the_tolerance_allows_it(v2, clean):
    rewrite_videos(v2, lambda frames: frames[[*range(len(frames)), 0]])
    set_column(v2, "timestamp", lambda table: table["timestamp"].to_numpy() + 0.02)
    message = refusal(v2)
    assert "13 frames at 10 fps for 12 rows" in message and "--tolerance_s=0.05" in message
    assert_twins(load(v2, tolerance_s=0.03), clean)


def test_a_slow_video_with_spare_frames_is_ambiguous(v2):
    rewrite_videos(v2, lambda frames: frames[[*range(len(frames)), 0]], fps=4)
    assert "13 frames at 4 fps for 12 rows at 10 fps" in refusal(v2)


@pytest.mark.parametrize("layout", ["v2", "v3"])
def test_a_camera_with_no_files_is_dropped_by_the_printed_flag(request, clean, layout):
    root = request.getfixturevalue(layout)
    with edit_info(root) as info:
        info["features"]["observation.images.it's"] = info["features"][CAMERA]
    message = refusal(root)
    assert ("(episode 0) is missing" if layout == "v2" else "episode 0 has no video") in message
    assert_twins(load(root, **pasted(message)), clean)


def test_a_depth_map(v3):
    with edit_info(v3) as info:
        info["features"][CAMERA]["info"]["video.is_depth_map"] = True
    assert pasted(refusal(v3)) == {"drop_features": [CAMERA]}


@pytest.mark.parametrize(
    ("layout", "key", "shape", "found"),
    [
        ("v3", STATE, [5], [4]),
        ("v2", "action", [2], [3]),
        ("v3", CAMERA, [48, 64, 3], [32, 32, 3]),
        ("png", CAMERA, [16, 32, 3], [32, 32, 3]),
    ],
)
def test_a_contradicted_shape_gives_both(request, layout, key, shape, found):
    root = request.getfixturevalue(layout)
    with edit_info(root) as info:
        info["features"][key]["shape"] = shape
    message = refusal(root)
    for part in (str(root), "episode 0", key, f"shape {found}", f"declares {shape}", "Correct info.json"):
        assert part in message


def test_one_row_of_another_length(v3):
    set_cell(v3, "action", 1, 4, [1.0, 2.0])
    message = refusal(v3)
    assert "action has the shape [2] in episode 1, frame 4" in message
    assert load(v3, **pasted(message)).num_frames == 27


def test_rows_whose_lengths_average_out(v3):
    set_cell(v3, "action", 0, 4, [1.0, 2.0])
    set_cell(v3, "action", 0, 5, [1.0] * 4)
    assert "shape [2] in episode 0, frame 4" in refusal(v3)


def test_one_episode_of_another_width_can_be_left_out(v2):
    set_column(v2, "action", lambda table: [[0.5]] * len(table), "data/*/*1.parquet")
    assert pasted(refusal(v2)) == {"exclude_episodes": [1]}


@pytest.mark.parametrize("cell", [[0, math.nan, 0], [0, -math.inf, 0], [0, 1e39, 0], [0, None, 0.5], None])
def test_a_non_finite_row(v3, originals, cell):
    set_cell(v3, "action", 1, 7, cell)
    with edit_json(v3 / "meta/stats.json") as stats:
        stats["action"]["mean"][1] = math.nan
    message = refusal(v3)
    assert (
        message.startswith("action is non-finite") and "episode 1, frame 7" in message and "\n" not in message
    )
    assert_twins(load(v3, **pasted(message)), load(originals / "v3", exclude_episodes=[1]))


def test_the_flag_covers_every_faulty_episode_and_those_already_excluded(tmp_path):
    root = make_v3(tmp_path / "data", lengths=(3,) * 5, cameras=())
    set_cell(root, "action", 3, 0, [math.nan] * 3)
    set_cell(root, STATE, 1, 2, [math.nan] * 4)
    message = refusal(root, exclude_episodes=[4])
    assert pasted(message) == {"exclude_episodes": [1, 3, 4]} and "lists all 2 faults" in message


def test_non_finite_rows_matter_only_where_they_are_read(v3):
    set_cell(v3, STATE, 2, 0, [math.nan] * 4)
    dataset = load(v3, eval_split=0.0, exclude_episodes=[0])
    assert len(dataset.samples(Windows({"action": None}))) == 24
    assert np.isfinite(all_stats(dataset)[STATE]["std"]).all()


@pytest.mark.parametrize(("values", "problem"), [(None, "isn't there"), ("text", "but holds string")])
def test_a_declared_column_that_is_absent_or_text(v2, clean, values, problem):
    if values:
        set_column(v2, "observation.effort", lambda table: [values] * len(table))
    with edit_info(v2) as info:
        info["features"]["observation.effort"] = {"dtype": "float32", "shape": [4]}
    message = refusal(v2)
    assert problem in message and "\n" not in message
    assert_twins(load(v2, **pasted(message)), clean)


def test_a_damaged_frame_stops_a_cached_run_by_name(v2, tmp_path):
    scribble(video_file(v2, 1))
    with pytest.raises(UserError, match=r"episode_000001.mp4 \(episode 1\) is damaged.*exclude_episodes"):
        all_samples(load(v2, cache_gb=1, cache_dir=str(tmp_path / "cache")))


@pytest.mark.parametrize("cell", [{"bytes": b"\x89PNG", "path": None}, None])
def test_a_damaged_image(png, cell):
    set_cell(png, CAMERA, 1, 2, cell)
    with pytest.raises(UserError, match=r"file-000.parquet \(episode 1\) has .* image of .* in row 14"):
        all_samples(load(png))


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("info.json", "{", "isn't valid JSON"),
        ("info.json", "[]", "wrong type"),
        ("info.json", '{"fps": 10}', "lacks 'features'"),
        ("info.json", '{"fps": 0, "features": {}}', "gives fps as 0"),
        ("info.json", LFS_POINTER, "Git LFS pointer"),
        ("episodes.jsonl", '{"length": 3}', "lacks the field 'episode_index'"),
        ("episodes.jsonl", '{"episode_index": 0}\n{"episode_index": 0, "length": 1}', "episode 0 twice"),
        ("episodes.jsonl", "\n", "has no episodes"),
        ("episodes.jsonl", '{"episode_index": 0, "length": 1e10}', "the limit is 1,000,000,000"),
        ("tasks.jsonl", '{"task_index": 0', "isn't valid JSON"),
    ],
)
def test_broken_metadata(v2, name, content, problem):
    (v2 / "meta" / name).write_text(content)
    assert problem in refusal(v2)


def test_rows_too_large_for_memory_are_refused_unread(v2):
    shutil.rmtree(v2 / "data")
    with edit_info(v2) as info:
        info["features"][STATE]["shape"] = [10**12]
    assert "that this job may use" in refusal(v2)


def test_wrong_paths_and_episodes(v3):
    assert "There is no folder" in refusal(v3 / "nowhere")
    assert f"Did you mean {v3}?" in refusal(v3.parent)
    assert f"Did you mean {v3}?" in refusal(v3 / "data")
    assert "No dataset is given" in refusal(None)
    assert "names 3, but" in refusal(v3, episodes=[0, 3])
    assert "names -1, but" in refusal(v3, exclude_episodes=[-1])
    assert "leaves no episode" in refusal(v3, episodes=[0], exclude_episodes=[0])
    assert "Add --dataset.repo_id" in refusal(v3, revision="main")
    shutil.rmtree(v3 / "meta/episodes")
    assert "lists no episodes" in refusal(v3)


@pytest.mark.parametrize(
    "flags",
    [
        {"episodes": []},
        {"eval_split": 1.0},
        {"cache_gb": math.nan},
        {"image_size": (0, 8)},
        {"root": "a", "sources": [MixedSourceConfig(root="b")]},
        {"sources": [MixedSourceConfig(root="a", weight=1), MixedSourceConfig(root="b")]},
    ],
)
def test_flags_out_of_range(flags):
    with pytest.raises(UserError, match=f"--dataset.{next(iter(flags))}"):
        DatasetConfig(**flags)
