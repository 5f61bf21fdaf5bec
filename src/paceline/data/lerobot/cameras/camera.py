"""One camera's frames over some episodes, decoded on demand from video or from image columns."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from paceline.data.findings import Unreadable
from paceline.data.lerobot.cameras.clips import Clip, check_size, find_clips
from paceline.data.lerobot.table import Episode
from paceline.data.media.pictures import Pictures, RowGroups
from paceline.data.storage.files import content_mark
from paceline.errors import UserError
from paceline.images import resize

if TYPE_CHECKING:
    from paceline.data.media.planes import Planes

_VERSION = 4  # raise it whenever decoded pixels or the layout of their cache change


class Camera:
    """Its slots number the rows of its episodes, end to end."""

    def __init__(self, key: str, size: tuple[int, ...], episodes: list[Episode], tolerance_s: float) -> None:
        """Faults go to the findings of each episode's source, and such an episode gets no clip."""
        self.key, self.shape = key, (*size, 3)
        self.row_groups = RowGroups()
        by_source = defaultdict(list)
        for episode in episodes:
            by_source[episode.source].append(episode)
        clips = {
            clip.episode: clip
            for source, own in by_source.items()
            for clip in find_clips(source, source.specs[key].columns[0], own, tolerance_s, self.row_groups)
        }
        self.clips = [clips[episode] for episode in episodes if episode in clips]
        self.starts = np.cumsum([0, *(len(clip.frames) for clip in self.clips)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def planes(self) -> "Planes | None":
        """Those that all its videos have, at the size that is read, if they give the same pixels."""
        videos = [clip.media for clip in self.clips if not isinstance(clip.media, Pictures)]
        if len(videos) < len(self.clips) or len({video.format.planes for video in videos}) != 1:
            return None
        return videos[0].exact_planes() if videos[0].format.size == self.shape[:2] else None

    def corrections(self) -> list[str]:
        """How the pixels differ from those stored at the listed places. Each completes "The video is …"."""
        return list(dict.fromkeys(correction for clip in self.clips for correction in clip.corrections))

    def read(self, slots: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """uint8 (len(slots), H, W, 3). Each frame is decoded once, and each clip in one pass."""
        pixels = np.empty((len(slots), *self.shape), np.uint8) if out is None else out
        for owner, rows in self.by_clip(slots).items():
            for place, frame in self.decode(self.clips[owner], rows):
                pixels[place] = frame
        return pixels

    def by_clip(self, slots: np.ndarray) -> dict[int, list[tuple[int, int]]]:
        """The number of a clip -> (place in `slots`, row of the clip)."""
        owners = self.starts.searchsorted(slots, "right") - 1
        wanted: dict[int, list[tuple[int, int]]] = defaultdict(list)
        rows = (slots - self.starts[owners]).tolist()
        for place, (owner, row) in enumerate(zip(owners.tolist(), rows, strict=True)):
            wanted[owner].append((place, row))
        return wanted

    def decode(
        self, clip: Clip, rows: Iterable[tuple[int, int]], planes: "Planes | None" = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Turns (label, row of the clip) into (label, pixels), in the order that is cheapest to decode.

        A frame that has these `planes` is left as a row of them.
        """
        try:
            yield from self.pixels(clip, rows, planes)
        except Unreadable as error:
            findings = clip.episode.source.findings.apart()
            fault = findings.unreadable(error, clip.media.path, [clip.episode.entry.index], self.key)
            raise UserError(
                f"{fault.message} {findings.remedy(fault)}\n`paceline check` finds any other damage."
            ) from None

    def pixels(
        self, clip: Clip, rows: Iterable[tuple[int, int]], planes: "Planes | None" = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """As `decode`, but a fault is left as Unreadable."""
        labels: dict[int, list[int]] = defaultdict(list)
        for label, row in rows:
            labels[clip.frames.item(row)].append(label)
        media, frames = clip.media, sorted(labels)
        declared = clip.episode.source.specs[self.key].columns[0].shape[1:]
        decoded = media.decode(frames) if isinstance(media, Pictures) else media.decode(frames, planes)
        for frame, pixels in zip(frames, decoded, strict=True):
            sized = pixels
            if pixels.ndim > 1:
                check_size(pixels.shape[:2], declared)
                sized = pixels if pixels.shape == self.shape else resize(pixels, self.shape[:2])
            for label in labels[frame]:
                yield label, sized

    def identity(self) -> str:
        """Changes whenever any pixel might: with the files, the choice of frames or the size."""
        digest = hashlib.sha256(repr((_VERSION, self.shape)).encode())
        paths = {path: path.resolve() for path in dict.fromkeys(clip.media.path for clip in self.clips)}
        for path in paths:
            status = path.stat()
            digest.update(b"%d %d %b" % (status.st_mtime_ns, status.st_ctime_ns, content_mark(path)))
        for pictures in dict.fromkeys(clip.media for clip in self.clips if isinstance(clip.media, Pictures)):
            with suppress(Unreadable):  # it is refused when it is read
                digest.update(repr([path.stat().st_ctime_ns for path in pictures.loose_files()]).encode())
        for clip in self.clips:
            column = clip.episode.source.specs[self.key].columns[0].name
            digest.update(f"{column} {paths[clip.media.path]} {len(clip.frames)}".encode())
            digest.update(clip.frames.tobytes())
        return digest.hexdigest()[:32]
