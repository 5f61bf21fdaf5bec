"""Random access to video frames.

Packets are read straight from their place in the file and fed to a decoder that belongs to no file. So
no file stays open, and a frame costs the same whether a dataset has one video or ten thousand.
"""

import bisect
import itertools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from paceline.data.findings import Unreadable
from paceline.data.media.mp4 import Packets, read_packets
from paceline.data.media.planes import Planes, convert
from paceline.data.storage.files import opened

DECODERS_PER_THREAD = 4
_MOST_FRAMING_BYTES = 64
_MOST_PROBED_PACKETS = 1000
_MOST_KEYS_BACK = 16
_ENCODE_AGAIN = "Replace it with the result of `ffmpeg -i OLD -fps_mode passthrough -g 2 -crf 18 NEW.mp4`"
_PIXELS_PER_BYTE = 100
"""Reconstructing this many pixels takes about as long as parsing one byte of a packet."""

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
    orientation: tuple[bool, bool, bool]
    """Whether stored frames are transposed to be shown, then flipped upside down, and then left to right."""
    planes: Planes | None
    """Those of the first frame, if it is shown as it is stored."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width as shown."""
        return (self.width, self.height) if self.orientation[0] else (self.height, self.width)


@dataclass(frozen=True, slots=True)
class Video:
    """Packets are numbered in decoding order, and frames in the order in which they are shown."""

    path: Path
    format: Format
    offsets: np.ndarray
    sizes: np.ndarray
    frame_of_packet: np.ndarray | None
    """-1 for a packet that isn't shown. None where the two orders are the same."""
    key_packets: np.ndarray
    key_frames: np.ndarray
    """The first frame that is shown from each key packet on."""
    is_spliced: bool
    """Whether an edit list hides frames other than the first ones."""

    def __len__(self) -> int:
        return len(self.sizes) if self.frame_of_packet is None else int(self.frame_of_packet.max()) + 1

    def decode(self, frames: list[int], planes: Planes | None = None) -> Iterator[np.ndarray]:
        """uint8 pixels (H, W, 3) for each of these distinct, ascending frames, or a row if it has these `planes`."""
        for decoder, picture in self._pictures(frames):
            yield planes.copy(picture) if planes and Planes.of(picture) == planes else decoder.to_rgb(picture)

    def exact_planes(self) -> Planes | None:
        """Its planes, if its frames can be kept as those and give the same pixels later."""
        if planes := self.format.planes:
            with suppress(Unreadable):
                ((_, picture),) = self._pictures([0])
                return planes if planes.is_exact(picture) else None
        return None

    def group_of(self, frame: int) -> tuple[int, int]:
        """The first and the end frame of its group of pictures, which one pass of the decoder gives."""
        after = bisect.bisect_right(keys := self.key_frames.data, frame)
        return keys[after - 1] if after else 0, keys[after] if after < len(keys) else len(self.sizes)

    def cost(self, frames: np.ndarray) -> float:
        """About what it takes to reach one of these frames at random, in bytes of packets parsed."""
        first, last = (max(bisect.bisect_right(self.key_frames.data, frames.item(n)) - 1, 0) for n in (0, -1))
        keys = self.key_packets[first : max(first, last) + 2].tolist()
        if last + 1 == len(self.key_packets) or len(keys) == 1:
            keys.append(len(self.sizes))
        groups, count = len(keys) - 1, keys[-1] - keys[0]
        size, of_keys = int(self.sizes[keys[0] : keys[-1]].sum()), int(self.sizes[keys[:-1]].sum())
        # Always the key frame, and on average half of the others.
        per_frame = self.format.height * self.format.width / _PIXELS_PER_BYTE
        return (size + of_keys + (count + groups) * per_frame) / (2 * groups)

    def _pictures(self, frames: list[int]) -> Iterator[tuple["_Decoder", av.VideoFrame]]:
        decoder = _idle_decoders().pop(self.format, None) or _Decoder(self.format)
        with opened(self.path) as descriptor:
            stream: Iterator[av.VideoFrame] = iter(())
            fed = [-1]
            for frame in frames:
                key = max(bisect.bisect_right(self.key_frames.data, frame) - 1, 0)
                picture, back = None, 0
                if fed[0] >= 0 and self.key_packets.item(key) <= fed[0] + 1:
                    picture = _reach(stream, frame)
                # With intra refresh, the picture is whole only some frames after a key packet, and the
                # decoder gives none before that.
                while picture is None and back <= min(key, _MOST_KEYS_BACK):
                    stream = _intact(
                        self._stream(descriptor, decoder, self.key_packets.item(key - back), fed)
                    )
                    picture, back = _reach(stream, frame), back + 1
                if picture is None:
                    raise Unreadable("damaged_video", f"is damaged: its frame {frame} can't be decoded")
                yield decoder, picture
        _return_decoder(self.format, decoder)

    def _stream(
        self, descriptor: int, decoder: "_Decoder", start: int, fed: list[int]
    ) -> Iterator[av.VideoFrame]:
        """Decode from a key packet up to any damage, keeping the number of the last packet in `fed`."""
        decoder.context.flush_buffers()
        failed = None
        for number in range(start, len(self.sizes)):
            packet = av.Packet(int(self.sizes[number]))
            if os.preadv(descriptor, [packet], int(self.offsets[number])) != packet.size:
                break
            packet.pts = number if self.frame_of_packet is None else int(self.frame_of_packet[number])
            fed[0] = number
            try:
                yield from decoder.context.decode(packet)
            except av.FFmpegError:
                failed = packet.pts
                break
        # The decoder still holds frames from before the damage, which may end a sound episode.
        with suppress(av.FFmpegError):
            yield from (picture for picture in decoder.context.decode(None) if picture.pts != failed)


def _intact(stream: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """The frames that are shown, without those that may have been predicted from a lost or corrupt one."""
    previous, is_spoiled = None, False
    for picture in stream:
        is_spoiled = picture.is_corrupt or (is_spoiled and not picture.key_frame)
        if picture.pts is not None and picture.pts >= 0:
            is_spoiled |= previous not in (None, picture.pts - 1) and not picture.key_frame
            previous = picture.pts
            if not is_spoiled:
                yield picture


def _reach(stream: Iterator[av.VideoFrame], frame: int) -> av.VideoFrame | None:
    picture = next((picture for picture in stream if (picture.pts or 0) >= frame), None)
    return picture if picture is not None and picture.pts == frame else None


def open_video(path: Path) -> tuple[Video, np.ndarray, int]:
    """The video, the second at which each frame is shown, and how many frames the file really holds."""
    try:
        with opened(path) as descriptor:
            packets = read_packets(descriptor) or demux_packets(path)
            length = os.fstat(descriptor).st_size
        if not packets.is_key.any():
            raise Unreadable("damaged_video", "holds no frames")
        # A cut leaves frames at the start that refer to what was cut off. FFmpeg drops them too.
        is_shown = packets.is_shown & (packets.seconds >= packets.seconds[packets.is_key].min())
        if not is_shown.any():
            raise Unreadable("damaged_video", "shows no frames")
        stream_format = _formats.get(packets.description or b"") or _probe(path)
    except av.FFmpegError as error:
        raise Unreadable("damaged_video", f"is truncated, or isn't a video ({error.strerror})") from None
    if packets.description:
        _formats[packets.description] = stream_format

    shown = np.flatnonzero(is_shown)
    order = shown[packets.seconds[shown].argsort(kind="stable")]
    seconds, numbers = packets.seconds[order], np.arange(len(order))
    frame_of_packet = np.full(len(packets.sizes), -1, np.int32)
    frame_of_packet[order] = numbers
    first_from = _least_from(np.where(is_shown, frame_of_packet, len(order)))
    key_packets = np.flatnonzero(packets.is_key)
    # In an open group of pictures, frames that are shown before the key frame need the group before.
    key_frames = np.maximum(first_from[key_packets], seconds.searchsorted(packets.seconds[key_packets]))
    video = Video(
        path,
        stream_format,
        packets.offsets.astype(np.min_scalar_type(packets.offsets.max())),
        packets.sizes.astype(np.int32),
        None if np.array_equal(frame_of_packet, numbers) else frame_of_packet,
        key_packets.astype(np.int32),
        _least_from(key_frames).astype(np.int32),
        is_spliced=bool((packets.seconds[~is_shown] >= seconds[0]).any()),
    )
    lost = np.flatnonzero(packets.offsets + packets.sizes > length)
    return video, seconds, int(first_from[lost[0]]) if len(lost) else len(order)


def _least_from(values: np.ndarray) -> np.ndarray:
    return np.minimum.accumulate(values[::-1])[::-1]


def demux_packets(path: Path) -> Packets:
    """The slow way, for any container that stores each packet in one piece."""
    found = []
    with av.open(str(path)) as container, opened(path) as descriptor:
        for packet in container.demux(_video_stream(container)):
            if not packet.size:
                continue
            near = packet.pos or 0
            framing = os.pread(descriptor, packet.size + _MOST_FRAMING_BYTES, near).find(bytes(packet))
            if framing < 0 or packet.pts is None:
                problem = f"is {container.format.name}, in which frames can't be looked up"
                raise Unreadable("unsupported_video", problem, _ENCODE_AGAIN)
            seconds = float(packet.pts * packet.time_base)
            found.append((near + framing, packet.size, seconds, packet.is_keyframe, packet.is_discard))
    offsets, sizes, times, keys, cut = np.array(found, dtype=np.float64).reshape(-1, 5).T
    return Packets(offsets.astype(np.int64), sizes.astype(np.int64), times, keys > 0, cut == 0, None)


def _video_stream(container: Any) -> Any:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise Unreadable("damaged_video", "has no video stream that FFmpeg can decode")
    return container.streams.video[0]


def _probe(path: Path) -> Format:
    with av.open(str(path)) as container:
        stream = _video_stream(container)
        found = stream.codec_context
        stored = found.name, found.extradata, found.height, found.width, found.colorspace, found.color_range
        found.thread_count = 1
        # PyAV shows a stream's display matrix only on its decoded frames.
        for packet in itertools.islice(container.demux(stream), _MOST_PROBED_PACKETS):
            with suppress(av.FFmpegError):  # one damaged frame mustn't condemn the whole file
                for picture in packet.decode():
                    turns = _orientation(picture)
                    return Format(*stored, turns, None if any(turns) else Planes.of(picture))
    raise Unreadable("damaged_video", "is damaged: its first frames can't be decoded")


def _orientation(picture: av.VideoFrame) -> tuple[bool, bool, bool]:
    matrix: Any = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    degrees = math.degrees(math.atan2(b, a))
    if abs(math.remainder(degrees, 90)) > 1:
        problem = f"is to be turned by {degrees:.0f} degrees, and only right angles are read"
        raise Unreadable("unsupported_video", problem, _ENCODE_AGAIN)
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


class _Decoder:
    def __init__(self, stream_format: Format) -> None:
        self.context: Any = av.CodecContext.create(stream_format.codec, "r")
        for name in ("extradata", "height", "width", "colorspace", "color_range"):
            setattr(self.context, name, getattr(stream_format, name))
        # Loader threads fill the cores already, and a threaded decoder reads far past the frame asked for.
        self.context.thread_count = 1
        self._reformatter, self._orientation = VideoReformatter(), stream_format.orientation

    def to_rgb(self, picture: av.VideoFrame) -> np.ndarray:
        pixels = convert(self._reformatter, picture)
        if not any(self._orientation):
            return pixels
        transposed, *flipped = self._orientation
        axes = tuple(axis for axis in (0, 1) if flipped[axis])
        return np.ascontiguousarray(np.flip(pixels.swapaxes(0, 1) if transposed else pixels, axes))


def _idle_decoders() -> OrderedDict[Format, _Decoder]:
    return vars(_thread).setdefault("idle", OrderedDict())


def _return_decoder(stream_format: Format, decoder: _Decoder) -> None:
    idle = _idle_decoders()
    idle[stream_format] = decoder
    if len(idle) > DECODERS_PER_THREAD:
        idle.popitem(last=False)
