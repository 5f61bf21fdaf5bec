"""The process's memory allocator. It needs no torch, since a robot's computer may have none."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_heap() -> None:
    """glibc hands large blocks back to the kernel, so each step's activations or images would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def trim_heap() -> None:
    """Hands back what is free now, after work that won't recur."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
