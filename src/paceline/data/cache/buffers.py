"""Memory for batches of frames, used again once the last view of a batch is gone.

Fresh memory costs a page fault for every 4 kB, which takes longer than copying a cached frame into it.
"""

import math
import mmap
import weakref
from collections import deque

import numpy as np

_KEPT = 32


class Buffers:
    """Thread-safe, because a deque's appends and pops are."""

    def __init__(self) -> None:
        self._free: deque[memoryview] = deque(maxlen=_KEPT)

    def take(self, shape: tuple[int, ...]) -> np.ndarray:
        """Uninitialized uint8."""
        size = math.prod(shape)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = memoryview(b"")
        if len(memory) < size:
            # On some processors the kernel copies five times slower to an address just past a page's start.
            block = np.empty(size + mmap.PAGESIZE, np.uint8)
            memory = block[-block.ctypes.data % mmap.PAGESIZE :].data
        # Every view and tensor that is made from this array keeps it alive.
        lease = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(lease, self._free.append, memory)
        return lease.reshape(shape)
