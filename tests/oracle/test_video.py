"""Our frames against those of FFmpeg's command and of torchcodec, LeRobot's decoder."""

import re
import subprocess

import numpy as np
import pytest

from paceline.data.findings import Unreadable
from paceline.data.lerobot.writer import Encoding
from paceline.data.media.video import open_video
from tests.data.support import decode_plainly
from tests.data.synthetic import write_video
from tests.data.videos import EDITS, FRAMES, KINDS, MATRICES, set_edits, set_matrix, write_kind

pytestmark = pytest.mark.oracle
# Colour conversion rounds differently from one FFmpeg to another. Neighbouring frames differ by over 30.
MEAN_ERROR = 1.5


def ffmpeg(*arguments):
    return subprocess.run(["ffmpeg", "-v", "error", *arguments], check=True, capture_output=True).stdout


def ours(path):
    """Each frame reached alone, as in training."""
    video = open_video(path)[0]
    return np.stack([next(video.decode([frame])) for frame in range(len(video))])


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    assert np.abs(got.astype(int) - wanted).mean(axis=(1, 2, 3)).max() < MEAN_ERROR


def assert_agrees(path, with_torchcodec=True, with_command=True):
    from torchcodec.decoders import VideoDecoder

    got = ours(path)
    if with_command:
        raw = ffmpeg("-i", path, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
        assert_close(got, np.frombuffer(raw, np.uint8).reshape(-1, *got.shape[1:]))
    else:  # FFmpeg 5 shows the AV1 frames that an edit list cuts; the later one in PyAV doesn't
        assert_close(got, decode_plainly(path))
    if with_torchcodec:
        assert_close(got, VideoDecoder(path, dimension_order="NHWC")[:].numpy())


@pytest.mark.parametrize("kind", KINDS)
def test_every_codec_and_container(tmp_path, kind):
    assert_agrees(write_kind(tmp_path, kind))


@pytest.mark.parametrize("kind", ["b_frames", "av1", "hevc", "fragmented"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_display_matrices(tmp_path, kind, matrix):
    set_matrix(path := write_kind(tmp_path, kind), MATRICES[matrix][0])
    assert_agrees(path, with_torchcodec="mirrored" not in matrix)  # which takes a mirror for a rotation


@pytest.mark.parametrize("kind", ["short_gop", "b_frames", "open_gop", "intra_refresh", "av1", "hevc"])
@pytest.mark.parametrize("edit", EDITS)
def test_edit_lists(tmp_path, kind, edit):
    set_edits(path := write_kind(tmp_path, kind), EDITS[edit][0])
    # On FFmpeg 5, torchcodec can't start just before HEVC's open key frames, and shows AV1's spliced-out frames.
    torchcodec_fails = (kind, edit) in {("hevc", "start"), ("hevc", "splice"), ("av1", "splice")}
    assert_agrees(path, with_torchcodec=not torchcodec_fails, with_command=kind != "av1")


@pytest.mark.parametrize("kind", ["short_gop", "b_frames", "open_gop", "av1", "hevc"])
@pytest.mark.parametrize("start", ["0.35", "1.3"])
@pytest.mark.parametrize(
    "options", [[], ["-movflags", "frag_keyframe+delay_moov"]], ids=["plain", "fragmented"]
)
def test_stream_copied_cuts(tmp_path, kind, start, options):
    cut = tmp_path / "cut.mp4"
    ffmpeg("-ss", start, "-i", write_kind(tmp_path, kind), "-t", "1.45", "-c", "copy", *options, cut)
    # torchcodec counts the frames that refer to what was cut off, and raises at them.
    torchcodec_fails = options and start == "1.3" and kind in ("open_gop", "hevc")
    assert_agrees(cut, with_torchcodec=not torchcodec_fails, with_command=kind != "av1")


@pytest.mark.parametrize("fault", ["is mpegts", "45 degrees"])
def test_the_printed_command_gives_a_video_that_is_read(tmp_path, fault):
    old, new = tmp_path / ("old.ts" if fault == "is mpegts" else "old.mp4"), tmp_path / "new.mp4"
    write_video(old, FRAMES, 10, Encoding())
    if old.suffix == ".mp4":
        set_matrix(old, np.array([1, 1, -1, 1]) / 2**0.5)
    with pytest.raises(Unreadable, match=fault) as raised:
        open_video(old)
    words = re.search(r"`ffmpeg (.*)`", raised.value.remedy)[1].split()
    ffmpeg(*({"OLD": old, "NEW.mp4": new}.get(word, word) for word in words))
    centres = ours(new)[:, 30:34, 31:35].mean(axis=(1, 2))
    distances = np.abs(centres[:, None] - FRAMES[:, 30:34, 31:35].mean(axis=(1, 2))).sum(axis=2)
    assert distances.argmin(axis=1).tolist() == list(range(len(FRAMES)))
