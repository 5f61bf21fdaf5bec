"""Our index and random access against FFmpeg's demuxer and a plain decode from the start."""

import os

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.data import video
from paceline.data.catalog import Span
from paceline.data.findings import Unreadable
from paceline.data.mp4 import read_packets
from paceline.data.timing import Timeline
from paceline.data.writer import Encoding, write_video
from tests.data.support import b_frames, decode_plainly, remux
from tests.data.synthetic import make_frames

seeded = settings(derandomize=True, deadline=None, max_examples=15, database=None)
FRAMES = make_frames(np.random.default_rng(0), 33, (64, 66))
KINDS = {
    "short_gop": (Encoding(), {}),
    "b_frames": (b_frames(), {}),
    "open_gop": (b_frames(more=":open-gop=1"), {}),
    "av1": (Encoding("libsvtav1", options={"g": "8", "preset": "12"}), {}),
    "hevc": (
        Encoding("libx265", options={"preset": "ultrafast", "x265-params": "keyint=8:log-level=none"}),
        {},
    ),
    "mpeg4": (Encoding("mpeg4", options={"g": "12"}), {}),
    "vp9": (Encoding("libvpx-vp9", options={"g": "8", "deadline": "realtime"}), {}),
    "with_audio": (b_frames(), {"audio": True, "movflags": "faststart"}),
    "negative_delays": (b_frames(), {"movflags": "negative_cts_offsets"}),
    "no_edit_list": (b_frames(), {"use_editlist": "0"}),
    "fragmented": (b_frames(), {"movflags": "frag_keyframe+empty_moov"}),
    "matroska": (b_frames(), {"container": "matroska"}),
}


@pytest.fixture(scope="module", params=KINDS)
def recording(request, tmp_path_factory):
    encoding, container = KINDS[request.param]
    path = tmp_path_factory.mktemp("video") / f"{request.param}.mp4"
    write_video(path, FRAMES, 30000 / 1001, encoding)
    if container:
        remux(path, **container)
    return path, decode_plainly(path)


def test_the_index_is_the_demuxers(recording):
    path, _ = recording
    with path.open("rb") as file:
        ours = read_packets(file.fileno())
    if path.stem in ("fragmented", "matroska"):
        assert ours is None
        return
    theirs = video.demux_packets(path)
    for name in ("offsets", "sizes", "seconds", "is_key"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name)


@seeded
@given(st.sets(st.integers(0, len(FRAMES) - 1), min_size=1).map(sorted))
def test_any_frames_are_those_of_a_plain_decode(recording, frames):
    path, plain = recording
    opened, shown, whole = video.open_video(path)
    assert len(shown) == whole == len(FRAMES)
    assert (np.stack(list(opened.decode(frames))) == plain[frames]).all()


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
    listed = [(span, rows), (Span("", span.end, len(shown) / rate), after + 1)]
    timestamps = (np.arange(rows) / fps).astype(np.float32)
    frames, notice = Timeline(shown, listed, fps).match(span, timestamps, 1e-4)
    assert (notice is None) == (multiple == 1)
    assert (frames == before + multiple * np.arange(rows)).all()
