"""The episodes that a v2 or v3 dataset lists, in one form: where each one's rows and frames are."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from paceline.data.findings import Findings, Unreadable
from paceline.data.lerobot.info import Info, number, whole_number
from paceline.data.storage.files import check_count, opened_table, parse_line, read_lines
from paceline.errors import UserError

Record = dict[str, Any]

_MOST_BAD_LINES = 20
_V2_EPISODES = "meta/episodes.jsonl"
_V3_EPISODES = "meta/episodes/*.parquet"
_V3_LISTING = re.compile(r"meta/episodes/(.+/)?[\w-]*\d\.parquet")
STANDARD_PATHS = {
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
    """Empty if the episode has no video."""
    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True, slots=True)
class Entry:
    """As it is listed, until `locate` has filled in what is unknown: 0, "" or NaN."""

    index: int
    length: int
    task: str
    table: str
    videos: dict[str, Span]
    more_tables: tuple[str, ...] = ()
    """Where its rows go on, if a file ends within the episode."""
    is_retake: bool = False
    """Rows of an abandoned take come before its own, so spare frames needn't be a tail."""


@dataclass(frozen=True)
class Catalog:
    layout: int
    """2 for a file per episode, 3 for files that episodes share."""
    entries: list[Entry]
    tasks: dict[int, str]
    names: set[str]
    """All the dataset's files."""
    is_numbered: bool = True
    """False if the episodes' numbers are only their places in the listing."""


def read_catalog(root: Path, names: set[str], info: Info, findings: Findings) -> Catalog:
    files = {2: sorted(names & {_V2_EPISODES}), 3: sorted(filter(_V3_LISTING.fullmatch, names))}
    declared = 2 if info.version.lower().lstrip("v").startswith("2") else 3
    layouts = [layout for layout in (declared, 5 - declared) if files[layout]]
    if not layouts:
        raise UserError(
            f"{root} lists no episodes: it has neither {_V2_EPISODES} nor {_V3_EPISODES}. "
            "Restore them; a recording that was cut off before it was finalized leaves none."
        )
    # A conversion can leave both kinds of metadata behind. The right one is that whose files exist.
    listings = [_Listing(layout, _Paths(layout, names, info), info) for layout in layouts]
    for listing in listings:
        for name in files[listing.layout]:
            _read_records(root / name, listing.add, listing.errors)
    if len(listings) > 1:
        listings.sort(key=lambda each: (not each.entries, -_share_present(each.entries, names)))
    listing = listings[0]
    layout, errors = listing.layout, listing.errors

    if len(layouts) > 1:
        findings.notice("two_layouts", f"It has both v2 and v3 metadata; the v{layout} files are read.")
    elif layout != declared:
        findings.notice("wrong_version", f"info.json says {info.version!r:.40}, but the files are v{layout}.")
    if listing.paths.corrected:
        findings.notice("wrong_template", "info.json's path templates are wrong; files were found by name.")
    tasks = _read_tasks(root, names, layout, errors)
    for path, error in errors:
        findings.fault(error.kind, f"{path} {error}.", error.remedy, file=path)
    if not (entries := _unique(root, listing.entries, findings)):
        findings.report()
        raise UserError(f"{root} has no episodes. Record some, or choose another dataset.")
    if len(tasks) == 1:
        entries = [each if each.task else replace(each, task=next(iter(tasks.values()))) for each in entries]
    return Catalog(layout, entries, tasks, names, listing.is_numbered)


def files_of(entries: list[Entry]) -> list[str]:
    return [n for e in entries for n in (e.table, *e.more_tables, *(s.file for s in e.videos.values()))]


def _share_present(entries: list[Entry], names: set[str]) -> float:
    files = files_of(entries)
    return sum(name in names for name in files) / max(len(files), 1)


class _Paths:
    """Finds a file by the declared template, or else the standard one, or else by its name alone."""

    def __init__(self, layout: int, names: set[str], info: Info) -> None:
        self.corrected = False
        self._names = names
        self._declared = info.data_path, info.video_path
        self._standard = STANDARD_PATHS[layout]
        self._by_stem = defaultdict(list)
        if layout == 3:  # many episodes name the same file
            self.find = cache(self.find)  # type: ignore[method-assign]
        for name in names if layout == 2 else ():  # v3 names repeat from chunk to chunk
            self._by_stem[name.rpartition("/")[2].partition(".")[0]].append(name)

    def find(self, camera: str | None, **numbers: int) -> str:
        which = camera is not None
        standard = self._standard[which].format(video_key=camera, **numbers)
        try:
            declared = self._declared[which].format(video_key=camera, **numbers) or standard
        except (LookupError, ValueError, AttributeError, TypeError, OverflowError):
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


@dataclass
class _Listing:
    layout: int
    paths: _Paths
    info: Info
    entries: list[Entry] = field(default_factory=list)
    errors: list[tuple[Path, Unreadable]] = field(default_factory=list)
    is_numbered: bool = True

    def add(self, record: Record, place: str) -> None:
        if self.layout == 3 and "episode_index" not in record:
            record["episode_index"], self.is_numbered = len(self.entries), False
        index = _index(record, "episode_index", place)
        cameras = [column.name for column in self.info.columns.values() if column.kind == "video"]
        if self.layout == 2:
            numbers = {"episode_index": index, "episode_chunk": index // self.info.chunks_size}
            table = self.paths.find(None, **numbers)
            videos = {camera: Span(self.paths.find(camera, **numbers)) for camera in cameras}
        else:
            table = self._file(record, "data", None)
            videos = {camera: self._span(record, camera) for camera in cameras}
        task = _text(record.get("tasks") or record.get("task"))
        self.entries.append(Entry(index, whole_number(record.get("length")) or 0, task, table, videos))

    def _file(self, record: Record, prefix: str, camera: str | None) -> str:
        if (file := whole_number(record.get(f"{prefix}/file_index"))) is None:
            return ""
        chunk = whole_number(record.get(f"{prefix}/chunk_index")) or 0
        return self.paths.find(camera, chunk_index=chunk, file_index=file)

    def _span(self, record: Record, camera: str) -> Span:
        prefix = f"videos/{camera}"
        file = self._file(record, prefix, camera)
        seconds = [number(record.get(f"{prefix}/{name}_timestamp")) for name in ("from", "to")]
        if not file and seconds == [None, None] and f"{prefix}/file_index" in record:
            return Span("")
        start, end = (math.nan if second is None else second for second in seconds)
        return Span(file, start, end)


def _read_records(
    path: Path, take: Callable[[Record, str], None], errors: list[tuple[Path, Unreadable]]
) -> None:
    """Hands each line of JSONL or row of Parquet to `take`, with its place, and goes on past a bad one."""
    is_text, limit = path.suffix == ".jsonl", len(errors) + _MOST_BAD_LINES
    unit = "line" if is_text else "row"
    try:
        records: Iterable[tuple[int, Any]] = read_lines(path) if is_text else _table_rows(path)
        for place, record in records:
            try:
                take(parse_line(place, record) if is_text else record, f"{unit} {place}")
            except Unreadable as error:
                errors.append((path, error))
                if len(errors) == limit:
                    return
    except Unreadable as error:
        errors.append((path, error))


def _table_rows(path: Path) -> Iterator[tuple[int, Record]]:
    with opened_table(path) as file:
        check_count(file.metadata.num_rows)
        wanted = [name for name in file.schema_arrow.names if not name.startswith("stats")]
        batches: Iterator[pa.RecordBatch] = file.iter_batches(4096, columns=wanted, use_threads=False)
        yield from enumerate(record for batch in batches for record in batch.to_pylist())


def _index(record: Record, name: str, place: str) -> int:
    if (index := whole_number(record.get(name))) is None:
        problem = f"has {record[name]!r:.40} as {name}" if name in record else f"lacks the field {name!r}"
        raise Unreadable("damaged_file", f"{problem} in {place}", "Give it its number")
    return index


def _text(task: Any) -> str:
    """A task's sentence, or the first of several. Null or a number is no prompt."""
    texts = task if isinstance(task, list) else [task]
    return next((text for text in texts if isinstance(text, str)), "")


def _unique(root: Path, entries: list[Entry], findings: Findings) -> list[Entry]:
    by_index: dict[int, Entry] = {}
    twice = {entry.index for entry in entries if by_index.setdefault(entry.index, entry) != entry}
    for index in filter(findings.is_chosen, sorted(twice)):
        message = f"{root / 'meta'} lists episode {index} twice, differently."
        findings.fault("listed_twice", message, "Remove the stale entry", episodes=[index])
    return [by_index[index] for index in sorted(by_index)]


def _read_tasks(
    root: Path, names: set[str], layout: int, errors: list[tuple[Path, Unreadable]]
) -> dict[int, str]:
    tasks: dict[int, str] = {}

    def take(record: Record, place: str) -> None:
        if place.startswith("row"):  # pandas keeps the text as the table's index, under any name
            record = {"task_index": len(tasks), "task": list(record.values())} | record
        index, text = _index(record, "task_index", place), _text(record.get("task"))
        if tasks.setdefault(index, text) != text:
            problem = f"gives task {index} a second text in {place}"
            raise Unreadable("listed_twice", problem, "Remove the stale one")

    files = [name for name in ("meta/tasks.jsonl", "meta/tasks.parquet") if name in names]
    if files:
        _read_records(root / files[0 if layout == 2 else -1], take, errors)
    return tasks
