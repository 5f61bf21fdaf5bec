"""The episodes that a v2 or v3 dataset lists, in one form: where each one's rows and frames are."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paceline.data.files import opened_table
from paceline.data.findings import Findings, Unreadable, abridge
from paceline.data.info import Info, read_json
from paceline.errors import UserError

_V2_EPISODES = "meta/episodes.jsonl"
_V3_EPISODES = "meta/episodes/*.parquet"
_V3_LISTING = re.compile(r"meta/episodes/(.+/)?[\w-]*\d\.parquet")
_STANDARD_PATHS = {
    2: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    3: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


@dataclass(frozen=True, slots=True)
class Span:
    """The seconds of a video file that belong to an episode."""

    file: str
    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True, slots=True)
class Entry:
    index: int
    length: int
    task: str
    table: str
    videos: dict[str, Span]


@dataclass(frozen=True)
class Catalog:
    layout: int
    """2 for a file per episode, 3 for files that episodes share."""
    entries: list[Entry]
    tasks: dict[int, str]


def read_catalog(root: Path, names: set[str], info: Info, findings: Findings) -> Catalog:
    listings = {2: sorted(names & {_V2_EPISODES}), 3: sorted(filter(_V3_LISTING.fullmatch, names))}
    declared = 2 if info.version.lstrip("v").startswith("2") else 3
    layouts = [layout for layout in (declared, 5 - declared) if listings[layout]]
    if not layouts:
        raise UserError(
            f"{root} lists no episodes: it has neither {_V2_EPISODES} nor {_V3_EPISODES}. "
            "Restore them; a recording that was cut off before it was finalized leaves none."
        )
    # A conversion can leave both kinds of metadata behind. The right one is that whose files exist.
    attempts, errors = [], []
    for layout in layouts:
        paths = _Paths(layout, names, info)
        read = _v2_entries if layout == 2 else _v3_entries
        try:
            entries = [entry for name in listings[layout] for entry in _parse(root / name, read, info, paths)]
            attempts.append((layout, entries, paths))
        except UserError as error:
            errors.append(error)
    if not attempts:
        raise errors[0]
    layout, entries, paths = max(attempts, key=lambda attempt: _share_present(attempt[1], names))

    if len(layouts) > 1:
        findings.notice("two_layouts", f"It has both v2 and v3 metadata; the v{layout} files are read.")
    elif layout != declared:
        findings.notice("wrong_version", f"info.json says {info.version!r}, but the files are v{layout}.")
    if paths.corrected:
        findings.notice("wrong_template", "info.json's path templates are wrong; files were found by name.")
    entries = _unique(root, entries)
    _note_leftovers(entries, names, info, findings)
    tasks: dict[int, str] = {}
    try:
        tasks = _read_tasks(root, names, layout)
    except UserError as error:
        findings.fault("damaged_file", str(error), "")
    if len(tasks) == 1:
        entries = [replace(entry, task=entry.task or next(iter(tasks.values()))) for entry in entries]
    return Catalog(layout, entries, tasks)


def _files(entries: list[Entry]) -> list[str]:
    return [name for entry in entries for name in (entry.table, *(s.file for s in entry.videos.values()))]


def _share_present(entries: list[Entry], names: set[str]) -> float:
    files = _files(entries)
    return sum(name in names for name in files) / max(len(files), 1)


class _Paths:
    """Finds a file by the declared template, or else the standard one, or else by its name alone."""

    def __init__(self, layout: int, names: set[str], info: Info) -> None:
        self.corrected = False
        self._names = names
        self._declared = info.data_path, info.video_path
        self._standard = _STANDARD_PATHS[layout]
        self._by_stem = defaultdict(list)
        for name in names if layout == 2 else ():  # v3 names repeat from chunk to chunk
            self._by_stem[name.rpartition("/")[2].partition(".")[0]].append(name)

    def find(self, camera: str | None, **numbers: int) -> str:
        which = camera is not None
        standard = self._standard[which].format(video_key=camera, **numbers)
        try:
            declared = self._declared[which].format(video_key=camera, **numbers) or standard
        except (LookupError, ValueError, AttributeError, TypeError):
            declared = ""
        if declared in self._names:
            return declared
        matches = [standard] if standard in self._names else self._namesakes(standard, camera)
        if len(matches) == 1:
            self.corrected = True
            return matches[0]
        inside = declared and ".." not in declared.split("/") and not declared.startswith("/")
        return declared if inside and not self.corrected else standard

    def _namesakes(self, standard: str, camera: str | None) -> list[str]:
        candidates = self._by_stem.get(Path(standard).stem, [])
        if camera is None:
            return [name for name in candidates if name.endswith(".parquet")]
        return [name for name in candidates if camera in name.split("/")]


def _parse(path: Path, read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(path, *arguments)
    except Unreadable as error:
        raise UserError(f"{path} {error}. {error.remedy}.") from None
    except KeyError as error:
        raise UserError(f"{path} lacks the field {error}. Restore the file.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} has a value of the wrong type ({error}). Restore the file.") from None


def _v2_entries(path: Path, info: Info, paths: _Paths) -> list[Entry]:
    cameras = [column.name for column in info.columns.values() if column.kind == "video"]
    entries = []
    for record in read_json(path, lines=True):
        index = int(record["episode_index"])
        numbers = {"episode_index": index, "episode_chunk": index // info.chunks_size}
        table = paths.find(None, **numbers)
        videos = {camera: Span(paths.find(camera, **numbers)) for camera in cameras}
        entries.append(
            Entry(index, max(int(record.get("length") or 0), 0), _first_task(record), table, videos)
        )
    return entries


def _v3_entries(path: Path, info: Info, paths: _Paths) -> list[Entry]:
    with opened_table(path) as file:
        wanted = [name for name in file.schema_arrow.names if not name.startswith("stats")]
        records = file.read(wanted, use_threads=False).to_pylist()

    def find(record: dict[str, Any], prefix: str, camera: str | None) -> str:
        numbers = {name: int(record[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return paths.find(camera, **numbers)

    cameras = [column.name for column in info.columns.values() if column.kind == "video"]
    entries = []
    for record in records:
        table, videos = find(record, "data", None), {}
        for camera in cameras:
            prefix = f"videos/{camera}"
            if record.get(f"{prefix}/file_index") is None:
                videos[camera] = Span(prefix)
                continue
            seconds = float(record[f"{prefix}/from_timestamp"]), float(record[f"{prefix}/to_timestamp"])
            videos[camera] = Span(find(record, prefix, camera), *seconds)
        index, length = int(record["episode_index"]), max(int(record["length"]), 0)
        entries.append(Entry(index, length, _first_task(record), table, videos))
    return entries


def _first_task(record: dict[str, Any]) -> str:
    tasks = record.get("tasks") or record.get("task") or ""
    return tasks if isinstance(tasks, str) else str(tasks[0])


def _unique(root: Path, entries: list[Entry]) -> list[Entry]:
    by_index: dict[int, Entry] = {}
    for entry in entries:
        if by_index.setdefault(entry.index, entry) != entry:
            raise UserError(
                f"{root / 'meta'} lists episode {entry.index} twice, differently. Remove the stale entry."
            )
    if not by_index:
        raise UserError(f"{root} has no episodes. Record some, or choose another dataset.")
    return [by_index[index] for index in sorted(by_index)]


def _note_leftovers(entries: list[Entry], names: set[str], info: Info, findings: Findings) -> None:
    frames = sum(entry.length for entry in entries)
    if info.total_episodes not in (None, len(entries)) or info.total_frames not in (None, frames):
        findings.notice(
            "stale_totals",
            f"info.json counts {info.total_episodes} episodes and {info.total_frames} frames; "
            f"the {len(entries)} episodes that are listed, with {frames} frames, are used.",
        )
    listed = set(_files(entries))
    if stray := sorted(name for name in names - listed if name.startswith(("data/", "videos/"))):
        findings.notice("stray_files", f"Files that no episode lists are ignored: {abridge(stray, 2)}.")


def _read_tasks(root: Path, names: set[str], layout: int) -> dict[int, str]:
    readers = [("meta/tasks.parquet", _v3_tasks), ("meta/tasks.jsonl", _v2_tasks)]
    for name, read in readers if layout == 3 else reversed(readers):
        if name in names:
            return _parse(root / name, read)
    return {}


def _v2_tasks(path: Path) -> dict[int, str]:
    return {int(record["task_index"]): str(record["task"]) for record in read_json(path, lines=True)}


def _v3_tasks(path: Path) -> dict[int, str]:
    with opened_table(path) as file:
        columns = file.read(use_threads=False).to_pydict()
    texts = columns["task" if "task" in columns else "__index_level_0__"]
    return dict(zip(columns.get("task_index", range(len(texts))), map(str, texts), strict=True))
