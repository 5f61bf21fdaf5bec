"""Frames that are kept as planes against those that are converted at once."""

from unittest import mock

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import VideoReformatter
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paceline.data.cache.colours import DeviceColours
from paceline.data.lerobot.writer import Encoding
from paceline.data.media import planes as module
from paceline.data.media.planes import Planes, convert
from paceline.data.media.video import open_video
from tests.data.support import shared
from tests.data.synthetic import write_video
from tests.data.videos import FRAMES, MATRICES, set_matrix

CPU = torch.device("cpu")
SLOW = pytest.mark.slow
ENCODINGS = {
    "h264": Encoding(),
    "av1": Encoding("libsvtav1", options={"g": "2", "preset": "12"}),
    "bt709": Encoding(options={"x264-params": "colormatrix=bt709:colorprim=bt709:transfer=bt709"}),
    "full range": Encoding(pixel_format="yuvj420p"),
}


def on_device(planes, rows):
    return DeviceColours({"top": planes}, CPU)({"top": torch.from_numpy(rows)})["top"].movedim(-3, -1).numpy()


def assert_planes_give_the_pixels(video, frames):
    planes, wanted = video.exact_planes(), np.stack(list(video.decode(frames)))
    rows = np.stack(list(video.decode(frames, planes)))
    assert rows.nbytes == wanted.nbytes // 2
    planes.to_rgb(rows, on_host := np.empty_like(wanted))
    assert np.array_equal(on_host, wanted) and np.array_equal(on_device(planes, rows), wanted)


@pytest.mark.parametrize("kind", ENCODINGS)
def test_planes_give_the_same_pixels(tmp_path, kind):
    write_video(tmp_path / "a.mp4", FRAMES[:5, :, :64], 10, ENCODINGS[kind])
    assert_planes_give_the_pixels(open_video(tmp_path / "a.mp4")[0], list(range(5)))


@SLOW
@pytest.mark.parametrize("name", ["pusht", "g1_v30", "cr5_v21", "gr1_v20"])
def test_so_do_those_of_real_datasets(name):
    assert_planes_give_the_pixels(open_video(min(shared(name).rglob("*.mp4")))[0], list(range(0, 100, 9)))


@pytest.mark.parametrize(
    ("pixel_format", "colorspace", "color_range"),
    [
        ("yuv420p", 2, 1),
        pytest.param("yuv420p", 1, 1, marks=SLOW),
        pytest.param("yuv420p", 9, 2, marks=SLOW),
        pytest.param("yuvj420p", 5, 2, marks=SLOW),
    ],
)
def test_every_colour_is_the_converters(pixel_format, colorspace, color_range):
    """All 2**24 of them, shuffled, so that each has other neighbours than when the table was made."""
    blocks = np.random.default_rng(0).permutation(2**22).reshape(2048, 1, 2048, 1)
    y = ((blocks >> 16) + np.array([[0, 64], [128, 192]])[:, None]).astype(np.uint8)
    row = np.concatenate([y.ravel(), *((blocks >> bits).astype(np.uint8).ravel() for bits in (0, 8))])
    picture = av.VideoFrame.from_numpy_buffer(row.reshape(-1, 4096), pixel_format)
    picture.colorspace, picture.color_range = colorspace, color_range
    with mock.patch.object(Planes, "_noise", lambda _: row[None]):  # which saves making another as large
        assert np.array_equal(on_device(Planes.of(picture), row), convert(VideoReformatter(), picture))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(height=st.integers(1, 20), width=st.integers(1, 70), count=st.integers(1, 70))
def test_planes_that_pass_the_check_are_exact_at_any_size_and_number(height, width, count):
    planes = Planes("yuv420p", 4 * height, 2 * width, 2, 1)
    rows = np.random.default_rng(count).integers(256, size=(count, planes.size), dtype=np.uint8)

    def picture(row):
        frame = av.VideoFrame.from_ndarray(row.reshape(-1, planes.width), "yuv420p")
        frame.colorspace, frame.color_range = planes.colorspace, planes.color_range
        return frame

    assume(planes.is_exact(picture(rows[0].copy())))
    wanted = np.stack([convert(VideoReformatter(), picture(row)) for row in rows])
    planes.to_rgb(rows, got := np.empty_like(wanted))
    assert np.array_equal(got, wanted)


@pytest.mark.parametrize("pixel_format", ["yuv444p", "yuv422p", "yuv420p10le"])
def test_other_formats_are_kept_as_rgb(tmp_path, pixel_format):
    write_video(tmp_path / "a.mp4", FRAMES[:2], 10, Encoding(pixel_format=pixel_format))
    assert open_video(tmp_path / "a.mp4")[0].exact_planes() is None


def test_so_is_a_height_that_older_pyav_would_cut(tmp_path):
    write_video(tmp_path / "a.mp4", FRAMES[:2, :34], 10, Encoding())
    assert open_video(tmp_path / "a.mp4")[0].exact_planes() is None


def test_so_is_video_that_is_turned(tmp_path):
    write_video(tmp_path / "a.mp4", FRAMES[:2], 10, Encoding())
    set_matrix(tmp_path / "a.mp4", MATRICES["upside_down"][0])
    assert open_video(tmp_path / "a.mp4")[0].exact_planes() is None


def test_a_converter_that_mixes_neighbours_is_found_out(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", np.zeros_like(FRAMES[:2]), 10, Encoding())
    video = open_video(tmp_path / "a.mp4")[0]

    def blurring(reformatter, picture):
        pixels = convert(reformatter, picture)
        return pixels // 2 + np.roll(pixels, 1, axis=0) // 2

    monkeypatch.setattr(module, "convert", blurring)
    assert video.exact_planes() is None
    assert not DeviceColours({"top": video.format.planes}, CPU).cameras
