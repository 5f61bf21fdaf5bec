"""One camera's frames over some episodes, decoded on demand from video or from image columns."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from paceline.data.files import content_mark
from paceline.data.findings import Unreadable
from paceline.data.info import Column
from paceline.data.pictures import Pictures, RowGroups, open_pictures
from paceline.data.source import Source
from paceline.data.table import Episode
from paceline.data.timing import Timeline
from paceline.errors import UserError

if TYPE_CHECKING:
    from paceline.data.video import Video

_VERSION = 2  # raise it whenever decoded pixels or the layout of their cache change


@dataclass(frozen=True, slots=True)
class Clip:
    """One episode, as one camera saw it."""

    episode: Episode
    media: "Video | Pictures"
    frames: np.ndarray
    """The frame of the media for each row."""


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
            for clip in _find_clips(source, source.recipes[key].columns[0], own, tolerance_s, self.row_groups)
        }
        self.clips = [clips[episode] for episode in episodes if episode in clips]
        self.starts = np.cumsum([0, *(len(clip.frames) for clip in self.clips)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, slots: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """uint8 (len(slots), H, W, 3). Each frame is decoded once, and each clip in one pass."""
        owners = self.starts.searchsorted(slots, "right") - 1
        wanted: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for place, (owner, row) in enumerate(zip(owners.tolist(), slots - self.starts[owners], strict=True)):
            wanted[owner].append((place, row))
        pixels = np.empty((len(slots), *self.shape), np.uint8) if out is None else out
        for owner, rows in wanted.items():
            for place, frame in self.decode(self.clips[owner], rows):
                pixels[place] = frame
        return pixels

    def decode(self, clip: Clip, rows: Iterable[tuple[int, int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Turns (label, row of the clip) into (label, pixels), in the order that is cheapest to decode."""
        labels: dict[int, list[int]] = defaultdict(list)
        for label, row in rows:
            labels[clip.frames.item(row)].append(label)
        frames = sorted(labels)
        declared = clip.episode.source.recipes[self.key].columns[0].shape[1:]
        try:
            for frame, pixels in zip(frames, clip.media.decode(frames), strict=True):
                _check_size(pixels.shape[:2], declared)
                sized = pixels if pixels.shape == self.shape else resize(pixels, self.shape[:2])
                for label in labels[frame]:
                    yield label, sized
        except Unreadable as error:
            raise self.refusal(clip, error) from None

    def refusal(self, clip: Clip, error: Unreadable) -> UserError:
        findings = clip.episode.source.findings
        fault = findings.unreadable(error, clip.media.path, [clip.episode.entry.index], self.key)
        return UserError(f"{fault.message} {findings.remedy(fault)}")

    def identity(self) -> str:
        """Changes whenever any pixel might: with the files, the choice of frames or the size."""
        digest = hashlib.sha256(repr((_VERSION, self.shape)).encode())
        for path in dict.fromkeys(clip.media.path for clip in self.clips):
            status = path.stat()
            digest.update(b"%d %d %b" % (status.st_mtime_ns, status.st_ctime_ns, content_mark(path)))
        for clip in self.clips:
            column = clip.episode.source.recipes[self.key].columns[0].name
            digest.update(f"{column} {clip.media.path.resolve()} {len(clip.frames)}".encode())
            digest.update(clip.frames.tobytes())
        return digest.hexdigest()[:32]


def resize(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Bilinear with antialiasing, as torchvision's `resize` does it. Both sides are uint8 (H, W, 3)."""
    import torch

    image = torch.tensor(pixels)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def media_file(episode: Episode, column: Column) -> str:
    return episode.entry.videos[column.name].file if column.kind == "video" else episode.entry.table


def _check_size(found: tuple[int, ...], declared: tuple[int, ...]) -> None:
    if found != declared:
        raise Unreadable(
            "wrong_shape",
            f"has frames of the shape {[*found, 3]}, but info.json declares {[*declared, 3]}",
            "Correct info.json",
        )


def _find_clips(
    source: Source, column: Column, episodes: list[Episode], tolerance_s: float, groups: RowGroups
) -> list[Clip]:
    from paceline.data.video import open_video  # a run without cameras needn't wait for FFmpeg to load

    findings, name = source.findings, column.name
    drop = f"leave the camera out with {findings.drop_flag(name)}"
    if column.is_depth:
        message = f"{name} in {source.root} is a depth map, which no policy here reads."
        findings.fault("depth", message, f"To train, {drop}", feature=name)
        return []

    by_file = defaultdict(list)
    for episode in episodes:
        by_file[media_file(episode, column)].append(episode)
    listed = defaultdict(list)
    for entry in source.catalog.entries if column.kind == "video" else ():
        listed[entry.videos[name].file].append((entry.videos[name], entry.length))
    clips: list[Clip] = []
    failures: list[tuple[Unreadable, str, list[Episode]]] = []
    for file, members in by_file.items():
        try:
            if column.kind == "image":
                clips += _picture_clips(source, file, column, members, groups)
                continue
            video, shown, whole = open_video(source.root / file)
            _check_size((video.format.height, video.format.width), column.shape[1:])
        except Unreadable as error:
            failures.append((error, file, members))
            continue
        timeline = Timeline(shown, listed[file], source.info.fps)
        for episode in members:
            try:
                clips.append(
                    Clip(
                        episode, video, _video_frames(episode, name, timeline, whole, len(shown), tolerance_s)
                    )
                )
            except Unreadable as error:
                failures.append((error, file, [episode]))

    if failures and not clips and len({error.kind for error, _, _ in failures}) == 1:
        # Leaving out every episode would be no remedy.
        first, file, members = failures[0]
        others = f", as with every other episode of {name}" if len(episodes) > 1 else ""
        message = f"{source.root / file} (episode {members[0].entry.index}) {first}{others}."
        findings.fault(
            first.kind, message, f"{first.remedy}, or {drop}", file=source.root / file, feature=name
        )
        return []
    for failure, file, members in failures:
        findings.unreadable(failure, source.root / file, [episode.entry.index for episode in members], name)
    return clips


def _video_frames(
    episode: Episode, name: str, timeline: Timeline, whole: int, total: int, tolerance_s: float
) -> np.ndarray:
    fps = episode.source.info.fps
    timestamps = np.arange(episode.length) / fps if episode.timestamps is None else episode.timestamps
    frames, notice = timeline.match(episode.entry.videos[name], timestamps, tolerance_s)
    if len(frames) and frames.max() >= whole:
        raise Unreadable("truncated_file", f"is truncated: it holds {whole} of its {total} frames")
    if notice:
        episode.source.findings.notice(notice[0], f"The video of {name} {notice[1]}.", name)
    return frames.astype(np.int32)


def _picture_clips(
    source: Source, file: str, column: Column, episodes: list[Episode], groups: RowGroups
) -> list[Clip]:
    readable = [(e, e.positions) for e in episodes if e.positions is not None]
    if not readable:
        return []
    pictures = open_pictures(source.root, file, column.name, groups)
    clips = [Clip(episode, pictures, np.r_[positions].astype(np.int32)) for episode, positions in readable]
    _check_size(pictures.peek(int(clips[0].frames[0])).shape[:2], column.shape[1:])
    return clips
