"""A dataset on the Hub, as the reader of rows sees it. Of its tables only the columns in use are downloaded."""

import hashlib
import io
import logging
import mmap
import re
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from paceline.data.findings import Unreadable
from paceline.data.lerobot.rows import check_row_count
from paceline.data.storage.files import Folder, parsed_table
from paceline.data.streaming.downloads import Downloads, in_parallel
from paceline.data.streaming.remote import Repo
from paceline.data.streaming.store import BUDGET, footprint, in_gb
from paceline.errors import UserError
from paceline.formatting import counted

log = logging.getLogger(__name__)

_GAP_BYTES = 2**18
"""Downloading this much in vain takes less time than another request."""


class StreamedFolder(Folder):
    is_streamed = True

    def __init__(self, repo: Repo, downloads: Downloads, name: str, copy: str) -> None:
        """`name` is its folder in the store. `copy` is the file there that saves a resume fetching the rows again."""
        super().__init__(downloads.store.folder / name)
        self.repo, self.name, self._downloads, self._copy = repo, name, downloads, copy
        downloads.store.keep_longer([copy], priority=2)
        self._resident: set[str] = set()
        self._tables: dict[str, bytes] = {}
        self._faults: dict[str, Unreadable] = {}

    def names(self) -> set[str]:
        return set(self.repo.files)

    def fetch(self, names: Iterable[str]) -> None:
        """They stay for the whole run."""
        store = self._downloads.store
        if not (new := {f"{self.name}/{name}" for name in self.repo.files.keys() & names} - self._resident):
            return
        if (pin := store.pin_for_good(new)) is None:
            raise UserError(
                f"{BUDGET}={store.budget / 1e9:g} can't hold even the metadata of {self.repo.repo_id}. "
                f"Use {BUDGET}={in_gb(store.fixed + self._guess_at_a_window())} or more."
            )
        self._downloads.fill(pin, new, self._downloads.check_signal)
        self._resident |= new

    def mark(self, name: str) -> bytes:
        file = self.repo.files.get(name)
        return (file.sha256 or file.blob).encode() if file else b""

    def fetch_tables(self, names: Iterable[str], columns: Iterable[str]) -> None:
        def missing() -> list[str]:
            return [name for name in wanted if name not in self._tables and name not in self._faults]

        def fetch(name: str, cancelled: threading.Event) -> None:
            try:
                self._tables[name] = self._extract(name, kept, cancelled)
            except Unreadable as error:
                self._faults[name] = error

        wanted, kept = sorted(self.repo.files.keys() & names), sorted(columns)
        label = hashlib.sha256(repr(kept).encode()).hexdigest().encode()
        if not self._tables:
            self._read_copy(label)
        if todo := missing():
            log.info("Fetching the rows of %s from %s.", self.repo.repo_id, counted(len(todo), "table"))
            in_parallel(fetch, todo, self._downloads.check_signal)
            self._write_copy(label)

    def table(self, name: str) -> AbstractContextManager[pq.ParquetFile]:
        if name not in self._tables:
            raise self._faults.get(name) or Unreadable("missing_file", "is missing")
        return parsed_table(pa.BufferReader(self._tables[name]))

    def forget_tables(self) -> None:
        self._tables.clear()

    def _guess_at_a_window(self) -> int:
        """From the files' sizes alone: two of each camera for each of two shards and a held-out one."""
        largest: dict[str, int] = {}
        for name, file in self.repo.files.items():
            if name.startswith(("data/", "videos/")):
                kind = re.sub(r"(chunk-|file-|episode_)\d+", "", name)
                largest[kind] = max(largest.get(kind, 0), footprint(file.size))
        return 6 * sum(largest.values()) + 2 * self._downloads.store.largest_pin

    def _extract(self, name: str, columns: list[str], cancelled: threading.Event) -> bytes:
        """A table of these columns alone."""

        def load(start: int, stop: int) -> None:
            image.seek(start)
            for chunk in self.repo.part(name, start, stop, cancelled):
                image.write(chunk)

        if not (size := self.repo.files[name].size):
            raise Unreadable("truncated_file", "is empty")
        image = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # what is never written takes no memory
        load(tail := max(size - _GAP_BYTES, 0), size)
        if image[-4:] == b"PAR1":
            load(footer := min(max(size - 8 - int.from_bytes(image[-8:-4], "little"), 0), tail), tail)
            tail = footer
        with parsed_table(pa.BufferReader(image)) as file:
            check_row_count(file)
            present = [column for column in columns if column in file.schema_arrow.names]
            for start, stop in _spans(file.metadata, present) if tail else ():
                if 0 <= start < tail:
                    load(start, min(stop, tail))
            table = file.read(present, use_threads=False)
        pq.write_table(
            table, out := io.BytesIO(), compression="zstd", use_dictionary=False, write_statistics=False
        )
        return out.getvalue()

    def _read_copy(self, label: bytes) -> None:
        with (
            suppress(OSError, zipfile.BadZipFile),
            zipfile.ZipFile(self._downloads.store.folder / self._copy) as copy,
        ):
            if copy.comment == label:
                self._tables = {name: copy.read(name) for name in copy.namelist()}

    def _write_copy(self, label: bytes) -> None:
        store = self._downloads.store
        if sum(map(len, self._tables.values())) > (most := store.cost([self._copy])):
            return
        with zipfile.ZipFile(content := io.BytesIO(), "w") as copy:
            copy.comment = label
            for name, table in self._tables.items():
                copy.writestr(name, table)
        if content.tell() <= most and (pin := store.pin([self._copy])):
            with pin:
                (store.folder / self._copy).unlink(missing_ok=True)
                store.write(self._copy, [content.getvalue()])


def _spans(footer: pq.FileMetaData, columns: list[str]) -> Iterator[tuple[int, int]]:
    """The ranges of bytes that hold these columns, joined where they lie close."""
    paths = (f"{footer.schema.column(leaf).path}." for leaf in range(footer.num_columns))
    leaves = [
        leaf for leaf, path in enumerate(paths) if path.startswith(tuple(f"{name}." for name in columns))
    ]
    groups = map(footer.row_group, range(footer.num_row_groups))
    chunks = (group.column(leaf) for group in groups for leaf in leaves)
    places = sorted((c.dictionary_page_offset or c.data_page_offset, c.total_compressed_size) for c in chunks)
    start = stop = places[0][0] if places else 0
    for offset, size in places:
        if offset > stop + _GAP_BYTES:
            yield start, stop
            start = offset
        stop = max(stop, offset + size)
    yield start, stop
