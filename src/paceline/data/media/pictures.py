"""Random access to images that are stored in a Parquet column."""

import io
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image, ImageOps

from paceline.data.findings import Unreadable
from paceline.data.storage.files import opened_table

ROW_GROUP_BYTES = 2**30
"""Parquet is read a row group at a time. This much of them is kept in memory, for one camera."""


class RowGroups:
    """The row groups read last, shared by all threads."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Path, int], pa.ChunkedArray] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, pictures: "Pictures", group: int) -> pa.ChunkedArray:
        path, column = pictures.path, pictures.column
        with self._lock:
            if (path, group) in self._kept:
                self._kept.move_to_end((path, group))
                return self._kept[path, group]
        with opened_table(path, pictures.footer) as file:
            cells = file.read_row_group(group, [column], use_threads=False)[column]
        with self._lock:
            if self._kept.setdefault((path, group), cells) is cells:
                self._bytes += cells.nbytes
            while self._bytes > ROW_GROUP_BYTES and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return cells

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
            self._bytes = 0


@dataclass(slots=True, eq=False)
class Pictures:
    """One column of one file. Its frames are the file's rows."""

    path: Path
    column: str
    root: Path
    group_starts: np.ndarray
    footer: pq.FileMetaData
    stored_bytes: int
    groups: RowGroups
    packed: Callable[[int], bytes | None] | None = None
    """Reads a row from a copy that is quick to reach, unless it is damaged there."""

    def encoded(self, frames: Iterable[int]) -> Iterator[bytes]:
        for frame in frames:
            if (packed := self.packed) and (content := packed(frame)):
                yield content
                continue
            group, row = self._place(frame)
            yield self._content(self.groups.get(self, group)[row].as_py(), frame)

    def decode(self, frames: list[int]) -> Iterator[np.ndarray]:
        """uint8 pixels (H, W, 3) for each of these rows."""
        return (pixels for pixels, _ in map(self._to_rgb, self.encoded(frames), frames))

    def _place(self, frame: int) -> tuple[int, int]:
        group = int(self.group_starts.searchsorted(frame, "right")) - 1
        return group, frame - int(self.group_starts[group])

    def peek(self, frame: int) -> tuple[np.ndarray, bool]:
        """The pixels of one row and whether they were turned, reading no further into its row group than that."""
        group, row = self._place(frame)
        with opened_table(self.path, self.footer) as file:
            batches = file.iter_batches(1, [group], [self.column], use_threads=False)
            cell = next(itertools.islice(batches, row, None))[0][0].as_py()
        return self._to_rgb(self._content(cell, frame), frame)

    def loose_files(self) -> list[Path]:
        """The files that the column names in place of holding their bytes."""
        with opened_table(self.path, self.footer) as file:
            stored = file.schema_arrow.field(self.column).type
            if pa.types.is_struct(stored) and "path" in stored.names:
                names = file.read([f"{self.column}.path"], use_threads=False).flatten()[0]
            elif pa.types.is_string(stored) or pa.types.is_large_string(stored):
                names = file.read([self.column], use_threads=False)[0]
            else:
                return []
        return [path for name in names.unique().to_pylist() if name and (path := self.root / name).is_file()]

    def _to_rgb(self, content: bytes, frame: int) -> tuple[np.ndarray, bool]:
        try:
            image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP", "TIFF", "BMP"))
            if not image.mode.startswith(("I", "F")):
                if is_turned := image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    ImageOps.exif_transpose(image, in_place=True)
                return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), is_turned
        except (OSError, SyntaxError, ValueError):
            raise Unreadable(
                "damaged_image", f"has a damaged image of {self.column} in row {frame}"
            ) from None
        raise Unreadable(
            "depth",
            f"holds depth maps in {self.column}, not photographs",
            "Drop it with --dataset.drop_features",
        )

    def _content(self, cell: Any, frame: int) -> bytes:
        content, name = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
        if isinstance(content, bytes):
            return content
        if isinstance(name, str) and (self.root / name).is_file():
            return (self.root / name).read_bytes()
        raise Unreadable("damaged_image", f"has no image of {self.column} in row {frame}")


def open_pictures(root: Path, name: str, column: str, groups: RowGroups) -> Pictures:
    with opened_table(root / name) as file:
        if column not in file.schema_arrow.names:
            raise Unreadable("missing_column", f"has no column {column}")
        footer = file.metadata
    layout = [footer.row_group(group) for group in range(footer.num_row_groups)]
    chunks = (group.column(i) for group in layout for i in range(group.num_columns))
    stored = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in (column, f"{column}.bytes"))
    bounds = np.cumsum([0, *(group.num_rows for group in layout)])
    return Pictures(root / name, column, root, bounds[:-1], footer, stored, groups)
