"""What all the ranks on a machine need alike is built by one of them, and held in memory once.

Its arrays lie in a file that exists only in memory and has no name, so no kill leaves anything behind.
"""

import contextlib
import io
import logging
import mmap
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from paceline.device.heap import trim_heap

log = logging.getLogger(__name__)

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]

_ALIGNMENT = 64
_SMALLEST_SHARED_BYTES = 256
_LOCK = type(threading.Lock())


class Sharing:
    """Within `together` all ranks must make the same calls. Anywhere else each builds its own."""

    def __init__(self) -> None:
        self._gather: Gather | None = None
        self._builder, self._builds, self._is_alone = 0, True, True

    @contextlib.contextmanager
    def together(self, gather: Gather, rank: int) -> Iterator[None]:
        """`gather` gives every rank's value to every rank."""
        machines = gather(_machine() or rank)
        self._builder = machines.index(machines[rank])
        self._builds, self._is_alone = self._builder == rank, machines.count(machines[rank]) == 1
        self._gather = gather if len(set(machines)) < len(machines) else None
        try:
            yield
        finally:
            self._gather = None

    def once(self, build: Callable[[], T], known: Sequence[object] = ()) -> T:
        """The result of `build`, with read-only arrays. `known` is what it refers to, and each rank has its own of."""
        if (gather := self._gather) is None:
            return build()
        if self._is_alone:
            result = build()
            gather(None), gather(None)
            return result
        with contextlib.ExitStack() as stack:
            address = None
            if self._builds:
                file = stack.enter_context(os.fdopen(os.memfd_create("paceline"), "wb"))
                _write(file, *_take_apart(build(), known))
                address = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            memory = _map(gather(address)[self._builder])
            gather(None)  # the builder keeps the file open until all have found it
        return build() if memory is None else _put_together(memory, known)


def _machine() -> str | None:
    """The same for processes that can open each other's files through /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return (
            f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
            if hasattr(os, "memfd_create")
            else None
        )
    except OSError:
        return None


def _take_apart(value: object, known: Sequence[object]) -> tuple[bytes, list[pickle.PickleBuffer]]:
    places, buffers = {id(each): place for place, each in enumerate(known)}, []

    class Pickler(pickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            if id(each) in places:
                return _known, (places[id(each)],)
            return (threading.Lock, ()) if isinstance(each, _LOCK) else NotImplemented

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < _SMALLEST_SHARED_BYTES):
            buffers.append(buffer)
        return is_small

    Pickler(outline := io.BytesIO(), 5, buffer_callback=stays_inside).dump(value)
    return outline.getvalue(), buffers


def _write(file: io.BufferedWriter, outline: bytes, buffers: list[pickle.PickleBuffer]) -> None:
    """Each array is let go once it is copied, so that there are never two copies of them all."""
    spans = []
    for buffer in buffers:
        start = file.tell()
        spans.append((start, start + file.write(buffer.raw())))
        file.write(bytes(-file.tell() % _ALIGNMENT))
        buffer.release()
    end = file.tell()
    pickle.dump((outline, spans), file)
    file.write(end.to_bytes(8))
    file.flush()
    trim_heap()


def _map(address: str) -> memoryview | None:
    try:
        with Path(address).open("rb") as file:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # so that no batch meets a page fault
            return memoryview(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
    except OSError as error:
        log.warning(
            "This rank keeps its own copy of the rows, since it can't open %s (%s).", address, error.strerror
        )
        return None


def _put_together(memory: memoryview, known: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_known = (module, name) == (__name__, _known.__name__)
            return known.__getitem__ if is_known else super().find_class(module, name)

    outline, spans = pickle.loads(memory[int.from_bytes(memory[-8:]) : -8])
    return Unpickler(io.BytesIO(outline), buffers=(memory[start:end] for start, end in spans)).load()


def _known(place: int) -> None:
    """Stands in a pickle for the lookup of one of the known objects."""
