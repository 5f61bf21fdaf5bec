"""Reads the episodes' rows from Parquet into NumPy arrays."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paceline.data.findings import Findings, Unreadable
from paceline.data.lerobot.catalog import Catalog, Entry
from paceline.data.lerobot.info import Column
from paceline.data.prefetch import prefetch
from paceline.data.storage.files import Folder
from paceline.launch.resources import core_count

_MOST_ROWS_IN_A_FILE = 100_000_000
_COUNTERS = ("episode_index", "frame_index", "timestamp", "task_index")
_MOST_FILES_AT_ONCE = 4
_KEPT_BYTES = 2**27


@dataclass(slots=True)
class Rows:
    """One episode's rows. What couldn't be read has been reported, and is absent from `values`."""

    entry: Entry
    length: int
    positions: slice | np.ndarray | None
    """Where they are in their file, in time order; None if the file is unreadable."""
    timestamps: np.ndarray | None
    task_indices: np.ndarray | None
    values: dict[str, np.ndarray]


class _Read(NamedTuple):
    table: pa.Table
    names: list[str]
    """Of all the file's columns."""


class DataFiles:
    """Some columns of a dataset's tables. Rows are counted before they are read, and small data is read once."""

    def __init__(self, folder: Folder, columns: Iterable[Column]) -> None:
        self.folder, self.columns = folder, list(dict.fromkeys(columns))
        self._wanted = list(dict.fromkeys([*_COUNTERS, *(column.name for column in self.columns)]))
        self._kept: dict[str, _Read] = {}
        self._kept_bytes = 0

    def fetch(self, names: Iterable[str]) -> None:
        self.folder.fetch_tables(names, [*self._wanted, "index"])

    def count(self, name: str) -> dict[int, int] | None:
        """How many rows each episode has in a file, by rising number. None if they don't say whose they are."""
        table = None
        if self._kept_bytes < _KEPT_BYTES:
            with suppress(Unreadable):
                self._kept[name] = self.read(name)
                table = self._kept[name].table
                self._kept_bytes += table.get_total_buffer_size()
        try:
            table = self._read(name, ["episode_index"]).table if table is None else table
        except Unreadable:
            return None
        if "episode_index" not in table.column_names or (owners := _counter(table["episode_index"])) is None:
            return None
        indices, counts = np.unique(owners[np.isfinite(owners)], return_counts=True)
        return dict(zip(map(int, indices), counts.tolist(), strict=True))

    def read(self, name: str) -> _Read:
        return self._kept.pop(name, None) or self._read(name, self._wanted)

    def forget(self) -> None:
        self._kept.clear()
        self.folder.forget_tables()
        pa.default_memory_pool().release_unused()

    def _read(self, name: str, wanted: list[str]) -> _Read:
        with self.folder.table(name) as file:
            check_row_count(file)
            names = file.schema_arrow.names
            return _Read(file.read([each for each in wanted if each in names], use_threads=False), names)


def check_row_count(file: pq.ParquetFile) -> None:
    if (count := file.metadata.num_rows) > _MOST_ROWS_IN_A_FILE:
        raise Unreadable("too_large", f"has {count:,} rows, and the limit is {_MOST_ROWS_IN_A_FILE:,}")


def _absent(entry: Entry) -> Rows:
    return Rows(entry, entry.length, None, None, None, {})


class RowReader:
    def __init__(self, catalog: Catalog, files: DataFiles, findings: Findings) -> None:
        self.catalog, self.files, self.findings = catalog, files, findings
        self._readable = 0
        self._odd: dict[tuple[Column, str], list[tuple[Path, int, str]]] = defaultdict(list)

    def read(self, entries: list[Entry]) -> Iterator[Rows]:
        """The rows of each entry, file by file."""
        by_files = defaultdict(list)
        for entry in entries:
            by_files[entry.table, *entry.more_tables].append(entry)
        groups, workers = sorted(by_files), min(core_count(), _MOST_FILES_AT_ONCE)
        loaded = prefetch(self._load, groups, workers=workers, depth=workers)
        for names, read in zip(groups, loaded, strict=True):
            members, path = by_files[names], self.files.folder.root / names[0]
            try:
                if isinstance(read, Unreadable):
                    raise read
                yield from self._split(path, read, members) if read else map(_absent, members)
            except Unreadable as error:
                self.findings.unreadable(error, path, [entry.index for entry in members])
                yield from map(_absent, members)
        self._report_columns()

    def _load(self, names: tuple[str, ...]) -> _Read | Unreadable | None:
        if not names[0]:
            return None  # `locate` has said why an episode has no file
        try:
            parts = [self.files.read(name) for name in names]
        except Unreadable as error:
            return error
        if names[1:] and len({part.table.schema.remove_metadata() for part in parts}) > 1:
            last = self.files.folder.root / names[-1]
            return Unreadable("wrong_rows", f"has other columns than {last}, where its rows go on")
        return _Read(pa.concat_tables(part.table for part in parts), parts[0].names)

    def _report_columns(self) -> None:
        """What all episodes contradict is the declaration's fault; what only some do is theirs."""
        for (column, kind), odd in self._odd.items():
            everywhere = len(odd) == self._readable
            remedy = "Correct info.json" if everywhere else "Mend the rows"
            for path, index, problem in odd[:1] if everywhere else odd:
                message = f"In {path} (episode {index}), {column.name} {problem}."
                episodes = [] if everywhere else [index]
                self.findings.feature_fault(kind, message, remedy, column.name, path, episodes)

    def _split(self, path: Path, read: _Read, entries: list[Entry]) -> list[Rows]:
        table, present = read
        for name in ("index", "task_index", "timestamp"):
            if name not in present:
                self.findings.notice("missing_counter", f"The rows have no {name}; it is inferred.", name)
        counters = {name: _counter(table[name]) for name in _COUNTERS if name in present}
        if (stamps := counters.get("timestamp")) is not None:
            counters["timestamp"] = stamps.copy()  # they last, and Arrow's memory needn't
        places = self._locate(entries, counters.get("episode_index"), table.num_rows)

        episodes = []
        for entry in entries:
            place = _listed_take(places[entry.index], counters.get("frame_index"), entry.length)
            if spare := len(places[entry.index]) - len(place):
                message = f"Episode {entry.index} has {spare} rows of an abandoned take, which are left out."
                self.findings.notice("abandoned_rows", message)
                entry = replace(entry, is_retake=bool(place[0] > places[entry.index][0]))
            positions, length = _in_time_order(place, counters.get("frame_index")), len(place)
            own = {name: whole[positions] for name, whole in counters.items() if whole is not None}
            if problem := _misfit(entry, length, own):
                self.findings.fault(
                    "wrong_rows", f"{path} {problem}.", "Restore it", file=path, episodes=[entry.index]
                )
                episodes.append(_absent(entry))
                continue
            if length != entry.length:
                listed = entry.length or "no number of"
                message = f"Episode {entry.index} is listed with {listed} rows; its {length} are used."
                self.findings.notice("stale_length", message)
            episodes.append(Rows(entry, length, positions, own.get("timestamp"), own.get("task_index"), {}))
        readable = [rows for rows in episodes if rows.positions is not None]
        self._readable += len(readable)
        for column in self.files.columns:
            self._read_column(path, table, column, readable)
        return episodes

    def _locate(self, entries: list[Entry], owners: np.ndarray | None, count: int) -> dict[int, np.ndarray]:
        """The positions of each episode's rows in one file."""
        if self.catalog.layout == 2:
            return {entry.index: np.arange(count) for entry in entries}
        if owners is None:
            sharing = [entry for entry in self.catalog.entries if entry.table == entries[0].table]
            owners = np.repeat([entry.index for entry in sharing], [entry.length for entry in sharing])
            if len(owners) != count:
                raise Unreadable(
                    "wrong_rows", f"has {count} rows and no episode_index; {len(owners)} are listed"
                )
        order = np.argsort(owners, kind="stable")
        indices, owners = np.array([entry.index for entry in entries]), owners[order]
        starts, ends = (np.searchsorted(owners, indices, side) for side in ("left", "right"))
        return {entry.index: order[a:b] for entry, a, b in zip(entries, starts, ends, strict=True)}

    def _read_column(self, path: Path, table: pa.Table, column: Column, episodes: list[Rows]) -> None:
        name = column.name
        if name not in table.column_names:
            self._refuse(
                "missing_column", path, column, episodes, "is declared in info.json, but isn't there"
            )
            return
        cells = table[name].combine_chunks()
        stored = _leaves(cells)[0].type
        if not _is_number(stored):
            self._refuse("not_numeric", path, column, episodes, f"is declared as numbers, but holds {stored}")
            return
        if pa.types.is_float64(stored):
            self.findings.notice("float64", "Columns of float64 are read as float32.")
        if cells.type == stored:
            self.findings.notice("scalar", f"The scalar column {name} is read as a vector of one.", name)

        whole = _to_array(cells, column.shape)
        for rows in episodes:
            assert rows.positions is not None
            if whole is not None:
                rows.values[name] = whole[rows.positions]
                continue
            # One odd row mustn't condemn the other episodes of its file.
            own = cells.take(np.arange(len(cells))[rows.positions])
            if (values := _to_array(own, column.shape)) is not None:
                rows.values[name] = values
            else:
                self._refuse_shape(path, column, rows, own)

    def _refuse_shape(self, path: Path, column: Column, rows: Rows, cells: pa.Array) -> None:
        shapes = [_leaves(cells[frame : frame + 1])[1] for frame in range(len(cells))]
        frame = next(i for i, shape in enumerate(shapes) if not _fits(shape, column.shape))
        found = shapes[frame]
        problem = f"has the shape {'of a ragged list' if found is None else list(found) or [1]}"
        declared = f"but info.json declares {list(column.shape)}"
        if len(set(shapes)) == 1:
            self._refuse("wrong_shape", path, column, [rows], f"{problem}, {declared}")
            return
        index = rows.entry.index
        message = f"{column.name} {problem} in episode {index}, frame {frame} ({path}), {declared}."
        self.findings.feature_fault("wrong_shape", message, "Mend the row", column.name, path, [index])

    def _refuse(self, kind: str, path: Path, column: Column, episodes: list[Rows], problem: str) -> None:
        self._odd[column, kind] += [(path, rows.entry.index, problem) for rows in episodes]


def _listed_take(positions: np.ndarray, frame_indices: np.ndarray | None, length: int) -> np.ndarray:
    """A take that was recorded again starts at frame 0 again. If just one has the listed length, it counts."""
    if frame_indices is None or len(positions) <= length:
        return positions
    takes = np.split(positions, np.flatnonzero(frame_indices[positions] == 0))
    whole = [t for t in takes if len(t) == length > 0 and (frame_indices[t] == np.arange(length)).all()]
    return whole[0] if len(whole) == 1 else positions


def _misfit(entry: Entry, length: int, counters: dict[str, np.ndarray]) -> str | None:
    """Why rows whose number differs from the listed one can't be taken for the whole episode."""
    if not length:
        return f"has no rows of episode {entry.index}"
    if length == entry.length and not entry.more_tables:
        return None
    counts = f"has {length} rows for the {entry.length} of episode {entry.index}"
    if "episode_index" in counters and (counters["episode_index"] != entry.index).any():
        return f"{counts}, and they belong to another episode"
    if "frame_index" in counters and (counters["frame_index"] != np.arange(length)).any():
        return f"{counts}, and their frame_index skips or repeats"
    return None


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _numbers(leaves: pa.Array) -> np.ndarray:
    """Nulls become NaN. Arrow's own to_numpy would import pandas wherever that is installed."""
    if leaves.null_count or pa.types.is_boolean(leaves.type):
        return np.array(leaves.to_pylist(), dtype=np.float64)
    return np.from_dlpack(leaves)


def _counter(column: pa.ChunkedArray) -> np.ndarray | None:
    leaves, _ = _leaves(column.combine_chunks())
    return _numbers(leaves) if _is_number(leaves.type) and len(leaves) == len(column) else None


def _leaves(cells: pa.Array) -> tuple[pa.Array, tuple[int, ...] | None]:
    """The values inside nested lists, and the shape of one cell: None if the cells differ."""
    shape: list[int] = []
    regular = True
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    while isinstance(cells, pa.FixedSizeListArray | pa.ListArray | pa.LargeListArray):
        if cells.null_count:
            return _leaves(cells.drop_null())[0], None
        if isinstance(cells, pa.FixedSizeListArray):
            size = cells.type.list_size
            start, end = cells.offset * size, (cells.offset + len(cells)) * size
        else:
            offsets = np.from_dlpack(cells.offsets)
            start, end = int(offsets[0]), int(offsets[-1])
            size = (end - start) // max(len(cells), 1)
            regular = regular and bool((np.diff(offsets) == size).all())
        shape.append(size)
        cells = cells.values[start:end]
    return cells, tuple(shape) if regular else None


def _fits(found: tuple[int, ...] | None, declared: tuple[int, ...]) -> bool:
    """Axes of length one, or a matrix on one side and its numbers in a row on the other, read in one way."""
    if found is None or math.prod(found) != math.prod(declared):
        return False
    ours, theirs = ([size for size in shape if size != 1] for shape in (found, declared))
    return ours == theirs or 1 in (len(ours), len(theirs))


def _to_array(cells: pa.Array, shape: tuple[int, ...]) -> np.ndarray | None:
    leaves, found = _leaves(cells)
    if _fits(found, shape):
        with np.errstate(over="ignore"):  # what float32 can't hold is refused as infinite
            return _numbers(leaves).astype(np.float32, copy=False).reshape(-1, *shape)
    if not cells.null_count:
        return None
    values = np.full((len(cells), *shape), math.nan, dtype=np.float32)
    if len(filled := cells.drop_null()):
        if (known := _to_array(filled, shape)) is None:
            return None
        values[np.array(cells.is_valid().to_pylist())] = known
    return values


def _in_time_order(positions: np.ndarray, frame_indices: np.ndarray | None) -> slice | np.ndarray:
    frames = positions if frame_indices is None else frame_indices[positions]
    # A counter that repeats says nothing about the order.
    if (frames[1:] < frames[:-1]).any() and len(np.unique(frames)) == len(frames):
        return positions[np.argsort(frames)]
    if len(positions) and positions[-1] - positions[0] == len(positions) - 1:
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return positions
