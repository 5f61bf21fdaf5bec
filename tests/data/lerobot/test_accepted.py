"""Untidy datasets with one sensible reading give the samples of their clean twin, and one line of notice."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pytest

from paceline.features import STATE, Windows
from tests.data.support import (
    EPISODES,
    FPS,
    V3_EPISODES,
    all_samples,
    assert_twins,
    b_frames,
    decode_plainly,
    edit_info,
    edit_tables,
    load,
    lossless,
    make_v2,
    pasted,
    refusal,
    rewrite_videos,
    set_column,
    shared,
    table_file,
    video_file,
    write_lines,
)
from tests.data.synthetic import CAMERA, all_stats, write_dataset, write_video


def times(table):
    return table["frame_index"].to_numpy() / FPS


def without(root, *names):
    edit_tables(root, lambda table: table.drop_columns(list(names)))


def wall_clock(root):
    set_column(root, "timestamp", lambda table: 1.7e9 + 1.03 * times(table))


def wall_clock_in_float32(root):
    set_column(root, "timestamp", lambda table: (1.7e9 + times(table)).astype(np.float32))


def jitter(root):
    set_column(root, "timestamp", lambda table: times(table) + 0.07 * np.sin(100 * times(table)))


def one_frame_late(root):
    set_column(root, "timestamp", lambda table: times(table) + 1 / FPS)


def no_timestamps(root):
    without(root, "timestamp")


def no_index(root):
    without(root, "index")


def no_task_index(root):
    without(root, "task_index")


def unknown_task_index(root):
    set_column(root, "task_index", lambda table: np.full(len(table), 7))


def no_episode_index(root):
    without(root, "episode_index", "frame_index")


def shuffled_rows(root):
    edit_tables(root, lambda table: table.take(np.random.default_rng(0).permutation(len(table))))


def float64(root):
    set_column(root, STATE, lambda table: table[STATE].cast(pa.large_list(pa.float64())))
    with edit_info(root) as info:
        info["features"][STATE]["dtype"] = "float64"


def counters_as_lists(root):
    for name in ("timestamp", "task_index", "episode_index"):
        set_column(root, name, lambda table, name=name: [[value] for value in table[name].to_pylist()])


def channels_first(root):
    with edit_info(root) as info:
        info["features"][CAMERA] |= {"shape": [3, 32, 32], "names": ["height", "width", "channel"]}


def unnamed_axes(root):
    with edit_info(root) as info:
        del info["features"][CAMERA]["names"]


def wrong_templates(root):
    with edit_info(root) as info:
        info |= {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{camera}/{0}.mp4"}


def stale_totals(root):
    with edit_info(root) as info:
        info |= {"total_episodes": 50, "total_frames": 7, "splits": {"train": "0:100"}}


def stray_files(root):
    (root / "data/chunk-000/file-009.parquet").write_text("left over")
    (root / "data/chunk-000/._file-000.parquet").write_text("left over")
    (root / "videos/notes.txt").write_text("left over")


def text_and_bytes(root):
    set_column(root, "observation.note", lambda table: ["é"] * len(table))
    set_column(root, "undeclared", lambda table: [b"\0"] * len(table))
    with edit_info(root) as info:
        info["features"]["observation.note"] = {"dtype": "string", "shape": [1]}


def no_stats(root):
    for path in root.glob("meta/*stats.json*"):
        path.unlink()


def bom_and_crlf(root):
    for path in root.glob("meta/*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")


def wrong_version(root):
    with edit_info(root) as info:
        info["codebase_version"] = "v2.1" if info["codebase_version"] == "v3.0" else "v3.0"


FORMS = {
    wall_clock: "paired in order",
    wall_clock_in_float32: "paired in order",
    jitter: "paired in order",
    one_frame_late: "paired in order",
    no_timestamps: "no timestamp",
    no_index: "no index",
    no_task_index: "no task_index",
    unknown_task_index: "task_index with no text",
    no_episode_index: None,
    shuffled_rows: None,
    float64: "Columns of float64",
    counters_as_lists: None,
    channels_first: "channels, height, width",
    unnamed_axes: None,
    wrong_templates: "path templates",
    stale_totals: "counts 50 episodes",
    stray_files: "no episode lists",
    text_and_bytes: "observation.note holds text",
    no_stats: "statistics of action are missing",
    bom_and_crlf: None,
    wrong_version: "but the files are",
}


@pytest.mark.parametrize("layout", ["v2", "v3"])
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_form(form, layout, request, clean, notices):
    root = request.getfixturevalue(layout)
    form(root)
    dataset = load(root)
    assert_twins(dataset, clean)
    if FORMS[form]:
        assert len(notices(FORMS[form])) == 1
    assert not [line for line in notices() if "\n" in line]


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_v2_is_read_in_place(tmp_path, clean, version):
    root = make_v2(tmp_path / "données [1] {x}", version)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    dataset = load(root, cache_gb=1, cache_dir=str(tmp_path / "mémoire cache"))
    assert_twins(dataset, clean)
    assert dataset.tasks == clean.tasks
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_png_gives_what_video_does(png, clean):
    assert_twins(load(png), clean)


def test_images_beside_the_table(png, clean):
    def move_out(table):
        names = [f"images/{index}.png" for index in table["index"].to_pylist()]
        for name, cell in zip(names, table[CAMERA].to_pylist(), strict=True):
            (png / name).write_bytes(cell["bytes"])
        return [{"bytes": None, "path": name} for name in names]

    (png / "images").mkdir()
    set_column(png, CAMERA, move_out)
    assert_twins(load(png), clean)


@pytest.mark.parametrize(
    ("fps", "repeats", "notice"),
    [
        (30, 1, "runs at 30 fps, not 10, with a frame for each row"),
        (4, 1, "runs at 4 fps"),
        (30, 3, "rows take the nearest frame"),
    ],
)
def test_video_at_another_rate(v2, clean, notices, fps, repeats, notice):
    rewrite_videos(v2, lambda frames: frames.repeat(repeats, axis=0), fps)
    assert_twins(load(v2), clean)
    assert notices(notice)


def test_video_at_a_rate_that_falls_between_rows(v2, clean, notices):
    def at_25_fps(frames):
        return frames[np.minimum(np.arange(len(frames) * 5 // 2) * 0.4 + 0.5, len(frames) - 1).astype(int)]

    rewrite_videos(v2, at_25_fps, 25)
    assert_twins(load(v2), clean)
    assert len(notices("rows take the nearest frame")) == 1


def test_long_gop_with_b_frames(v2, clean, tmp_path):
    """B-frames can't be lossless, so the twin holds these videos' frames as a plain decode gives them."""
    rewrite_videos(v2, encoding=b_frames(g="250"))
    decoded = [e | {CAMERA: decode_plainly(video_file(v2, n))} for n, e in enumerate(EPISODES)]
    assert_twins(load(v2), load(write_dataset(tmp_path / "twin", decoded, fps=FPS, storage="png")))


def test_a_video_that_is_hours_long(v3, clean):
    """Episode 2 starts after 9 hours, where float32 seconds are 20 times coarser than the tolerance."""
    path, start = v3 / f"videos/{CAMERA}/chunk-000/file-001.mp4", 9 * 3600 * FPS + 1
    frames = [*EPISODES[0][CAMERA], *EPISODES[2][CAMERA]]
    write_video(path.with_name("plain.mp4"), frames, FPS, lossless())
    with av.open(str(path.with_name("plain.mp4"))) as plain, av.open(str(path), "w") as long:
        stream = long.add_stream_from_template(plain.streams.video[0], opaque=True)
        stream.time_base = plain.streams.video[0].time_base
        for number, packet in enumerate(p for p in plain.demux() if p.size):
            tick = number if number < 12 else start + number - 12
            packet.pts = packet.dts = round(tick / FPS / packet.time_base)
            packet.stream = stream
            long.mux(packet)
    path.with_name("plain.mp4").unlink()
    for name, tick in (("from", start), ("to", start + 15)):
        column = f"videos/{CAMERA}/{name}_timestamp"
        set_column(
            v3, column, lambda t, c=column, tick=tick: [*t[c].to_pylist()[:2], tick / FPS], V3_EPISODES
        )
    assert_twins(load(v3), clean)


@pytest.mark.parametrize("declared", ["v2.1", "v3.0"])
@pytest.mark.parametrize("present", ["v2", "v3"])
def test_both_kinds_of_metadata(v2, v3, clean, notices, declared, present):
    root, other = (v2, v3) if present == "v2" else (v3, v2)
    shutil.copytree(other / "meta", root / "meta", dirs_exist_ok=True)
    with edit_info(root) as info:
        info["codebase_version"] = declared
    assert_twins(load(root), clean)
    assert len(notices(f"both v2 and v3 metadata; the {present} files")) == 1


def test_v2_files_in_other_folders(v2, clean):
    (v2 / "data/chunk-000").rename(v2 / "data/train")
    (v2 / f"videos/chunk-000/{CAMERA}").rename(v2 / f"videos/{CAMERA}")
    assert_twins(load(v2), clean)


@pytest.mark.parametrize("listed", [2, 90])
def test_stale_lengths(v2, clean, notices, listed):
    records = map(json.loads, (v2 / "meta/episodes.jsonl").read_text().splitlines())
    write_lines(v2 / "meta/episodes.jsonl", [record | {"length": listed} for record in records])
    assert_twins(load(v2), clean)
    assert len(notices(f"listed with {listed} rows; its 12 are used")) == 1


def test_files_out_of_episode_order(v3, clean):
    (v3 / "data/chunk-000/file-000.parquet").rename(v3 / "data/chunk-000/file-002.parquet")
    set_column(v3, "data/file_index", lambda _: [2, 2, 1], V3_EPISODES)
    assert_twins(load(v3), clean)
    assert load(v3).fingerprint == clean.fingerprint


def test_scalar_boolean_and_matrix_columns(tmp_path, notices):
    extra = {"observation.grip": np.arange(12) % 2 == 0, "observation.pose": np.arange(72).reshape(12, 2, 3)}
    dataset = load(write_dataset(tmp_path / "data", [EPISODES[0] | extra], fps=FPS))
    batch = dataset.samples(Windows(dict.fromkeys(extra))).gather(np.arange(12))
    assert batch["observation.grip"].tolist() == [[1.0], [0.0]] * 6
    assert batch["observation.pose"].tolist() == extra["observation.pose"].tolist()
    assert all_stats(dataset)["observation.pose"]["mean"].tolist() == [[33, 34, 35], [36, 37, 38]]
    assert len(notices("scalar column observation.grip")) == 1


@pytest.mark.parametrize("choice", [{"episodes": [2, 0]}, {"exclude_episodes": [1]}])
def test_missing_files_of_episodes_that_are_not_chosen(v2, originals, choice):
    table_file(v2, 1).unlink()
    video_file(v2, 1).unlink()
    dataset = load(v2, **choice)
    assert_twins(dataset, load(originals / "v2", **choice))
    assert all_samples(dataset)["action"][:, 1].tolist() == [
        row.tolist() for n in (0, 2) for row in EPISODES[n]["action"]
    ]


def test_an_unused_camera_is_never_opened(v3):
    shutil.rmtree(v3 / "videos")
    dataset = load(v3, use_imagenet_stats=False, eval_split=0.0, exclude_episodes=[0])
    assert len(dataset.samples(Windows({STATE: None}))) == 24
    assert list(dataset.stats_of([STATE])) == [STATE] and dataset.fingerprint


@pytest.mark.parametrize(
    ("name", "frames"),
    [("pusht", 25650), ("pusht_png_v30", 420), ("g1_v30", 1461), ("cr5_v21", 530), ("gr1_v20", 2096)],
)
def test_real_datasets_show_the_frames_of_a_plain_decode(name, frames):
    root = shared(name)
    dataset = load(root, **pasted(refusal(root)) if name == "gr1_v20" else {})
    (camera,) = (key for key in dataset.features if "image" in key)
    samples = dataset.samples(Windows({camera: None}))
    assert len(samples) == frames and all(np.isfinite(s["std"]).all() for s in all_stats(dataset).values())
    got = samples.gather(np.array([9, 0, 4, 3]))[camera].permute(0, 2, 3, 1).numpy()
    if videos := sorted(root.rglob("*.mp4")):
        assert (got == decode_plainly(videos[0], 10)[[9, 0, 4, 3]]).all()
