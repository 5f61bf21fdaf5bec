"""Random access to video frames.

Packets are read straight from their place in the file and fed to a decoder that belongs to no file. So
no file stays open, and a frame costs the same whether a dataset has one video or ten thousand.
"""

import bisect
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from paceline.data.files import opened
from paceline.data.findings import Unreadable
from paceline.data.mp4 import Packets, read_packets

DECODERS_PER_THREAD = 4
_MOST_FRAMING_BYTES = 64
# By default newer PyAV converts colours on a pool of threads, and older takes all video for BT.601.
_CONVERSION: dict[str, Any] = (
    {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {"dst_colorspace": "ITU601"}
)

_formats: dict[bytes, "Format"] = {}
_thread = threading.local()


@dataclass(frozen=True)
class Format:
    codec: str
    extradata: bytes | None
    height: int
    width: int
    colorspace: int
    color_range: int


@dataclass(frozen=True, slots=True)
class Video:
    """Packets are numbered in decoding order, and frames in the order in which they are shown."""

    path: Path
    format: Format
    offsets: np.ndarray
    sizes: np.ndarray
    frame_of_packet: np.ndarray | None
    """None where the two orders are the same."""
    key_packets: np.ndarray
    key_frames: np.ndarray

    def decode(self, frames: list[int]) -> Iterator[np.ndarray]:
        """uint8 pixels (H, W, 3) for each of these distinct, ascending frames."""
        decoder = _take_decoder(self.format)
        with opened(self.path) as descriptor:
            stream: Iterator[av.VideoFrame] = iter(())
            fed = [-1]
            for frame in frames:
                start = self.key_packets.item(max(bisect.bisect_right(self.key_frames.data, frame) - 1, 0))
                if start > fed[0] + 1 or fed[0] < 0:
                    stream = self._stream(descriptor, decoder, start, fed)
                try:
                    picture = next((p for p in stream if p.pts is not None and p.pts >= frame), None)
                except av.FFmpegError:
                    picture = None
                if picture is None or picture.pts != frame or picture.is_corrupt:
                    raise Unreadable("damaged_video", f"is damaged: its frame {frame} can't be decoded")
                yield decoder.to_rgb(picture)
        _return_decoder(self.format, decoder)

    def _stream(
        self, descriptor: int, decoder: "_Decoder", start: int, fed: list[int]
    ) -> Iterator[av.VideoFrame]:
        """Decode from a key packet on, keeping the number of the last packet in `fed`."""
        decoder.context.flush_buffers()
        for number in range(start, len(self.sizes)):
            packet = av.Packet(int(self.sizes[number]))
            if os.preadv(descriptor, [packet], int(self.offsets[number])) != packet.size:
                raise Unreadable("truncated_file", "is truncated")
            packet.pts = number if self.frame_of_packet is None else int(self.frame_of_packet[number])
            fed[0] = number
            yield from decoder.context.decode(packet)
        yield from decoder.context.decode(None)


def open_video(path: Path) -> tuple[Video, np.ndarray, int]:
    """The video, the second at which each frame is shown, and how many frames the file really holds."""
    try:
        with opened(path) as descriptor:
            packets = read_packets(descriptor) or demux_packets(path)
            length = os.fstat(descriptor).st_size
        if not packets.is_key.any():
            raise Unreadable("damaged_video", "holds no frames")
        stream_format = _formats.get(packets.description or b"") or _probe(path)
    except av.FFmpegError as error:
        raise Unreadable("damaged_video", f"is truncated, or isn't a video ({error.strerror})") from None
    if packets.description:
        _formats[packets.description] = stream_format

    order = packets.seconds.argsort(kind="stable")
    frame_of_packet = order.argsort().astype(np.int32)
    key_packets = np.flatnonzero(packets.is_key).astype(np.int32)
    reordered = (order[1:] < order[:-1]).any()
    video = Video(
        path,
        stream_format,
        packets.offsets.astype(np.min_scalar_type(packets.offsets.max())),
        packets.sizes.astype(np.int32),
        frame_of_packet if reordered else None,
        key_packets,
        frame_of_packet[key_packets] if reordered else key_packets,
    )
    lost = np.flatnonzero(packets.offsets + packets.sizes > length)
    whole = int(frame_of_packet[lost[0] :].min()) if len(lost) else len(order)
    return video, packets.seconds[order], whole


def demux_packets(path: Path) -> Packets:
    """The slow way, for any container that stores each packet in one piece."""
    found = []
    with (
        av.open(str(path)) as container,
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        for packet in container.demux(_video_stream(container)):
            if not packet.size:
                continue
            near = packet.pos or 0
            offset = content.find(bytes(packet), near, near + packet.size + _MOST_FRAMING_BYTES)
            if offset < 0 or packet.pts is None:
                raise Unreadable(
                    "unsupported_video",
                    f"is {container.format.name}, in which frames can't be looked up",
                    "Convert it to MP4 with ffmpeg",
                )
            seconds = float(packet.pts * packet.time_base)
            found.append((offset, packet.size, seconds, packet.is_keyframe))
    table = np.array(found, dtype=np.float64).reshape(-1, 4).T
    return Packets(table[0].astype(np.int64), table[1].astype(np.int64), table[2], table[3] > 0, None)


def _video_stream(container: Any) -> Any:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise Unreadable("damaged_video", "has no video stream that FFmpeg can decode")
    return container.streams.video[0]


def _probe(path: Path) -> Format:
    with av.open(str(path)) as container:
        found = _video_stream(container).codec_context
        return Format(
            found.name, found.extradata, found.height, found.width, found.colorspace, found.color_range
        )


class _Decoder:
    def __init__(self, stream_format: Format) -> None:
        self.context: Any = av.CodecContext.create(stream_format.codec, "r")
        for name in ("extradata", "height", "width", "colorspace", "color_range"):
            setattr(self.context, name, getattr(stream_format, name))
        # Loader threads fill the cores already, and a threaded decoder reads far past the frame asked for.
        self.context.thread_count = 1
        self._reformatter = VideoReformatter()

    def to_rgb(self, picture: av.VideoFrame) -> np.ndarray:
        return self._reformatter.reformat(
            picture, format="rgb24", src_color_range=picture.color_range, **_CONVERSION
        ).to_ndarray()


def _idle_decoders() -> OrderedDict[Format, _Decoder]:
    return vars(_thread).setdefault("idle", OrderedDict())


def _take_decoder(stream_format: Format) -> _Decoder:
    return _idle_decoders().pop(stream_format, None) or _Decoder(stream_format)


def _return_decoder(stream_format: Format, decoder: _Decoder) -> None:
    idle = _idle_decoders()
    idle[stream_format] = decoder
    if len(idle) > DECODERS_PER_THREAD:
        idle.popitem(last=False)
