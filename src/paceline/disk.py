"""Making a file outlast a power cut."""

import contextlib
import fcntl
import os


def flush(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's own cache. Network file systems may lack the full form.
    if (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)
