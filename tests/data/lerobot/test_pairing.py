"""A row gets its own frame, or is refused; and what a refusal advises gives the right frames."""

import io
import re
import shutil

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from paceline.data.lerobot.cameras.timing import Timeline
from paceline.data.lerobot.catalog import Span
from paceline.errors import UserError
from paceline.features import Windows
from tests.data.support import (
    EPISODES,
    FPS,
    V3_EPISODES,
    edit_info,
    load,
    lossless,
    make_v3,
    pasted,
    refusal,
    rewrite_videos,
    set_column,
    video_file,
)
from tests.data.synthetic import CAMERA, make_episodes, make_frames, write_video
from tests.data.videos import MATRICES, set_edits, set_matrix

WRIST = "observation.images.wrist"
CONTENT = {"lengths": (7, 9, 8, 11, 6, 10), "cameras": (CAMERA, WRIST), "size": (16, 24)}
TURNED = f"the video of {CAMERA} is now turned as its metadata says"
TRUTH = make_episodes(**CONTENT)
TAKES = [episode[CAMERA] for episode in TRUTH[:4]]
JUNK = make_frames(np.random.default_rng(9), 30, CONTENT["size"])
COUNTED = np.cumsum([0, *CONTENT["lengths"][:4]])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_v3(tmp_path_factory.mktemp("pairing") / "data", episodes_per_file=4, **CONTENT)


@pytest.fixture
def root(original, tmp_path):
    """Two cameras, each with episodes 0 to 3 in one file, and 4 and 5 in another."""
    return shutil.copytree(original, tmp_path / "data")


def file_of(root, camera=CAMERA, number=0):
    return root / f"videos/{camera}/chunk-000/file-{number:03d}.mp4"


def encode(root, *parts, **which):
    write_video(file_of(root, **which), np.concatenate(parts), FPS, lossless())


def join(root, *parts):
    """As LeRobot does: each part is encoded alone, and their packets are copied into one file."""
    with av.open(str(file_of(root)), "w") as joined:
        stream, number = None, 0
        for part in parts:
            write_video(root / "part.mp4", part, FPS, lossless())
            with av.open(str(root / "part.mp4")) as container:
                stream = stream or joined.add_stream_from_template(container.streams.video[0], opaque=True)
                for packet in (p for p in container.demux() if p.size):
                    packet.pts = packet.dts = round(number / FPS / packet.time_base)
                    packet.stream, number = stream, number + 1
                    joined.mux(packet)


def set_spans(root, firsts, ends):
    """Of the first file's episodes, in frames."""
    for name, frames in (("from", firsts), ("to", ends)):
        column, seconds = f"videos/{CAMERA}/{name}_timestamp", [frame / FPS for frame in frames]
        set_column(root, column, lambda t, c=column, s=seconds: [*s, *t[c].to_pylist()[4:]], V3_EPISODES)


def measured(root, *takes):
    encode(root, *takes)
    bounds = np.cumsum([0, *map(len, takes)])
    set_spans(root, bounds[:-1], bounds[1:])


def assert_shows(root, wanted, truth=TRUTH, **flags):
    dataset = load(root, **flags)
    cameras = [key for key in (CAMERA, WRIST) if key in dataset.features]
    samples = dataset.samples(Windows(dict.fromkeys(cameras)))
    batch = samples.gather(np.arange(len(samples)))
    for key in cameras:
        assert np.array_equal(batch[key].permute(0, 2, 3, 1), np.concatenate([truth[n][key] for n in wanted]))
    return samples.corrections()


def assert_remedy_leaves(root, wanted, truth=TRUTH, **flags):
    assert_shows(root, wanted, truth, **flags | pasted(refusal(root, **flags)))


@pytest.mark.parametrize("long", [[0], [1, 2], [3], [0, 1, 2, 3]])
def test_the_tail_of_an_abandoned_take_is_left_out(root, long, caplog):
    measured(root, *(np.concatenate([t, JUNK[: (12 + n) * (n in long)]]) for n, t in enumerate(TAKES)))
    assert not assert_shows(root, range(6))
    assert [r.levelname for r in caplog.records if "abandoned take" in r.message] == ["WARNING"]
    assert_shows(root, [2, 3], episodes=[2, 3])


@pytest.mark.parametrize("write", [encode, join])
@pytest.mark.parametrize(("place", "change"), [(0, 2), (0, -1), (2, 1), (2, 20), (2, -4), (3, 2), (3, -1)])
def test_frames_that_no_span_explains_cast_doubt_on_the_whole_file(root, write, change, place):
    takes = list(TAKES)
    takes[place] = np.concatenate([JUNK[:change], takes[place]]) if change > 0 else takes[place][-change:]
    write(root, *takes)
    assert_remedy_leaves(root, [4, 5])
    assert_remedy_leaves(root, [5], episodes=[0, 5])
    assert_remedy_leaves(root, [4, 5], exclude_episodes=[3])
    assert "may be shifted" in refusal(root, episodes=[1], tolerance_s=1e4 * (abs(change) > 2))
    assert_shows(root, [4], episodes=[4])


def test_corrected_spans_end_the_doubt(root):
    encode(root, *TAKES[:2], JUNK[:5], *TAKES[2:])
    assert "correct its episodes' from_timestamp and to_timestamp" in refusal(root)
    set_spans(root, COUNTED[:-1] + np.r_[0, 0, 5, 5], COUNTED[1:] + np.r_[0, 0, 5, 5])
    assert_shows(root, range(6))


def test_a_tolerance_forgives_two_frames_at_most(root):
    encode(root, *TAKES, JUNK[:2])
    assert "may be shifted" in refusal(root)
    assert_shows(root, range(6), tolerance_s=0.2)


def test_key_frames_show_that_unlisted_episodes_come_last(root):
    join(root, *TAKES, JUNK[:9], JUNK[9:])
    assert_shows(root, range(6))


@pytest.mark.parametrize("offsets", [[0, 50, 50, 50], [50] * 4, [0, 3, 3, 3], [0, 0, -16, -16], [0, 0, 0, 1]])
def test_a_merge_with_wrong_offsets_is_paired_by_counting(root, offsets, notices):
    set_spans(root, COUNTED[:-1] + offsets, COUNTED[1:] + offsets)
    assert assert_shows(root, range(6)) == [
        f"the video of {CAMERA} is now paired with the rows in order, and not by the listed spans"
    ]
    assert len(notices("in order despite the spans")) == 1
    assert_shows(root, [2, 3], episodes=[2, 3])
    assert not assert_shows(root, [4], episodes=[4])
    encode(root, *TAKES, JUNK[:4])
    assert_remedy_leaves(root, [4, 5])


def test_a_lack_that_its_span_explains_loses_one_episode(root):
    measured(root, TAKES[0], TAKES[1][:-3], *TAKES[2:])
    assert_remedy_leaves(root, [0, 2, 3, 4, 5])


def test_episodes_whose_videos_changed_places(root):
    measured(root, TAKES[0], TAKES[3], TAKES[2], TAKES[1])
    assert_remedy_leaves(root, [0, 4, 5])


def test_one_flag_gets_round_the_faults_of_two_cameras(root):
    measured(root, TAKES[0][:3], *TAKES[1:])
    encode(root, TRUTH[4][WRIST], TRUTH[5][WRIST][1:], camera=WRIST, number=1)
    assert_remedy_leaves(root, [1, 2, 3])


def test_a_camera_in_doubt_everywhere_is_dropped_only_if_another_is_left(root):
    for number in (0, 1):
        encode(root, JUNK[:-1], number=number)
    assert pasted(refusal(root)) == {"drop_features": [CAMERA]}
    assert_remedy_leaves(root, range(6))
    assert " --dataset" not in refusal(root, drop_features=[WRIST])


def test_one_file_of_another_size_is_not_blamed_on_the_declaration(root):
    encode(root, *(take[:, :8] for take in TAKES))
    assert "Correct info.json" not in refusal(root)
    assert_remedy_leaves(root, [4, 5])


def test_episodes_that_were_never_encoded(root):
    file_of(root, number=1).unlink()
    for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp"):
        column = f"videos/{CAMERA}/{name}"
        set_column(root, column, lambda t, c=column: [*t[c].to_pylist()[:4], None, None], V3_EPISODES)
    assert f"episodes 4, 5 have no video of {CAMERA}" in refusal(root)
    assert_remedy_leaves(root, range(4))


def test_an_edit_list_hides_frames_from_the_count(root):
    encode(root, JUNK[:3], *TAKES, JUNK[:6])
    set_edits(file_of(root), [(0.3, 3.5)])
    assert_shows(root, range(6))
    encode(root, *TAKES)
    set_edits(file_of(root), [(0, 3.1)])
    assert_remedy_leaves(root, [4, 5])


@pytest.mark.parametrize("name", ["upside_down", "clockwise"])
def test_a_turned_camera_has_the_shape_in_which_it_is_shown(root, name):
    matrix, turn = MATRICES[name]
    for number in (0, 1):
        set_matrix(file_of(root, number=number), matrix)
    if name == "clockwise":
        assert re.search(r"shape \[24, 16, 3\] once they are turned.*Correct info.json", refusal(root))
        with edit_info(root) as info:
            info["features"][CAMERA]["shape"] = [24, 16, 3]
    turned = [episode | {CAMERA: turn(episode[CAMERA])} for episode in TRUTH]
    assert assert_shows(root, range(6), turned) == [TURNED]


def test_images_are_turned_as_their_exif_says(png):
    def upside_down(cell):
        image, exif = Image.open(io.BytesIO(cell["bytes"])).rotate(180), Image.Exif()
        exif[ExifTags.Base.Orientation] = 3
        image.save(content := io.BytesIO(), "PNG", exif=exif)
        return cell | {"bytes": content.getvalue()}

    set_column(png, CAMERA, lambda table: list(map(upside_down, table[CAMERA].to_pylist())))
    assert assert_shows(png, range(3), EPISODES) == [TURNED]


def test_a_take_as_long_as_another_episode_is_still_a_take(root):
    measured(root, np.concatenate([TAKES[0], JUNK[:4]]), *TAKES[1:3], np.concatenate([TAKES[3], JUNK[:5]]))
    assert_shows(root, range(6))


def test_a_tail_in_a_file_of_its_own(v2, notices):
    write_video(
        video_file(v2, 1), np.concatenate([EPISODES[1][CAMERA], EPISODES[0][CAMERA]]), FPS, lossless()
    )
    assert_shows(v2, range(3), EPISODES)
    assert len(notices("abandoned take")) == 1


@pytest.mark.parametrize("flags", [{}, {"exclude_episodes": [2]}, {"tolerance_s": 9}])
def test_another_episodes_file_is_no_tail(v2, flags):
    shutil.copy(video_file(v2, 2), video_file(v2, 0))
    assert "may be those of episode 2" in refusal(v2, **flags)
    write_video(video_file(v2, 2), EPISODES[0][CAMERA], FPS, lossless())
    assert_remedy_leaves(v2, [1], EPISODES, **flags)


def test_a_stretched_video_is_no_tail(v2):
    rewrite_videos(v2, lambda frames: frames.repeat(3, axis=0))
    for episodes in (None, [1]):
        assert "every episode has 3 frames for each row" in refusal(v2, episodes=episodes)


def test_a_tolerance_is_advised_only_where_it_changes_no_pair(v2):
    rewrite_videos(v2, lambda frames: frames[[*range(len(frames)), 0]])
    set_column(v2, "timestamp", lambda table: table["frame_index"].to_numpy() / FPS + 0.04)
    assert_shows(v2, range(3), EPISODES, tolerance_s=float(re.search(r"--tolerance_s=(\S+)", refusal(v2))[1]))
    set_column(v2, "timestamp", lambda table: table["frame_index"].to_numpy() / FPS * 1.07)
    assert "--tolerance_s" not in refusal(v2)


def test_a_damaged_frame_costs_only_its_episode(root):
    join(root, *TAKES)
    with av.open(str(file_of(root))) as container:
        packet = list(container.demux())[COUNTED[2]]
    with file_of(root).open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    with pytest.raises(UserError, match=r"\(episode 2\) is damaged") as raised:
        assert_shows(root, range(6))
    assert_shows(root, [0, 1, 3, 4, 5], **pasted(str(raised.value)))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    fps=st.sampled_from([10, 30, 30000 / 1001]),
    episodes=st.lists(st.tuples(st.integers(5, 40), st.sampled_from([0, 0, 3, 17])), min_size=2, max_size=6),
    place=st.integers(0, 5),
    unlisted=st.integers(-4, 30),
    offset=st.integers(-40, 300),
    is_offset=st.booleans(),
)
def test_no_single_fault_pairs_a_row_with_another_frame(fps, episodes, place, unlisted, offset, is_offset):
    """Episodes have tails. From one of them on, either the frames or the spans are out of place."""
    rows, tails = np.array(episodes).T
    listed = (rows + tails).cumsum() - rows - tails
    later = np.arange(len(rows)) >= max(place % len(rows), unlisted < 0 or offset < 0)
    true, listed = (listed, listed + later * offset) if is_offset else (listed + later * unlisted, listed)
    total = true[-1] + rows[-1] + tails[-1]
    spans = [
        Span("", first / fps, end / fps) for first, end in zip(listed, listed + rows + tails, strict=True)
    ]
    timeline = Timeline(
        np.arange(total) / fps, np.arange(0, total, 2), list(zip(spans, rows, strict=True)), fps, 1e-4
    )
    assert not (timeline.doubted.any() and np.array_equal(true, listed))
    for number in np.flatnonzero(~timeline.doubted):
        frames, _ = timeline.match(number, np.arange(rows[number]) / fps)
        assert frames.tolist() == list(range(true[number], true[number] + rows[number]))
