"""Where each episode's rows and frames really are, if the listing is wrong about that or doesn't say."""

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from paceline.data.findings import Findings, name_episodes
from paceline.data.lerobot.catalog import Catalog, Entry, Span, files_of
from paceline.data.lerobot.info import Column, Info
from paceline.data.lerobot.rows import DataFiles
from paceline.data.prefetch import on_all_cores
from paceline.data.storage.files import Folder
from paceline.errors import UserError
from paceline.formatting import abridge

Counts = dict[str, dict[int, int] | None]
"""Data file -> episode -> rows. None for a file that can't tell, whose fault shows when it is read."""

_NUMBERED = r"(.+/)?(?!episode_)[\w-]*\d\.\w+"


def locate(
    files: DataFiles, catalog: Catalog, info: Info, cameras: list[Column], findings: Findings
) -> Catalog:
    """The catalog, with the places of `findings.chosen` put right. Their tables are fetched."""
    entries, folder = catalog.entries, files.folder
    files.fetch({entry.table for entry in entries if entry.index in findings.chosen} - {""})
    if catalog.layout == 3:
        has_pictures = any(camera.kind == "image" for camera in cameras)
        entries = _locate_rows(files, catalog, has_pictures, findings)
        for camera in (camera.name for camera in cameras if camera.kind == "video"):
            entries = _locate_videos(folder, entries, camera, catalog.names, info.fps, findings)
    _note_leftovers(entries, catalog.names, info, findings)
    return replace(catalog, entries=entries)


def _count(files: DataFiles, names: Iterable[str]) -> Counts:
    files.fetch(names := sorted(names))
    return dict(zip(names, on_all_cores(files.count, names), strict=True))


def _locate_rows(files: DataFiles, catalog: Catalog, has_pictures: bool, findings: Findings) -> list[Entry]:
    """By the rows' own episode_index. Other files than the listed ones are read only if those disagree."""
    entries = catalog.entries
    wanted = {entry.table for entry in entries if entry.index in findings.chosen}
    counts = _count(files, wanted & catalog.names)

    def is_as_listed(entry: Entry) -> bool:
        own = counts.get(entry.table, {}) if entry.table in wanted else None
        return entry.length > 0 and (own is None or own.get(entry.index) == entry.length)

    if not all(map(is_as_listed, entries)):
        tables = {n for n in catalog.names if re.fullmatch(f"data/{_NUMBERED}", n) and n.endswith(".parquet")}
        counts |= _count(files, (tables | ({entry.table for entry in entries} & catalog.names)) - set(counts))
        entries = _follow_rows(files.folder, catalog, counts, has_pictures, findings)
    if unlisted := sorted({i for own in counts.values() for i in own or ()} - {e.index for e in entries}):
        findings.notice(
            "unlisted_rows", f"The rows of {name_episodes(unlisted)} aren't listed, and are ignored."
        )
    return entries


def _follow_rows(
    folder: Folder, catalog: Catalog, counts: Counts, has_pictures: bool, findings: Findings
) -> list[Entry]:
    holders: dict[int, dict[str, int]] = defaultdict(dict)
    for name, own in counts.items():
        for index, count in (own or {}).items():
            holders[index][name] = count
    # A merge that didn't renumber its rows leaves a file with another's numbers, and its own nowhere.
    lacking = {entry.table for entry in catalog.entries if entry.index not in holders}
    foreign = {name for name in lacking if any(len(holders[i]) > 1 for i in counts.get(name) or ())}

    def follow(entry: Entry) -> Entry:
        own = {name: n for name, n in holders[entry.index].items() if name not in foreign}
        exact = [name for name, count in own.items() if count == entry.length]
        if entry.table in foreign:
            return refuse(entry, f"{folder.root / entry.table} has rows with other episodes' numbers")
        if entry.table in exact or (len(exact) == 1 and entry.table not in own):
            return entry if entry.table in exact else replace(entry, table=exact[0])
        if not catalog.is_numbered and (entry.length or not own):
            return refuse(
                entry, f"{folder.root / 'meta'} has no episode_index, and other lengths than the rows"
            )
        # A part of an episode, whose listed file is lost, mustn't pass for all of it.
        is_whole = entry.length in (0, sum(own.values()))
        if not own or not (is_whole or entry.table in own or counts.get(entry.table) is not None):
            return (
                entry if entry.table else refuse(entry, f"{folder.root / 'data'} has no file with its rows")
            )
        if len(own) > 1 and has_pictures:
            return refuse(
                entry, f"{abridge(folder.root / name for name in sorted(own))} each hold some images"
            )
        first, *more = sorted(own)
        return replace(entry, table=first, more_tables=tuple(more), length=entry.length or sum(own.values()))

    def refuse(entry: Entry, problem: str) -> Entry:
        if entry.index in findings.chosen:
            message = f"Episode {entry.index} can't be read: {problem}."
            findings.fault("wrong_rows", message, "Restore the dataset", episodes=[entry.index])
        return replace(entry, table="")

    entries = [follow(entry) for entry in catalog.entries]
    pairs = zip(catalog.entries, entries, strict=True)
    if moved := [new.index for old, new in pairs if new.table and new != old]:
        message = f"The file or the length of {name_episodes(moved)} is listed wrongly or not at all"
        findings.notice("wrong_listing", f"{message}; the rows' episode_index decides.")
    return entries


def _locate_videos(
    folder: Folder, entries: list[Entry], camera: str, names: set[str], fps: float, findings: Findings
) -> list[Entry]:
    """What is inferred here is a claim like any other, which the frames of the whole file must bear out."""
    filmed = [entry for entry in entries if entry.videos[camera] != Span("")]
    listed, margin = [entry.videos[camera] for entry in filmed], 0.5 / fps
    by_file = defaultdict(list)
    for span in listed:
        by_file[span.file].append(span)
    if all(
        file in names and _tiles(sorted(own, key=lambda s: s.start), margin) for file, own in by_file.items()
    ):
        return entries

    files = sorted(n for n in names if re.fullmatch(f"videos/{re.escape(camera)}/{_NUMBERED}", n))
    spans = listed
    if len(files) == 1:
        spans = [replace(span, file=span.file or files[0]) for span in spans]
    spans = _with_times(spans, filmed, fps)
    spans = _by_restarts(spans, files, margin) or spans
    if not any(span.file for span in spans):
        spans = _with_times(_by_frame_counts(folder, files, filmed) or spans, filmed, fps)
    pairs = zip(filmed, listed, spans, strict=True)
    found = {entry.index: new if new.file else Span("") for entry, old, new in pairs if new != old}
    if changed := [index for index, span in found.items() if span.file]:
        message = (
            f"The place of {name_episodes(changed)} in the videos of {camera} is listed wrongly or in part"
        )
        findings.notice("wrong_listing", f"{message}; it is inferred from the rest.", camera)
    return [
        replace(e, videos=e.videos | {camera: found[e.index]}) if e.index in found else e for e in entries
    ]


def _tiles(spans: list[Span], margin: float) -> bool:
    """Whether the spans follow one another from a file's start."""
    ends = [0, *(span.end for span in spans)]
    return all(abs(s.start - end) < margin < s.end - s.start for s, end in zip(spans, ends, strict=False))


def _by_frame_counts(folder: Folder, files: list[str], entries: list[Entry]) -> list[Span] | None:
    """Episodes fill the files in order, if each file ends where an episode does."""
    import av

    if folder.is_streamed and files:
        raise UserError(
            f"meta/episodes doesn't say which episodes {files[0]} holds, and finding out takes all of that "
            "camera's videos at once. Leave out --dataset.streaming, or drop the camera with --dataset.drop_features."
        )
    folder.fetch(files)
    bounds, last = [], 0
    try:
        for name in files:
            with av.open(str(folder.root / name)) as video:
                bounds.append(last := last + video.streams.video[0].frames)
    except (av.FFmpegError, IndexError):
        return None
    ends = list(itertools.accumulate(entry.length for entry in entries))
    if not set(bounds) <= set(ends) or last != ends[-1]:
        return None
    return [Span(files[bisect.bisect_left(bounds, end)], math.nan, math.nan) for end in ends]


def _with_times(spans: list[Span], entries: list[Entry], fps: float) -> list[Span]:
    """A missing time is the neighbour's, which allows for an abandoned take's tail, or follows from the length."""
    timed: list[Span] = []
    for n, (span, entry) in enumerate(zip(spans, entries, strict=True)):
        start, end, seconds = span.start, span.end, entry.length / fps
        if math.isnan(start):
            before = timed[-1].end if n and timed[-1].file == span.file else 0.0
            follows = not n or entries[n - 1].index + 1 == entry.index
            fits = math.isnan(end) or (follows and before < end - seconds + 0.5 / fps)
            start = before if fits else max(end - seconds, 0.0)
        if math.isnan(end):
            after = spans[n + 1] if n + 1 < len(spans) else span
            end = after.start if after.file == span.file and after.start > start else start + seconds
        timed.append(Span(span.file, start, end))
    return timed


def _by_restarts(spans: list[Span], files: list[str], margin: float) -> list[Span] | None:
    """Each file's clock starts at 0, so spans that do so once for each file give the files' numbers."""
    groups: list[list[Span]] = []
    for span in spans:
        if span.start < margin or not groups:
            groups.append([])
        groups[-1].append(span)
    if len(groups) != len(files) or not all(_tiles(group, margin) for group in groups):
        return None
    # One file lost and another left over mustn't shift the episodes that are listed rightly.
    claims = [{span.file for span in group} for group in groups]
    moves = [claim != {file} for claim, file in zip(claims, files, strict=True)]
    alone = [claim <= set(files) and len(claim) == 1 and claims.count(claim) == 1 for claim in claims]
    if not all(moves) and any(map(all, zip(moves, alone, strict=True))):
        return None
    return [replace(span, file=file) for group, file in zip(groups, files, strict=True) for span in group]


def _note_leftovers(entries: list[Entry], names: set[str], info: Info, findings: Findings) -> None:
    frames = sum(entry.length for entry in entries)
    if info.total_episodes not in (None, len(entries)) or info.total_frames not in (None, frames):
        findings.notice(
            "stale_totals",
            f"info.json counts {info.total_episodes} episodes and {info.total_frames} frames; "
            f"the {len(entries)} episodes that are listed, with {frames} frames, are used.",
        )
    listed = set(files_of(entries))
    if stray := sorted(name for name in names - listed if name.startswith(("data/", "videos/"))):
        findings.notice("stray_files", f"Files that no episode lists are ignored: {abridge(stray, 2)}.")
