"""An entry of the cache folder that holds a row of bytes for each frame: its pixels, or features of them.

A table of checksums comes last. A row counts only while it matches its checksum, so ranks and runs share an
entry with no lock, and whatever is unwritten, torn, damaged or cut off is merely a miss. Rows are read with
system calls, because a memory map answers a shortened file or a failing disk with SIGBUS.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from paceline.data.cache.folder import Cache, NotCached, held_alone, remove, write_at
from paceline.data.cache.gather import RowGather

_MARK_BYTES = 8
_SMALL_ROW_BYTES = 2**18


def entry_size(rows: int, row_bytes: int) -> int:
    return rows * (_MARK_BYTES + row_bytes)


def rows_in(path: Path, row_bytes: int) -> int:
    """How many the entry has room for; 0 if there is none."""
    try:
        return path.stat().st_size // entry_size(1, row_bytes)
    except OSError:
        return 0


def resize_entry(path: Path, rows: int, row_bytes: int) -> None:
    """Keeps the rows that fit. An entry that is in use is left alone."""
    if rows and not path.exists():
        path.touch()
    with held_alone(path) as descriptor:
        if descriptor is None or os.fstat(descriptor).st_size == entry_size(rows, row_bytes):
            return
        if not rows:
            remove(path)
            return
        before = rows_in(path, row_bytes)
        kept = min(before, rows)
        marks = os.pread(descriptor, kept * _MARK_BYTES, before * row_bytes)
        os.ftruncate(descriptor, kept * row_bytes)
        os.ftruncate(descriptor, entry_size(rows, row_bytes))
        write_at(descriptor, memoryview(marks), rows * row_bytes)


class FeatureCache:
    """Thread-safe. Raises NotCached if the entry doesn't fit."""

    def __init__(self, cache: Cache, name: str, rows: int, row_bytes: int, must_write: bool = True) -> None:
        from xxhash import xxh3_64_intdigest

        self._hash = xxh3_64_intdigest
        self.rows, self.size, self.path = rows, entry_size(rows, row_bytes), cache.folder / name
        self.is_damaged = False
        """Whether a row that had been written was found to be wrong."""
        self._row_bytes, self._table = row_bytes, rows * row_bytes
        # A row's checksum fits no other row, and no other entry.
        self._seed = self._hash(name.encode()) >> 1
        self._marks = np.zeros(rows + 1, "<u8")  # the last stands for all rows beyond the entry
        self._file = cache.open(name, self.size)
        self.is_writable = self._file.writable()
        if must_write and not self.is_writable:
            self.close()
            raise NotCached(f"{self.path} can't be written; --dataset.cache_dir moves it")
        self._read_marks(0, rows)
        self._gather = None
        with suppress(OSError, ValueError, AttributeError):
            self._gather = (
                RowGather(self._file.fileno(), row_bytes) if row_bytes <= _SMALL_ROW_BYTES else None
            )

    def read(self, indices: Sequence[int]) -> np.ndarray | None:
        """uint8 (len(indices), row_bytes), if all of these rows are there."""
        if not all(self._marks[index] or self._read_mark(index) for index in indices):
            return None
        rows = np.empty((len(indices), self._row_bytes), np.uint8)
        return None if self.read_into(indices, rows) else rows

    def read_into(self, indices: Sequence[int], out: np.ndarray) -> list[int]:
        """Fills `out`, and returns the places in it whose rows are missing or lie beyond the entry."""
        size, seed, digest = self._row_bytes, self._seed, self._hash
        memory, missing = out.data.cast("B"), []
        assert len(memory) == len(indices) * size
        marks = self._marks.take(indices, mode="clip").tolist()
        gathered = gather(indices, out) if (gather := self._gather) and all(marks) else 0
        for place, (index, mark) in enumerate(zip(indices, marks, strict=True)):
            row = memory[place * size : (place + 1) * size]
            if not (place < gathered and digest(row, seed + index) | 1 == mark) and not self._read_row(
                index, row
            ):
                missing.append(place)
        return missing

    def unwritten(self, first: int, end: int) -> np.ndarray:
        """The rows in this range that no process has written."""
        end = min(end, self.rows)
        if not self._marks[first:end].all():
            self._read_marks(first, end)
        return first + np.flatnonzero(self._marks[first:end] == 0)

    def write(self, indices: Sequence[int], rows: np.ndarray) -> None:
        descriptor = self._file.fileno()
        for index, row in zip(indices, np.ascontiguousarray(rows), strict=True):
            content = row.data.cast("B")
            mark = (
                self._hash(content, self._seed + index) | 1
            )  # never zero, which is how an unwritten one reads
            write_at(descriptor, content, index * self._row_bytes)
            # Last, so that a row which has a checksum is whole unless it is damaged.
            stored = memoryview(mark.to_bytes(_MARK_BYTES, "little"))
            write_at(descriptor, stored, self._table + index * _MARK_BYTES)
            self._marks[index] = mark

    @property
    def is_discarded(self) -> bool:
        """By any process that shares it."""
        status = os.fstat(self._file.fileno())
        return not status.st_nlink and status.st_size < self.size

    def discard(self) -> None:
        """Gives its room back at once, although others have it open."""
        with suppress(OSError):
            if os.fstat(self._file.fileno()).st_nlink:
                remove(self.path)
            self._file.truncate(0)

    def close(self) -> None:
        self._gather = None
        self._file.close()

    def _read_row(self, index: int, row: memoryview) -> bool:
        if index >= self.rows or not (self._marks.item(index) or self._read_mark(index)):
            return False
        with suppress(OSError):
            if os.preadv(self._file.fileno(), (row,), index * len(row)) == len(row):
                mark = self._hash(row, self._seed + index) | 1
                if mark == self._marks.item(index) or mark == self._read_mark(index):
                    return True
        self.is_damaged = True
        return False

    def _read_mark(self, index: int) -> int:
        """Another process may have written the row since the table was read."""
        self._read_marks(index, index + 1)
        return self._marks.item(index)

    def _read_marks(self, first: int, end: int) -> None:
        with suppress(OSError):
            os.preadv(self._file.fileno(), [self._marks[first:end].data], self._table + first * _MARK_BYTES)
