"""An entry of the cache folder that holds a row of bytes for each frame: its pixels, or features of them.

A table of checksums comes last. A row counts only while it matches its checksum, so ranks and runs share an
entry with no lock, and whatever is unwritten, torn, damaged or cut off is merely a miss. Rows are read with
system calls, because a memory map answers a shortened file or a failing disk with SIGBUS.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from paceline.data.cache.folder import Cache, NotCached, write_at
from paceline.data.cache.gather import RowGather

_MARK_BYTES = 8
_SMALL_ROW_BYTES = 2**18

Write = Callable[[Sequence[int], np.ndarray], None]


def entry_size(rows: int, row_bytes: int) -> int:
    return rows * (_MARK_BYTES + row_bytes)


class FeatureCache:
    """Thread-safe. Raises NotCached if the entry doesn't fit."""

    def __init__(
        self, cache: Cache, name: str, rows: int, row_bytes: int, fill: Callable[[Write], None] | None = None
    ) -> None:
        """`fill` writes all the rows of a new entry. Without it they come as training goes on."""
        from xxhash import xxh3_64_intdigest

        self._hash = xxh3_64_intdigest
        self.size, self.path = entry_size(rows, row_bytes), cache.folder / name
        self._row_bytes, self._table = row_bytes, rows * row_bytes
        # A row's checksum fits no other row, and no other entry.
        self._seed = self._hash(name.encode()) >> 1
        self._marks = np.zeros(rows, "<u8")
        self._held = cache.open(name, self.size, lambda new: fill and fill(partial(self._write, new)))
        try:
            self._file: BinaryIO = Path(self._held.name).open("r+b")  # noqa: SIM115
        except OSError as error:
            self._file = self._held
            if fill is None:
                self.close()
                raise NotCached(
                    f"{self.path} can't be written ({error.strerror}); --dataset.cache_dir moves it"
                ) from None
        with suppress(OSError):
            os.preadv(self._held.fileno(), [self._marks.data], self._table)
        self._gather = None
        with suppress(OSError, ValueError, AttributeError):
            self._gather = (
                RowGather(self._held.fileno(), row_bytes) if row_bytes <= _SMALL_ROW_BYTES else None
            )

    def read(self, indices: Sequence[int]) -> np.ndarray | None:
        """uint8 (len(indices), row_bytes), if all of these rows are there."""
        if not all(self._marks[index] or self._read_mark(index) for index in indices):
            return None
        rows = np.empty((len(indices), self._row_bytes), np.uint8)
        return None if self.read_into(indices, rows) else rows

    def read_into(self, indices: Sequence[int], out: np.ndarray) -> list[int]:
        """Fills `out`, and returns the places in it whose rows are missing."""
        descriptor, size, seed = self._held.fileno(), self._row_bytes, self._seed
        memory, missing = out.data.cast("B"), []
        assert len(memory) == len(indices) * size
        gathered = gather(indices, out) if (gather := self._gather) else 0
        for place, index in enumerate(indices):
            row = memory[place * size : (place + 1) * size]
            if place < gathered and self._hash(row, seed + index) | 1 == self._marks.item(index):
                continue
            try:
                is_whole = os.preadv(descriptor, (row,), index * size) == size
            except OSError:
                is_whole = False
            mark = self._hash(row, seed + index) | 1
            if not is_whole or (mark != self._marks.item(index) and mark != self._read_mark(index)):
                missing.append(place)
        return missing

    def write(self, indices: Sequence[int], rows: np.ndarray) -> None:
        self._write(self._file.fileno(), indices, rows)

    def close(self) -> None:
        self._gather = None
        self._file.close()
        self._held.close()

    def _read_mark(self, index: int) -> int:
        """Another process may have written the row since the table was read."""
        with suppress(OSError):
            stored = os.pread(self._held.fileno(), _MARK_BYTES, self._table + index * _MARK_BYTES)
            self._marks[index] = int.from_bytes(stored, "little")
        return self._marks.item(index)

    def _write(self, descriptor: int, indices: Sequence[int], rows: np.ndarray) -> None:
        for index, row in zip(indices, np.ascontiguousarray(rows), strict=True):
            content = row.data.cast("B")
            # Never zero, which is how an unwritten one reads.
            self._marks[index] = self._hash(content, self._seed + index) | 1
            write_at(descriptor, content, index * self._row_bytes)
            write_at(
                descriptor, self._marks[index : index + 1].data.cast("B"), self._table + index * _MARK_BYTES
            )
