"""An entry of the cache folder that holds a row of bytes for each sample, and fills as training goes on.

A table of checksums comes first. A row counts only while it matches its checksum, so ranks and runs
share an entry with no lock, and a write that a kill or a power cut has torn is merely a miss.
"""

import os
import zlib
from collections.abc import Sequence

import numpy as np

from paceline.data.cache import Cache, NotCached, write_at

_MARK_BYTES = 8


def entry_size(rows: int, row_bytes: int) -> int:
    return rows * (_MARK_BYTES + row_bytes)


class FeatureCache:
    """Thread-safe. Raises NotCached if the entry doesn't fit or can't be written."""

    def __init__(self, cache: Cache, key: str, rows: int, row_bytes: int) -> None:
        self.size = entry_size(rows, row_bytes)
        self._rows, self._row_bytes = rows, row_bytes
        self._held = cache.open(f"{key}.features", self.size, build=lambda _descriptor: None)
        try:
            self._descriptor = os.open(self._held.name, os.O_RDWR)
        except OSError as error:
            self._held.close()
            raise NotCached(
                f"{self._held.name} can't be written ({error.strerror}); --dataset.cache_dir moves it"
            ) from None

    def read(self, indices: Sequence[int]) -> np.ndarray | None:
        """uint8 (len(indices), row_bytes), if all of these rows are there."""
        marks = [os.pread(self._descriptor, _MARK_BYTES, index * _MARK_BYTES) for index in indices]
        if not all(map(any, marks)):
            return None
        rows = np.empty((len(indices), self._row_bytes), np.uint8)
        for index, row, mark in zip(indices, rows, marks, strict=True):
            os.preadv(self._descriptor, [row.data], self._offset(index))
            if _mark(row) != mark:
                return None
        return rows

    def write(self, indices: Sequence[int], rows: np.ndarray) -> None:
        for index, row in zip(indices, rows, strict=True):
            write_at(self._descriptor, row.data, self._offset(index))
            write_at(self._descriptor, memoryview(_mark(row)), index * _MARK_BYTES)

    def close(self) -> None:
        os.close(self._descriptor)
        self._held.close()

    def _offset(self, index: int) -> int:
        return self._rows * _MARK_BYTES + index * self._row_bytes


def _mark(row: np.ndarray) -> bytes:
    """Never all zeros, which is how an unwritten one reads."""
    return (1 << 32 | zlib.crc32(row.data)).to_bytes(_MARK_BYTES, "little")
