"""Copies many small rows of a file in one system call. A call for each row makes threads queue for the GIL.

The kernel reads the memory map for us, so a shortened file or a failing disk is an error, and no SIGBUS.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np

_MOST_ROWS = 1024  # IOV_MAX


class RowGather:
    """Raises OSError, ValueError or AttributeError where the file or the system doesn't allow it."""

    def __init__(self, descriptor: int, row_bytes: int) -> None:
        self._copy = ctypes.CDLL(None).process_vm_readv
        address, number = ctypes.c_void_p, ctypes.c_ulong
        self._copy.argtypes = [ctypes.c_int, address, number, address, number, number]
        self._file = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        self._row_bytes = row_bytes

    def __call__(self, indices: Sequence[int], out: np.ndarray) -> int:
        """Stops at the first row that it can't read. Returns how many are whole."""
        size = self._row_bytes
        sources = np.full((len(indices), 2), size, np.uintp)  # struct iovec: address and length
        sources[:, 0] = np.array(indices, np.uintp) * size + self._file.ctypes.data
        for first in range(0, len(sources), _MOST_ROWS):
            part = sources[first : first + _MOST_ROWS]
            target = np.array([out.ctypes.data + first * size, len(part) * size], np.uintp)
            copied = self._copy(os.getpid(), target.ctypes.data, 1, part.ctypes.data, len(part), 0)
            if copied < len(part) * size:
                return first + max(copied, 0) // size
        return len(indices)
