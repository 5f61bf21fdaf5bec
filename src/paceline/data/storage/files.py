"""A dataset's files: what there is, and whether one is fit to be opened."""

import codecs
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from paceline.config import text
from paceline.data.findings import Unreadable

INFO = "meta/info.json"
"""The file that makes a folder a dataset."""
MAX_RECORDS = 2_000_000
"""In a file of episodes, of their statistics or of tasks."""
MAX_JSONL_BYTES = 256 * 2**20

_LFS_POINTER = b"version https://git-lfs"
_SAMPLE_BYTES = 4096


class Folder:
    """A dataset on disk. Nothing is ever written into it."""

    is_streamed = False

    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self) -> set[str]:
        """The relative path of every file, hidden ones aside."""
        found: set[str] = set()
        for folder, subfolders, files in os.walk(self.root, followlinks=True):
            prefix = Path(folder).relative_to(self.root).as_posix()
            # Recorders leave a folder of loose frames behind, which can hold millions.
            subfolders[:] = [s for s in subfolders if s[0] != "." and (prefix, s) != (".", "images")]
            found.update(f"{prefix}/{name}".removeprefix("./") for name in files if name[0] != ".")
        return found

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that these files are on disk, where there is somewhere to get them from."""

    def fetch_tables(self, names: Iterable[str], columns: Iterable[str]) -> None:
        """Make sure that `table` can give these columns of these files."""
        self.fetch(names)

    def table(self, name: str) -> AbstractContextManager[pq.ParquetFile]:
        return opened_table(self.root / name)

    def forget_tables(self) -> None:
        """They have been read."""

    def mark(self, name: str) -> bytes:
        """Tells a media file from any other."""
        return content_mark(self.root / name)


@contextmanager
def opened(path: Path) -> Iterator[int]:
    """The descriptor of a file that exists and holds more than a placeholder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            head = os.pread(descriptor, len(_LFS_POINTER), 0)
            if head == _LFS_POINTER:
                raise Unreadable("lfs_pointer", "is a Git LFS pointer, not the file", "Run `git lfs pull`")
            if not head:
                raise Unreadable("truncated_file", "is empty")
            yield descriptor
        finally:
            os.close(descriptor)
    except text.Malformed as error:
        raise Unreadable("damaged_file", error.problem) from None
    except FileNotFoundError:
        raise Unreadable("missing_file", "is missing") from None
    except OSError as error:
        raise Unreadable("damaged_file", f"can't be read: {error.strerror or error}") from None


@contextmanager
def opened_table(path: Path, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """A footer that was read before saves parsing it again, which takes long with many row groups."""
    with opened(path), parsed_table(path, metadata=footer, buffer_size=2**20, pre_buffer=False) as table:
        yield table


@contextmanager
def parsed_table(source: Any, **options: Any) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(source, **options) as table:
            yield table
    except (pa.ArrowException, OSError):
        raise Unreadable("damaged_file", "is truncated, or isn't a Parquet file") from None


def read_json(path: Path) -> Any:
    with opened(path):
        return text.read_json(path)


def read_lines(path: Path) -> list[tuple[int, bytes]]:
    """The lines of a JSONL file that aren't blank, numbered as an editor does."""
    with opened(path):
        content = text.read_bytes(path, MAX_JSONL_BYTES)
    check_count(max(content.count(b"\n"), content.count(b"\r")))
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def parse_line(number: int, line: bytes) -> dict[str, Any]:
    try:
        record = text.load_json(line, "", number)
    except text.Malformed as error:
        place = "" if f"line {number}" in error.problem else f", in line {number}"
        raise Unreadable("damaged_file", error.problem + place, "Mend that line") from None
    if not isinstance(record, dict):
        raise Unreadable("damaged_file", f"has no JSON object in line {number}", "Mend that line")
    return record


def check_count(records: int) -> None:
    if records > MAX_RECORDS:
        problem = f"has {records:,} entries, and the limit is {MAX_RECORDS:,}"
        raise Unreadable("too_large", problem, "Restore it, or split the dataset")


def content_mark(path: Path) -> bytes:
    """Tells a media file from any other by its size and three samples, and survives a copy."""
    try:
        with opened(path) as descriptor:
            size = os.fstat(descriptor).st_size
            starts = (0, size // 2, max(0, size - _SAMPLE_BYTES))
            samples = b"".join(os.pread(descriptor, _SAMPLE_BYTES, start) for start in starts)
    except Unreadable:
        return b""  # It is refused if it is ever read.
    return hashlib.sha256(b"%d:%b" % (size, samples)).digest()
