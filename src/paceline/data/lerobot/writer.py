"""Writes episodes as a LeRobot v3.0 dataset."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paceline.data.lerobot.catalog import STANDARD_PATHS
from paceline.data.statistics import pixel_histogram, pixel_stats, vector_stats
from paceline.errors import UserError
from paceline.features import TASK

_DATA_PATH, _VIDEO_PATH = STANDARD_PATHS[3]
_FILES_PER_CHUNK = 1000
_BOOKKEEPING = ("frame_index", "episode_index", "index", "task_index")

Episode = Mapping[str, Any]


@dataclass(frozen=True)
class Encoding:
    """How video is compressed. The short default GOP makes any frame cheap to reach."""

    codec: str = "libx264"
    pixel_format: str = "yuv420p"
    options: Mapping[str, str] = field(default_factory=lambda: {"g": "2", "crf": "18", "preset": "veryfast"})


class VideoFile:
    def __init__(self, path: Path, fps: float, encoding: Encoding) -> None:
        self.frames = 0
        self._container = av.open(str(_with_folder(path)), "w")
        stream: Any = self._container.add_stream(
            encoding.codec, Fraction(fps).limit_denominator(1001), dict(encoding.options)
        )
        self._stream: av.VideoStream = stream
        self._stream.pix_fmt = encoding.pixel_format

    def append(self, frames: Iterable[np.ndarray]) -> None:
        for pixels in frames:
            if not self.frames:
                self._stream.height, self._stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = self.frames
            self._container.mux(self._stream.encode(frame))
            self.frames += 1

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


@dataclass
class DatasetWriter:
    root: Path
    fps: int
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Of each feature's joints."""
    encoding: Encoding = field(default_factory=Encoding)
    episodes_per_file: int = 100

    def __post_init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self.frames = 0
        self.tasks: dict[str, int] = {}
        self.features: dict[str, dict[str, Any]] = {}
        self.vectors: dict[str, list[np.ndarray]] = {}
        self.histograms: dict[str, np.ndarray] = {}

    def write(self, episodes: Iterable[Episode]) -> Path:
        """An episode maps "task" to its text and each feature to an array (T, …); images are uint8 (T, H, W, 3)."""
        if self.root.exists() and any(self.root.iterdir()):
            raise UserError(f"{self.root} isn't empty. Write the dataset to a new folder.")
        for number, group in itertools.groupby(enumerate(episodes), lambda e: e[0] // self.episodes_per_file):
            self._write_files(number, (episode for _, episode in group))
        if not self.records:
            raise UserError(f"There are no episodes to write to {self.root}. Record at least one.")
        self._write_metadata()
        return self.root

    def _write_files(self, number: int, episodes: Iterable[Episode]) -> None:
        """One table, and one video for each camera, holding these episodes end to end."""
        chunk, file = divmod(number, _FILES_PER_CHUNK)
        place = {"chunk_index": chunk, "file_index": file}
        videos: dict[str, VideoFile] = {}
        tables = [self._add(episode, place, videos) for episode in episodes]
        for video in videos.values():
            video.close()
        with pq.ParquetWriter(_with_folder(self.root / _DATA_PATH.format(**place)), tables[0].schema) as out:
            for table in tables:
                out.write_table(table)

    def _add(self, episode: Episode, place: dict[str, int], videos: dict[str, VideoFile]) -> pa.Table:
        arrays = {key: np.asarray(value) for key, value in episode.items() if key != TASK}
        length = len(next(iter(arrays.values())))
        number, steps = len(self.records), np.arange(length)
        task = self.tasks.setdefault(episode[TASK], len(self.tasks))
        arrays["timestamp"] = (steps / self.fps).astype(np.float32)
        counters = steps, np.full(length, number), self.frames + steps, np.full(length, task)
        arrays |= zip(_BOOKKEEPING, counters, strict=True)

        features = {key: self._declare(key, values) for key, values in arrays.items()}
        self.features = self.features or features
        if features != self.features or {len(values) for values in arrays.values()} != {length} or not length:
            shapes = {key: np.shape(value) for key, value in episode.items() if key != TASK}
            raise UserError(
                f"Episode {number} has the shapes {shapes}. Give every episode the same features, "
                "and all features of an episode the same length, above 0."
            )

        record = {"episode_index": number, "tasks": [episode[TASK]], "length": length}
        record |= {f"data/{name}": value for name, value in place.items()}
        record |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        columns = {}
        for key, values in arrays.items():
            if is_camera(values):
                self.histograms[key] = self.histograms.get(key, 0) + pixel_histogram(values)
            else:
                self.vectors.setdefault(key, []).append(values.reshape(length, *features[key]["shape"]))
            if features[key]["dtype"] != "video":
                columns[key] = self._column(values)
                continue
            if key not in videos:
                path = self.root / _VIDEO_PATH.format(video_key=key, **place)
                videos[key] = VideoFile(path, self.fps, self.encoding)
            start = videos[key].frames
            videos[key].append(values)
            span = {"from_timestamp": start / self.fps, "to_timestamp": (start + length) / self.fps}
            record |= {f"videos/{key}/{name}": value for name, value in (place | span).items()}
        self.records.append(record | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
        self.frames += length
        return pa.table(columns)

    def _declare(self, key: str, values: np.ndarray) -> dict[str, Any]:
        shape = list(values.shape[1:]) or [1]
        if not is_camera(values):
            names = list(self.names[key]) if key in self.names else None
            return {"dtype": values.dtype.name, "shape": shape, "names": names}
        info = {
            "video.height": shape[0],
            "video.width": shape[1],
            "video.channels": shape[2],
            "video.codec": av.Codec(self.encoding.codec, "w").canonical_name,
            "video.pix_fmt": self.encoding.pixel_format,
            "video.fps": self.fps,
            "video.is_depth_map": False,
            "has_audio": False,
        }
        return {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"], "info": info}

    def _column(self, values: np.ndarray) -> pa.Array:
        column = pa.array(values.ravel())
        if values.shape[1:] != (1,):  # LeRobot stores a single number as a scalar
            for width in reversed(values.shape[1:]):
                column = pa.FixedSizeListArray.from_arrays(column, width)
        return column

    def _write_metadata(self) -> None:
        meta = self.root / "meta"
        episodes = _with_folder(meta / "episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(self.records), episodes)
        pq.write_table(_task_table(list(self.tasks)), meta / "tasks.parquet")

        stats = {key: vector_stats(np.concatenate(parts)) for key, parts in self.vectors.items()}
        stats |= {key: pixel_stats(histogram) for key, histogram in self.histograms.items()}
        listed = {
            key: {name: values.tolist() for name, values in entry.items()} | {"count": [self.frames]}
            for key, entry in stats.items()
        }
        (meta / "stats.json").write_text(json.dumps(listed))

        has_video = any(feature["dtype"] == "video" for feature in self.features.values())
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "fps": self.fps,
            "total_episodes": len(self.records),
            "total_frames": self.frames,
            "total_tasks": len(self.tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "splits": {"train": f"0:{len(self.records)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if has_video else None,
            "features": self.features,
        }
        # Last, because this file is what makes the folder a dataset.
        (meta / "info.json").write_text(json.dumps(info, indent=2))


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_camera(values: np.ndarray) -> bool:
    return values.dtype == np.uint8 and values.ndim == 4


def _task_table(tasks: list[str]) -> pa.Table:
    """LeRobot reads this table with pandas, and expects the text to be its index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": stored, "metadata": None}
        for name, kind, stored in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    return pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(pandas)})
