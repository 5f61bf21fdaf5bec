"""Videos of every kind that we read, and changes to what their containers say about showing them."""

import struct

import numpy as np

from paceline.data.lerobot.writer import Encoding
from tests.data.support import b_frames, remux
from tests.data.synthetic import make_frames, write_video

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
    "intra_refresh": (Encoding(options={"g": "6", "intra-refresh": "1", "tune": "zerolatency"}), {}),
    "intra_refresh_b_frames": (b_frames("5", ":intra-refresh=1"), {}),
    "mpeg4": (Encoding("mpeg4", options={"g": "12"}), {}),
    "vp9": (Encoding("libvpx-vp9", options={"g": "8", "deadline": "realtime"}), {}),
    "with_audio": (b_frames(), {"audio": True, "movflags": "faststart"}),
    "negative_delays": (b_frames(), {"movflags": "negative_cts_offsets"}),
    "no_edit_list": (b_frames(), {"use_editlist": "0"}),
    "fragmented": (b_frames(), {"movflags": "frag_keyframe+empty_moov"}),
    "matroska": (b_frames(), {"container": "matroska"}),
}
MATRICES = {  # the four numbers that matter, and what they do to frames (T, H, W, 3)
    "upright": ((1, 0, 0, 1), lambda frames: frames),
    "clockwise": ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
    "upside_down": ((-1, 0, 0, -1), lambda frames: frames[:, ::-1, ::-1]),
    "anticlockwise": ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
    "mirrored": ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    "mirrored_vertically": ((1, 0, 0, -1), lambda frames: frames[:, ::-1]),
    "mirrored_diagonally": ((0, 1, 1, 0), lambda frames: frames.swapaxes(1, 2)),
    "mirrored_antidiagonally": ((0, -1, -1, 0), lambda frames: frames.swapaxes(1, 2)[:, ::-1, ::-1]),
}
EDITS = {  # (first second, duration) of each part at 10 fps, where None is a pause; and the frames shown
    "end": ([(0, 2.1)], np.r_[:21]),
    "start": ([(0.7, 2.6)], np.r_[7:33]),
    "both": ([(1.1, 0.8)], np.r_[11:19]),
    "pause": ([(None, 0.5), (0.3, 1.4)], np.r_[3:17]),
    "splice": ([(0.1, 0.6), (2.1, 0.8)], np.r_[1:7, 21:29]),
}


def write_kind(folder, kind, fps=10):
    encoding, container = KINDS[kind]
    write_video(path := folder / f"{kind}.mp4", FRAMES, fps, encoding)
    if container:
        remux(path, **container)
    return path


def set_matrix(path, matrix):
    content = bytearray(path.read_bytes())
    a, b, c, d = (round(number * 2**16) for number in matrix)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)


def set_edits(path, edits):
    """In a file whose index comes last, and has one edit."""
    content = bytearray(path.read_bytes())
    box = content.rindex(b"elst")
    (delay,) = struct.unpack_from(">i", content, box + 16)
    movie_scale, scale = (
        struct.unpack_from(">I", content, content.rindex(k) + 16)[0] for k in (b"mvhd", b"mdhd")
    )
    entries = b"".join(
        struct.pack(
            ">Iii", round(seconds * movie_scale), -1 if first is None else delay + round(first * scale), 2**16
        )
        for first, seconds in edits
    )
    content[box + 8 : box + 24] = struct.pack(">I", len(edits)) + entries
    for kind in (b"moov", b"trak", b"edts", b"elst"):
        at = content.rindex(kind) - 4
        struct.pack_into(">I", content, at, struct.unpack_from(">I", content, at)[0] + len(entries) - 12)
    path.write_bytes(content)
