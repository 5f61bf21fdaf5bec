"""Our index and random access against FFmpeg's demuxer and a plain decode from the start."""

import os

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.data.findings import Unreadable
from paceline.data.lerobot.cameras.timing import Timeline
from paceline.data.lerobot.catalog import Span
from paceline.data.lerobot.writer import Encoding
from paceline.data.media import video
from paceline.data.media.mp4 import read_packets
from tests.data.support import decode_plainly
from tests.data.synthetic import write_video
from tests.data.videos import EDITS, FRAMES, KINDS, MATRICES, set_edits, set_matrix, write_kind

seeded = settings(derandomize=True, deadline=None, max_examples=15, database=None)


@pytest.fixture(scope="module", params=KINDS)
def recording(request, tmp_path_factory):
    path = write_kind(tmp_path_factory.mktemp("video"), request.param, 30000 / 1001)
    return path, decode_plainly(path)


def test_the_index_is_the_demuxers(recording):
    path, _ = recording
    with path.open("rb") as file:
        ours = read_packets(file.fileno())
    if path.stem in ("fragmented", "matroska"):
        assert ours is None
        return
    theirs = video.demux_packets(path)
    for name in ("offsets", "sizes", "seconds", "is_key", "is_shown"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name)


@seeded
@given(st.sets(st.integers(0, len(FRAMES) - 1), min_size=1).map(sorted))
def test_any_frames_are_those_of_a_plain_decode(recording, frames):
    path, plain = recording
    opened, shown, whole = video.open_video(path)
    assert len(shown) == whole == len(FRAMES)
    assert (np.stack(list(opened.decode(frames))) == plain[frames]).all()


def assert_any_access_gives(path, wanted):
    opened, shown, whole = video.open_video(path)
    assert len(shown) == len(opened) == whole == len(wanted)
    assert np.array_equal(np.stack(list(opened.decode(list(range(whole))))), wanted)
    for frame in range(whole):
        assert np.array_equal(next(opened.decode([frame])), wanted[frame]), frame


@pytest.mark.parametrize("kind", ["short_gop", "open_gop", "intra_refresh", "hevc", "av1"])
def test_an_edit_list_shows_only_its_frames(tmp_path, kind):
    path = write_kind(tmp_path, kind)
    content, plain = path.read_bytes(), decode_plainly(path)
    for edits, frames in EDITS.values():
        path.write_bytes(content)
        set_edits(path, edits)
        assert_any_access_gives(path, plain[frames])


def test_frames_are_turned_as_the_display_matrix_says(tmp_path):
    path = write_kind(tmp_path, "short_gop")
    plain = decode_plainly(path)
    for matrix, turn in MATRICES.values():
        set_matrix(path, matrix)
        assert_any_access_gives(path, turn(plain))
        assert video.open_video(path)[0].format.size == turn(plain).shape[1:3]


@pytest.mark.parametrize("kind", ["short_gop", "b_frames", "av1"])
@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_lost_packet_gives_no_wrong_frame_and_spoils_only_its_group(tmp_path, kind, filler):
    path = write_kind(tmp_path, kind)
    plain, opened = decode_plainly(path), video.open_video(path)[0]
    with path.open("r+b") as file:
        file.seek(int(opened.offsets[opened.key_packets[1]]))
        file.write(filler * int(opened.sizes[opened.key_packets[1]]))
    for frame in range(len(plain)):
        if opened.key_frames[1] <= frame < opened.key_frames[2]:
            with pytest.raises(Unreadable, match="is damaged"):
                next(opened.decode([frame]))
        else:
            assert np.array_equal(next(opened.decode([frame])), plain[frame])


def test_a_container_that_splits_packets_is_refused(tmp_path):
    write_video(tmp_path / "a.ts", FRAMES, 10, Encoding())
    with pytest.raises(Unreadable, match="is mpegts"):
        video.open_video(tmp_path / "a.ts")


def test_decoders_are_bounded_and_no_file_stays_open(tmp_path):
    for number in range(video.DECODERS_PER_THREAD + 3):
        write_video(tmp_path / f"{number}.mp4", FRAMES[:2, : 16 + 2 * number], 10, Encoding())
        (pixels,) = video.open_video(tmp_path / f"{number}.mp4")[0].decode([1])
        assert len(pixels) == 16 + 2 * number
    assert len(video._idle_decoders()) == video.DECODERS_PER_THREAD
    assert not [file for file in psutil.Process(os.getpid()).open_files() if str(tmp_path) in file.path]


@settings(seeded, max_examples=100)
@given(
    fps=st.sampled_from([5, 10, 30000 / 1001, 30, 50]),
    multiple=st.integers(1, 3),
    before=st.integers(0, 200_000),
    rows=st.integers(1, 300) | st.just(120_000),
    after=st.integers(0, 5),
)
def test_rows_find_their_frames_anywhere_in_a_long_file(fps, multiple, before, rows, after):
    rate = fps * multiple
    shown = np.arange(before + rows * multiple + after) / rate
    span = Span("", before / rate, (before + rows * multiple) / rate)
    listed = [(span, rows), *[(Span("", span.end, len(shown) / rate), after + 1)] * bool(after)]
    timestamps = (np.arange(rows) / fps).astype(np.float32)
    frames, notice = Timeline(shown, np.array([0]), listed, fps, 1e-4).match(0, timestamps)
    assert (notice is None) == (multiple == 1)
    assert (frames == before + multiple * np.arange(rows)).all()
