"""The rows decide: a listing that is wrong or incomplete gives the samples of the clean dataset."""

import math
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot.check import check_dataset
from paceline.features import STATE
from tests.data.support import (
    EPISODES,
    FPS,
    V3_EPISODES,
    assert_twins,
    edit_info,
    edit_lines,
    edit_tables,
    load,
    lossless,
    make_v3,
    pasted,
    refusal,
    set_cell,
    set_column,
    video_file,
)
from tests.data.synthetic import CAMERA, write_video
from tests.mock_hub import serve_hub

VIDEO = f"videos/{CAMERA}"
FILES = ["data/chunk_index", "data/file_index"]
VIDEO_FILES = [f"{VIDEO}/chunk_index", f"{VIDEO}/file_index"]
TIMES = [f"{VIDEO}/from_timestamp", f"{VIDEO}/to_timestamp"]


def list_as(root, name, values):
    set_column(root, name, lambda _: values, V3_EPISODES)


def rows_file(root, number):
    return root / f"data/chunk-000/file-{number:03d}.parquet"


def faults(root):
    findings = check_dataset(DatasetConfig(root=str(root))).findings
    return [finding for finding in findings if finding["severity"] == "fault"]


@pytest.mark.parametrize("episodes", [None, [1], [2]])
@pytest.mark.parametrize("prefix", ["data", VIDEO])
@pytest.mark.parametrize(
    ("field", "numbers"),
    [
        ("file_index", [0, 0, 0]),
        ("file_index", [0, 1, 1]),
        ("file_index", [1, 1, 2]),
        ("file_index", [0, 0, 7]),
        ("file_index", [0, None, 1]),
        ("file_index", [0, math.inf, -1.0]),
        ("chunk_index", [0, 0, 1]),
    ],
)
def test_wrong_file_numbers(v3, originals, notices, prefix, field, numbers, episodes):
    list_as(v3, f"{prefix}/{field}", numbers)
    assert_twins(load(v3, episodes=episodes), load(originals / "v3", episodes=episodes))
    assert episodes or (len(notices("listed wrongly")) == 1 and not notices("no episode lists"))


@pytest.mark.parametrize("storage", ["video", "png"])
def test_swapped_data_files_of_equally_long_episodes(tmp_path, storage):
    clean, root = (make_v3(tmp_path / name, lengths=(5,) * 4, storage=storage) for name in "ab")
    list_as(root, "data/file_index", [1, 1, 0, 0])
    assert_twins(load(root), load(clean))


def test_the_right_file_is_downloaded(v3, originals, tmp_path):
    list_as(v3, "data/file_index", [0, 0, 0])
    list_as(v3, f"{VIDEO}/file_index", [0, 0, 0])
    with serve_hub(tmp_path / "home") as hub:
        hub.publish("me/robot", v3, repo_type="dataset")
        assert_twins(load(None, repo_id="me/robot", episodes=[2]), load(originals / "v3", episodes=[2]))


@pytest.mark.parametrize(
    "columns",
    [
        FILES,
        FILES[:1],
        ["length"],
        ["episode_index"],
        ["tasks"],
        ["dataset_from_index", "dataset_to_index"],
        VIDEO_FILES,
        VIDEO_FILES[:1],
        TIMES,
        TIMES[:1],
        TIMES[1:],
        VIDEO_FILES + TIMES[:1],
        VIDEO_FILES + TIMES[1:],
        [*FILES, *VIDEO_FILES, *TIMES, "length", "tasks", "episode_index"],
    ],
    ids=" ".join,
)
def test_columns_that_the_rest_determines(v3, originals, clean, columns):
    edit_tables(v3, lambda table: table.drop_columns(columns), V3_EPISODES)
    assert_twins(load(v3), clean)
    assert_twins(
        load(v3, eval_split=0.4, episodes=[0, 2]), load(originals / "v3", eval_split=0.4, episodes=[0, 2])
    )
    assert load(v3, eval_split=0.1).num_episodes == 1  # one of each task is held out


def test_an_episode_that_goes_on_in_the_next_file(v3, png, clean):
    for root in (v3, png):
        rows = pa.concat_tables(pq.read_table(rows_file(root, number)) for number in (0, 1))
        pq.write_table(rows[:15], rows_file(root, 0))
        pq.write_table(rows[15:], rows_file(root, 1))
    assert_twins(load(v3), clean)
    assert pasted(refusal(png)) == {"exclude_episodes": [1]}


@pytest.mark.parametrize(
    "rows",
    [[0, 1, 2, *range(21)], [*range(12), 0, 1, *range(12, 21)], [*range(21), 12, 13, 14]],
    ids=["start", "middle", "end"],
)
def test_the_rows_of_an_abandoned_take(v3, png, clean, notices, rows):
    for root in (v3, png):
        edit_tables(root, lambda table: table.take(rows), "data/*/file-000.parquet")
        assert_twins(load(root), clean)
    assert len(notices("rows of an abandoned take")) == 2


@pytest.mark.parametrize("spare", [1, 5])
def test_frames_of_an_earlier_take_are_not_taken_for_a_tail(v2, spare):
    rows = [*range(spare), *range(12)]
    edit_tables(v2, lambda table: table.take(rows), "data/*/episode_000000.parquet")
    write_video(video_file(v2, 0), EPISODES[0][CAMERA][rows], FPS, lossless())
    assert pasted(refusal(v2)) == {"exclude_episodes": [0]}


def test_rows_of_an_episode_that_is_not_listed(png, originals, notices):
    edit_tables(png, lambda table: table.take([0, 2]), V3_EPISODES)
    assert_twins(load(png), load(originals / "png", exclude_episodes=[1]))
    assert len(notices("rows of episode 1 aren't listed")) == 1


def test_a_merge_that_did_not_renumber_its_rows_pairs_none_wrongly(tmp_path):
    root = make_v3(tmp_path / "data", lengths=(4,) * 5, episodes_per_file=3)
    set_column(root, "episode_index", lambda _: [2] * 4 + [3] * 4, "data/*/file-001.parquet")
    assert pasted(refusal(root)) == {"exclude_episodes": [3, 4]}
    assert "other episodes' numbers" in refusal(root, episodes=[3])


def test_a_leftover_video_does_not_stand_in_for_a_lost_one(tmp_path):
    root = make_v3(tmp_path / "data", lengths=(4,) * 3, episodes_per_file=1)
    (root / VIDEO / "chunk-000/file-001.mp4").rename(root / VIDEO / "chunk-000/file-009.mp4")
    assert pasted(refusal(root)) == {"exclude_episodes": [1]}


@pytest.mark.parametrize("length", [math.inf, math.nan, None, "many", "12", [], {}, 2.5, True, 10**400])
def test_any_listed_length(v2, clean, length):
    edit_lines(v2 / "meta/episodes.jsonl", lambda record: record | {"length": length})
    assert_twins(load(v2), clean)


@pytest.mark.parametrize("task", [None, math.nan, 0, [None], {}])
def test_what_is_no_text_is_no_prompt(v2, clean, notices, task):
    edit_lines(v2 / "meta/tasks.jsonl", lambda record: record | {"task": task})
    assert_twins(load(v2), clean)
    edit_lines(v2 / "meta/episodes.jsonl", lambda record: record | {"tasks": [task]})
    assert load(v2).tasks == [""] and notices("its prompt is empty")


@pytest.mark.parametrize(
    "columns",
    [
        {"task_index": [0, 1], "task": ["stack", None]},
        {"task_index": [0, 1], "__index_level_0__": [0, 1]},
        {"task_index": [1, 0], "instruction": ["pour", "stack"]},
        {"__index_level_0__": ["stack", "pour"]},
    ],
)
def test_tables_of_tasks(v3, clean, columns):
    pq.write_table(pa.table(columns), v3 / "meta/tasks.parquet")
    assert_twins(load(v3), clean)


@pytest.mark.parametrize(
    ("layout", "camera", "vector"),
    [
        ("v3", "Video", "Float32"),
        ("v2", " VIDEO", "torch.float32"),
        ("png", "Image", "list"),
        ("v3", "video", None),
    ],
)
def test_other_spellings_of_a_dtype(request, clean, layout, camera, vector):
    with edit_info(root := request.getfixturevalue(layout)) as info:
        info["features"][CAMERA]["dtype"], info["features"][STATE]["dtype"] = camera, vector
    assert_twins(load(root), clean)


def test_a_camera_of_an_unknown_dtype_is_not_dropped(v3):
    with edit_info(v3) as info:
        info["features"][CAMERA]["dtype"] = "mp4"
    assert f"{CAMERA} has the dtype 'mp4'" in refusal(v3)


def test_what_lerobot_0_7_adds(v3, clean, notices):
    (v3 / "scores").mkdir()
    shutil.copy(rows_file(v3, 0), v3 / "scores/reward-1.parquet")
    with edit_info(v3) as info:
        info["storage_format"] = "lerobot"
    assert_twins(load(v3), clean)
    assert not notices("scores")
    shutil.rmtree(v3 / "data")
    with edit_info(v3) as info:
        info["storage_format"] = "lance"
    assert "is a Lance dataset" in refusal(v3)


def test_check_names_each_bad_line_and_goes_on(v2):
    first, _, last = (v2 / "meta/episodes.jsonl").read_text().splitlines()
    lines = [
        first,
        "",
        '{"episode_index": 1,',
        '{"episode_index": Infinity}',
        "[" * 9999,
        "3",
        last,
        last.replace("15", "8"),
    ]
    (v2 / "meta/episodes.jsonl").write_text("\r\n".join(lines))
    set_cell(v2, "action", 0, 3, [math.nan] * 3)
    expected = [
        "at line 3, column 21",
        "inf as episode_index in line 4",
        "in line 5",
        "in line 6",
        "non-finite",
        "2 twice",
    ]
    for fault, part in zip(faults(v2), expected, strict=True):
        assert part in fault["message"]


def test_check_goes_on_past_a_damaged_part_of_the_episode_table(png):
    (png / "meta/episodes/chunk-000/file-001.parquet").write_text("cut off")
    set_cell(png, "action", 0, 3, [math.nan] * 3)
    assert [fault["kind"] for fault in faults(png)] == ["damaged_file", "non_finite"]


@pytest.mark.parametrize(
    ("name", "limit"), [("info.json", "16 MiB"), ("episodes.jsonl", "256 MiB"), ("tasks.jsonl", "256 MiB")]
)
def test_metadata_past_the_limits(v2, name, limit):
    path = v2 / "meta" / name
    os.truncate(path, 4 * 2**30)
    assert f"{path} is larger than the limit of {limit}" in refusal(v2)
    path.write_text("[" * 100_000)
    assert "more than 64 levels" in refusal(v2)
    if name.endswith("l"):
        path.write_text("{}\n" * 2_000_001)
        assert "the limit is 2,000,000" in refusal(v2)


@pytest.mark.parametrize(("layout", "name"), [("v3", "stats.json"), ("v2", "episodes_stats.jsonl")])
def test_statistics_past_the_limits_are_computed(request, clean, layout, name):
    path = request.getfixturevalue(layout) / "meta" / name
    for spoil in (lambda: os.truncate(path, 4 * 2**30), lambda: path.write_text("[" * 100_000)):
        spoil()
        assert_twins(load(path.parents[1]), clean)


def test_a_path_template_of_any_width(v2, clean):
    with edit_info(v2) as info:
        info["data_path"] = "data/{episode_index:099999999999d}.parquet"
    assert_twins(load(v2), clean)


def test_a_merge_that_lists_no_video_files_and_times_that_never_restart(v3, clean):
    edit_tables(v3, lambda table: table.drop_columns(VIDEO_FILES), V3_EPISODES)
    for column, seconds in zip(TIMES, ([0, 1.2, 2.1], [1.2, 2.1, 3.6]), strict=True):
        set_column(v3, column, lambda _, seconds=seconds: seconds, V3_EPISODES)
    assert_twins(load(v3), clean)


def test_lance_tables_that_info_json_does_not_mention(v3, clean):
    (v3 / "frames.lance/_versions").mkdir(parents=True)
    (v3 / "frames.lance/_versions/1.manifest").write_bytes(b"LANC")
    assert_twins(load(v3), clean)
    shutil.rmtree(v3 / "data")
    assert "is a Lance dataset" in refusal(v3)
