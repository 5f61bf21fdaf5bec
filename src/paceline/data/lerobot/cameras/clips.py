"""Finds the frames of each episode in a camera's files, or the reason why they can't be told."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from paceline.data.findings import Unreadable, name_episodes
from paceline.data.lerobot.cameras.timing import TAIL, Timeline
from paceline.data.lerobot.catalog import Entry
from paceline.data.lerobot.info import Column
from paceline.data.lerobot.source import Source
from paceline.data.lerobot.table import Episode
from paceline.data.media.pictures import Pictures, RowGroups, open_pictures
from paceline.data.storage.files import content_mark
from paceline.features import FeatureType

if TYPE_CHECKING:
    from paceline.data.media.video import Video

_TURNED = "turned as its metadata says"
_MEND_SPANS = "Restore it, or correct its episodes' from_timestamp and to_timestamp in meta/episodes"

_Failure = tuple[Unreadable, str, list[int]]
"""What is wrong, in which file, and the numbers of the episodes that it spoils."""


@dataclass(frozen=True, slots=True)
class Clip:
    """One episode, as one camera saw it."""

    episode: Episode
    media: "Video | Pictures"
    frames: np.ndarray
    """The frame of the media for each row."""
    corrections: tuple[str, ...] = ()
    """How the pixels differ from those stored at the listed place. Each completes "The video is …"."""


def media_file(episode: Episode, column: Column) -> str:
    return episode.entry.videos[column.name].file if column.kind == "video" else episode.entry.table


def check_size(found: tuple[int, ...], declared: tuple[int, ...], is_turned: bool = False) -> None:
    if found != declared:
        turned = " once they are turned as its metadata says" if is_turned else ""
        raise Unreadable(
            "wrong_shape",
            f"has frames of the shape {[*found, 3]}{turned}, but info.json declares {[*declared, 3]}",
        )


def find_clips(
    source: Source, column: Column, episodes: list[Episode], tolerance_s: float, groups: RowGroups
) -> list[Clip]:
    """Faults go to the source's findings, and such an episode gets no clip."""
    if column.is_depth:
        message = f"{column.name} in {source.root} is a depth map, which no policy here reads."
        remedy = f"To train, leave the camera out with {source.findings.drop_flag(column.name)}"
        source.findings.fault("depth", message, remedy, feature=column.name)
        return []

    by_file = defaultdict(list)
    for episode in episodes:
        by_file[media_file(episode, column)].append(episode)
    videos = _Videos(source, column, tolerance_s)
    clips: list[Clip] = []
    failures: list[_Failure] = []
    for file, members in by_file.items():
        try:
            if column.kind == "image":
                clips += _picture_clips(source, file, column, members, groups)
            else:
                clips += videos.clips(file, members, failures)
        except Unreadable as error:
            failures.append((error, file, [episode.entry.index for episode in members]))
    _report(source, column, failures, spares_some=bool(clips))
    return clips


def _report(source: Source, column: Column, failures: list[_Failure], spares_some: bool) -> None:
    findings, name = source.findings, column.name

    def describe(error: Unreadable, file: str, episodes: list[int]) -> str:
        if not file:
            return f"In {source.root}, {name_episodes(episodes)} {'have' if episodes[1:] else 'has'} {error}"
        return f"{source.root / file} ({name_episodes(episodes)}) {error}"

    spoiled = {index for _, _, episodes in failures for index in episodes}
    if spares_some or any(entry.index not in spoiled for entry in source.entries):
        for error, file, episodes in failures:
            message, path = f"{describe(error, file, episodes)}.", source.root / file if file else None
            findings.fault(error.kind, message, error.remedy, file=path, feature=name, episodes=episodes)
        return

    # Leaving out every episode would be no remedy, and nor would leaving out all that there is to see.
    seen = (FeatureType.VISUAL, FeatureType.ENV)
    can_drop = sum(spec.feature.type in seen for spec in source.specs.values()) > 1
    by_kind = defaultdict(list)
    for failure in failures:
        by_kind[failure[0].kind].append(failure)
    for kind, ((error, file, episodes), *others) in by_kind.items():
        rest = [*episodes[1:], *(index for other in others for index in other[2])]
        more = f", as with {name_episodes(rest)} of {name}" if rest else f" ({name})"
        remedy = "Correct info.json" if kind == "wrong_shape" else error.remedy
        if can_drop:
            remedy += f", or leave the camera out with {findings.drop_flag(name)}"
        message = f"{describe(error, file, episodes[:1])}{more}."
        findings.fault(kind, message, remedy, file=source.root / file if file else None, feature=name)


class _Videos:
    """One camera's video files in one dataset."""

    def __init__(self, source: Source, column: Column, tolerance_s: float) -> None:
        self._source, self._column, self._tolerance_s = source, column, tolerance_s
        self._listed: dict[str, list[Entry]] = defaultdict(list)
        for entry in source.catalog.entries if column.kind == "video" else ():
            self._listed[entry.videos[column.name].file].append(entry)

    def clips(self, file: str, episodes: list[Episode], failures: list[_Failure]) -> list[Clip]:
        if not file:
            raise Unreadable(
                "missing_video",
                f"no video of {self._column.name}: none was encoded, or meta/episodes doesn't name its file",
                "Record it again or name the file",
            )
        video, timeline, whole = self._open(file)
        check_size(video.format.size, self._column.shape[1:], video.format.orientation[0])
        places = {entry.index: place for place, entry in enumerate(self._listed[file])}
        doubted = [index for index, place in places.items() if timeline.doubted[place]]
        clips = []
        for episode in episodes:
            place = places[episode.entry.index]
            if timeline.doubted[place]:
                continue
            try:
                frames = self._frames(episode, timeline, place)
                if len(frames) and frames.max() >= whole:
                    raise Unreadable(
                        "truncated_file", f"is truncated: it holds {whole} of its {len(video)} frames"
                    )
            except Unreadable as error:
                failures.append((error, file, [episode.entry.index]))
                continue
            corrections = {
                _TURNED: any(video.format.orientation),
                "cut as its edit list says": video.is_spliced,
                "paired with the rows in order, and not by the listed spans": timeline.recounted[place],
            }
            clips.append(Clip(episode, video, frames, tuple(filter(corrections.get, corrections))))
        if any(timeline.doubted[places[episode.entry.index]] for episode in episodes):
            failures.append((Unreadable("unmatched_frames", timeline.doubt, _MEND_SPANS), file, doubted))
        return clips

    def _open(self, file: str) -> tuple["Video", Timeline, int]:
        # A run without cameras needn't wait for FFmpeg to load.
        from paceline.data.media.video import open_video

        video, shown, whole = open_video(self._source.root / file)
        listed = [(entry.videos[self._column.name], entry.length) for entry in self._listed[file]]
        timeline = Timeline(shown, video.key_frames, listed, self._source.info.fps, self._tolerance_s)
        return video, timeline, whole

    def _frames(self, episode: Episode, timeline: Timeline, place: int) -> np.ndarray:
        findings, name, fps = self._source.findings, self._column.name, self._source.info.fps
        if episode.entry.is_retake and (count := timeline.count(place)) != episode.length:
            problem = f"has {count} frames for {episode.length} rows, which follow those of an abandoned take"
            raise Unreadable("unmatched_frames", problem)
        timestamps = np.arange(episode.length) / fps if episode.timestamps is None else episode.timestamps
        frames, notice = timeline.match(place, timestamps)
        if notice and notice[0] == TAIL:
            if reason := self._why_no_tail(episode.entry, timeline.count(place)):
                raise Unreadable("unmatched_frames", f"{notice[1]}; {reason}")
            message = (
                f"The video of {name} in episode {episode.entry.index} {notice[1]}. Here and wherever else "
                "that is so, the rest is taken for the end of an abandoned take, and left out."
            )
            findings.notice(TAIL, message, name, warn=True)
        elif notice:
            findings.notice(notice[0], f"The video of {name} {notice[1]}.", name)
        return frames.astype(np.int32)

    def _why_no_tail(self, entry: Entry, count: int) -> str | None:
        """Why frames past an episode's last row may be something else than what a longer take left behind."""
        entries, counts = self._source.catalog.entries, self._counts
        own = entry.videos[self._column.name]
        # Where videos have changed places, one of them is too short for its rows.
        is_any_short = any(counts.get(e.index, 0) < e.length for e in entries)
        for other in (
            e for e in entries if e.length == count and e.index in counts and e.index != entry.index
        ):
            theirs = other.videos[self._column.name]
            paths = {self._source.root / span.file for span in (own, theirs)}
            is_copy = len(paths) > len(set(map(content_mark, paths))) and own.start == theirs.start
            if is_copy or (is_any_short and counts[other.index] != count):
                return f"they may be those of episode {other.index}, which has as many rows"
        ratio = count / max(entry.length, 1)
        is_stretched = all(
            abs(counts[e.index] - ratio * e.length) <= ratio for e in entries if e.index in counts
        )
        is_tolerated = count - entry.length <= self._tolerance_s * self._source.info.fps
        if is_stretched and not is_tolerated and (len(counts) > 1 or ratio.is_integer()):
            return f"every episode has {ratio:.3g} frames for each row, so the video's own rate may be wrong"
        return None

    @cached_property
    def _counts(self) -> dict[int, int]:
        """The frames of every listed episode whose file can be read."""
        counts: dict[int, int] = {}
        for file, entries in self._listed.items():
            with suppress(Unreadable):
                timeline = self._open(file)[1]
                counts |= {
                    e.index: timeline.count(n) for n, e in enumerate(entries) if not timeline.doubted[n]
                }
        return counts


def _picture_clips(
    source: Source, file: str, column: Column, episodes: list[Episode], groups: RowGroups
) -> list[Clip]:
    readable = [(e, e.positions) for e in episodes if e.positions is not None]
    if not readable:
        return []
    pictures = open_pictures(source.root, file, column.name, groups)
    rows = {episode: np.r_[positions].astype(np.int32) for episode, positions in readable}
    pixels, is_turned = pictures.peek(int(rows[readable[0][0]][0]))
    check_size(pixels.shape[:2], column.shape[1:], is_turned)
    return [Clip(episode, pictures, frames, (_TURNED,) * is_turned) for episode, frames in rows.items()]
