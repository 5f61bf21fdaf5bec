"""Frames as the decoder gives them: planes of Y, U and V, which take half the bytes of RGB.

FFmpeg's arithmetic for turning them into RGB differs with its version and with the processor. So we have none
of our own: the host calls FFmpeg, and a device looks colours up in a table that FFmpeg has filled.
"""

import threading
from dataclasses import dataclass, replace
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

# By default newer PyAV converts colours on a pool of threads, and older takes all video for BT.601.
_CONVERSION: dict[str, Any] = (
    {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {"dst_colorspace": "ITU601"}
)
_AT_ONCE_BYTES = 2**18
"""Small frames are converted as one tall picture of this size, which stays in the processor's cache."""

_thread = threading.local()


def convert(reformatter: VideoReformatter, picture: av.VideoFrame) -> np.ndarray:
    """uint8 (H, W, 3)."""
    rgb = reformatter.reformat(picture, format="rgb24", src_color_range=picture.color_range, **_CONVERSION)
    return rgb.to_ndarray()


@dataclass(frozen=True)
class Planes:
    """A frame is a row of bytes: Y for each pixel, then U and then V for each block of 2×2."""

    pixel_format: str
    height: int
    width: int
    colorspace: int
    color_range: int

    @staticmethod
    def of(picture: av.VideoFrame) -> "Planes | None":
        name, height, width = picture.format.name, picture.height, picture.width
        # Older PyAV rounds the height of a frame that it makes from an array down to a multiple of 4.
        if name not in ("yuv420p", "yuvj420p") or height % 4 or width % 2 or picture.interlaced_frame:
            return None
        return Planes(name, height, width, picture.colorspace, picture.color_range)

    @property
    def size(self) -> int:
        return self.height * self.width * 3 // 2

    @property
    def at_once(self) -> int:
        """How many frames are best converted together."""
        return max(1, _AT_ONCE_BYTES // self.size)

    def copy(self, picture: av.VideoFrame) -> np.ndarray:
        row = np.empty(self.size, np.uint8)
        for target, source in zip(self._split(row[None]), _views(picture), strict=True):
            target.reshape(source.shape)[:] = source
        return row

    def to_rgb(self, rows: np.ndarray, out: np.ndarray) -> None:
        """From (N, size) into (N, H, W, 3)."""
        reformatters = vars(_thread).setdefault("reformatters", {})
        reformatter = reformatters.get(self) or reformatters.setdefault(self, VideoReformatter())
        for first in range(0, len(rows), self.at_once):
            tall = part = rows[first : first + self.at_once]
            if len(part) > 1:
                tall = np.empty(part.size, np.uint8)
                for target, source in zip(self._split(tall[None]), self._split(part), strict=True):
                    target.reshape(source.shape)[:] = source
            picture = av.VideoFrame.from_numpy_buffer(tall.reshape(-1, self.width), self.pixel_format)
            picture.colorspace, picture.color_range = self.colorspace, self.color_range
            out[first : first + len(part)] = convert(reformatter, picture).reshape(-1, *out.shape[1:])

    def is_exact(self, picture: av.VideoFrame) -> bool:
        """Whether `to_rgb` gives what converting such a picture does. This one is overwritten with noise."""
        if Planes.of(picture) != self:
            return False
        picture.make_writable()
        rows, wanted = self._noise(), []
        for row in rows:
            for target, source in zip(_views(picture), self._split(row[None]), strict=True):
                target[:] = source.reshape(target.shape)
            wanted.append(convert(VideoReformatter(), picture))
        return all(np.array_equal(self._converted(rows[:count]), wanted[:count]) for count in {1, len(rows)})

    def colour_table(self) -> np.ndarray | None:
        """uint8 (2**24, 3): the colour at U << 16 | V << 8 | Y. None if a pixel depends on its neighbours."""
        rows = np.empty((256, 256, 384), np.uint8)  # for each U and V, a frame with every Y
        values = np.arange(256)
        rows[..., :256], rows[..., 256:320], rows[..., 320:] = values, values[:, None, None], values[:, None]
        table = replace(self, height=4, width=64)._converted(rows.reshape(-1, 384)).reshape(-1, 3)

        noise = self._noise()
        y, u, v = (
            plane.reshape(-1, side, self.width // 2, side).astype(np.int32)
            for plane, side in zip(self._split(noise), (2, 1, 1), strict=True)
        )
        looked_up = table.take(u << 16 | v << 8 | y, axis=0)
        return table if np.array_equal(looked_up.ravel(), self._converted(noise).ravel()) else None

    def _converted(self, rows: np.ndarray) -> np.ndarray:
        self.to_rgb(rows, out := np.empty((len(rows), self.height, self.width, 3), np.uint8))
        return out

    def _noise(self) -> np.ndarray:
        count = min(self.at_once, 2)
        return np.frombuffer(np.random.default_rng(0).bytes(count * self.size), np.uint8).reshape(count, -1)

    @staticmethod
    def _split(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sixth = rows.shape[1] // 6
        return rows[:, : 4 * sixth], rows[:, 4 * sixth : 5 * sixth], rows[:, 5 * sixth :]


def _views(picture: av.VideoFrame) -> list[np.ndarray]:
    planes: Any = picture.planes
    return [np.frombuffer(each, np.uint8).reshape(each.height, -1)[:, : each.width] for each in planes]
